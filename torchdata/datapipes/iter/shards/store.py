"""One process's access to the shards of a source: their bytes and indexes, checked against their counts."""

import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import FileChanged, Part, read_range
from torchdata.datapipes.iter.shards.buffers import Buffers
from torchdata.datapipes.iter.shards.cache import BlockCache
from torchdata.datapipes.iter.shards.disk import Disk
from torchdata.datapipes.iter.shards.format import Count, Format, Scan, ShardReader
from torchdata.datapipes.iter.shards.index import (
    MAX_INDEX_BYTES,
    ShardIndex,
    beside,
    index_location,
    index_name,
    keys_from_bytes,
    keys_location,
)
from torchdata.datapipes.iter.shards.indexing import (
    ABSENT,
    index_command,
    read_file,
    remembered_at,
    scanned,
    wrong_count,
)
from torchdata.datapipes.iter.shards.locations import is_local, options_for

T = TypeVar("T")

# What is kept of recently used shards. The bytes are enough for the indexes of five million tar samples.
_MOST_SHARDS = 1024
_MOST_BYTES = 64 << 20


class Store:
    """A `ShardStore`. The indexes are beside `summary`, if it is given. If `tolerant`, damage is skipped."""

    def __init__(
        self,
        format: Format,
        storage_options: Mapping[str, Any],
        cache: BlockCache | None,
        summary: str | None,
        tolerant: bool,
        data_bytes: float = 0,
    ) -> None:
        self._format, self._disk = format, Disk(buffers := Buffers(), data_bytes)
        self.note_wait = self._disk.note_wait
        self._settings = storage_options, cache, summary, tolerant, buffers, self._disk
        self._lock = threading.Lock()
        self._shards: OrderedDict[tuple[str, Count], Shard] = OrderedDict()

    def _shard(self, location: str, count: Count) -> "Shard":
        with self._lock:
            if (key := (location, count)) not in self._shards:
                held = sum(shard.nbytes for shard in self._shards.values())
                while len(self._shards) >= _MOST_SHARDS or (held > _MOST_BYTES and len(self._shards) > 1):
                    held -= self._shards.popitem(last=False)[1].nbytes
                self._shards[key] = Shard(self._format, location, count, *self._settings)
            self._shards.move_to_end(key)
            return self._shards[key]

    def reader(self, location: str, count: Count) -> ShardReader:
        return self._format.reader(self._shard(location, count))

    def keys(self, location: str, count: Count) -> Iterator[str]:
        return self._format.keys(self._shard(location, count))


class Shard:
    """What the readers of one shard have in common. Threads may share it, and it holds nothing open."""

    def __init__(
        self,
        format: Format,
        location: str,
        count: Count,
        options: Mapping[str, Any],
        cache: BlockCache | None,
        summary: str | None,
        tolerant: bool,
        buffers: Buffers,
        disk: Disk,
    ) -> None:
        self.location, self.count, self.options, self.cache, self.tolerant = location, count, options, cache, tolerant
        # The memory that its index or footer takes.
        self.nbytes = 0
        self._format, self._summary, self._buffers, self._disk = format, summary, buffers, disk
        self._version: str | None = None
        self._lock = threading.RLock()
        self._known: dict[str, Any] = {}

    def once(self, name: str, find: Callable[[], T]) -> T:
        """The result of `find`, which only the first thread to ask calls. After an error, the next one tries again."""
        if name not in self._known:
            with self._lock:
                if name not in self._known:
                    self._known[name] = find()
        return self._known[name]

    def fetch(self, start: int, stop: int, *, is_checked: bool = False) -> Part:
        """A range of the shard. Unless the caller checks the bytes, all must come from one version of the file."""
        read = partial(read_range, is_checked=is_checked) if self.cache is None else self.cache.read_range
        try:
            part = read(self.location, self.options, start, stop, self._version)
        except FileChanged:
            if not is_checked:
                raise
            part = read(self.location, self.options, start, stop)
        self._version = part.version
        self.check_size(part.size)
        return part

    def view(self, start: int, stop: int) -> memoryview:
        """A range of the shard, which the caller checks against the index."""
        if is_local(self.location) and self.cache is None and hasattr(os, "preadv"):
            # Each system call hands the GIL to another thread, so this makes as few as it can.
            self.once("size", lambda: self.check_size(os.path.getsize(self.location)))
            if (view := self._disk.read(self.location, start, stop)) is not None:
                return view
        data = self.fetch(start, stop, is_checked=True).data
        # The copy lets the allocator use the download's memory for the next, instead of asking for fresh pages.
        (view := self._buffers.take(len(data)))[:] = data
        return view

    def check_size(self, size: int | None) -> None:
        if None not in (size, self.count.size) and size != self.count.size and not self.is_damaged():
            fault = f"the shard had {self.count.size} bytes when it was counted, and has changed to {size}"
            raise wrong_count(self.location, fault)

    def changed(self) -> ValueError:
        return wrong_count(self.location, "the shard has changed since it was counted or indexed")

    def check_count(self, found: Count) -> None:
        """Raise unless `found` is a count of the same shard as ours."""
        if found.samples != self.count.samples:
            raise wrong_count(self.location, f"it is {self.count.samples}, but the shard has {found.samples}")
        if not self._fits(found):
            raise self.changed()

    def _fits(self, found: Count) -> bool:
        ours = self.count
        pairs = (ours.samples, found.samples), (ours.size, found.size), (ours.checksum, found.checksum)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def _scan(self) -> Scan:
        return scanned(self._format, self.location, self.options, tolerant=self.tolerant)

    def scan(self) -> Scan:
        """A scan by this process. It is for when the shard does not fit its count or index, to find out why."""
        return self.once("scan", lambda: replace(self._scan(), keys=None))

    def is_damaged(self) -> bool:
        """Whether the shard has damage that may be skipped."""
        return self.tolerant and not self.scan().is_sound

    def _index_locations(self) -> list[str]:
        given = [] if self._summary is None else [beside(self._summary, index_name(self.location))]
        remembered = [remembered_at(self._format, self.location)] if is_local(self.location) else []
        return [*given, index_location(self.location), *remembered]

    def _read_file(self, location: str) -> bytes:
        read = read_range if self.cache is None or is_local(location) else self.cache.read_range
        return read_file(location, options_for(location, self.location, self.options), MAX_INDEX_BYTES, read)

    def index(self) -> ShardIndex | None:
        """The index that fits the count, or None if there is none and the shard is damaged."""
        return self.once("index", self._find_index)

    def _find_index(self) -> ShardIndex | None:
        index = self._stored_index()
        if index is None:
            index = self.scan().index
            if self.is_damaged():
                return None
            self.check_count(index.count)
            if not is_local(self.location):
                warnings.warn(
                    f"The index of {shown(self.location)} is missing, damaged or stale, so each worker first "
                    f"reads the whole shard. Write it again with: {index_command([self.location])}",
                    stacklevel=1,
                )
        self.nbytes = index.nbytes
        return index

    def _stored_index(self) -> ShardIndex | None:
        for location in self._index_locations():
            try:
                index = ShardIndex.from_bytes(self._read_file(location), location)
            except (*ABSENT, ValueError):
                continue
            if self._fits(index.count):
                return index
        return None

    def row_keys(self) -> Iterator[str]:
        """For formats whose samples have no names: the shard's path, and the number of each row."""
        folder = os.path.normpath(self.location).replace("\\", "/")
        return (f"{folder}/{row}" for row in range(self.count.samples))

    def stored_keys(self) -> list[str]:
        """The keys that a scan finds, from beside the index if they are there."""
        for location in self._index_locations() if self.count.checksum is not None else ():
            try:
                return keys_from_bytes(self._read_file(keys_location(location)), self.count)
            except (*ABSENT, ValueError):
                continue
        scan = self._scan()
        if scan.is_sound:
            self.check_count(scan.index.count)
        # The samples that damage has taken keep their numbers, under an empty key.
        return [*(scan.keys or ()), *[""] * self.count.samples][: self.count.samples]
