"""A plain local tar, read by position through a bounded number of descriptors, and a memory of its members.

Nothing here takes a lock or uses a file position, so any thread and any forked process may read.
"""

import io
import marshal
import os
import stat
import tarfile
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes.iter.tar.headers import Listing, read_listing, read_whole, unreadable
from torchdata.datapipes.iter.tar.read_ahead import bypasses_cache

MAX_OPEN_SHARDS = 256

# Oldest first.
_open_shards: "OrderedDict[weakref.ref[_TarShard], None]" = OrderedDict()


class _Descriptor:
    """Closes with its last reference, so that it cannot be closed, and its number reused, under a reading thread."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    # Without the device, whose number differs between machines that share a file system.
    return status.st_size, status.st_mtime_ns, status.st_ino


def _make_room() -> None:
    allowed = os.sysconf("SC_OPEN_MAX")
    limit = MAX_OPEN_SHARDS if allowed < 0 else min(MAX_OPEN_SHARDS, allowed // 4)
    # Another thread may empty the table meanwhile.
    with suppress(KeyError):
        while len(_open_shards) >= limit:
            if (oldest := _open_shards.popitem(last=False)[0]()) is not None:
                oldest._descriptor = None


class _TarShard:
    """One version of the file at `location`, which the user knows as `path`. Dropping it closes the file."""

    def __init__(self, path: str, location: str, stamp: tuple[int, int, int]) -> None:
        self.path = path
        self.location = location
        self.stamp = stamp
        self.size, self.modified_ns, _ = stamp
        self._descriptor: _Descriptor | None = None
        # Unlike the time of the last write, this cannot be set back. It is known once the file is open.
        self.changed_ns = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _TarShard, (self.path, self.location, self.stamp)

    def _changed(self, offset: int) -> tarfile.ReadError:
        reason = "it has changed since its members were listed. Leave shards as they are until the pass is over."
        return unreadable(self.path, offset, reason)

    def _open(self, offset: int = 0) -> _Descriptor:
        _make_room()
        try:
            # Without blocking, in case a named pipe has taken the file's place.
            descriptor = _Descriptor(os.open(self.location, os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            reason = f"it cannot be opened again ({error}). Keep a shard until its members have been read."
            raise unreadable(self.path, offset, reason) from error
        if _stamp(status := os.fstat(descriptor.number)) != self.stamp:
            raise self._changed(offset)
        self.changed_ns = status.st_ctime_ns
        os.set_blocking(descriptor.number, True)
        self._descriptor = descriptor
        _open_shards[weakref.ref(self, partial(_open_shards.pop, default=None))] = None
        return descriptor

    def descriptor(self) -> _Descriptor:
        return self._descriptor or self._open()

    def read_exactly(self, size: int, offset: int, or_fewer: bool = False) -> bytes:
        # Every member is read through this, so it calls no other method.
        descriptor = self._descriptor or self._open(offset)
        try:
            data = os.pread(descriptor.number, size, offset)
            # After the read, so that a write which overtook it is seen.
            status = os.fstat(descriptor.number)
        except OSError as error:
            raise unreadable(self.path, offset, f"{error}.") from error
        if status.st_mtime_ns != self.modified_ns or status.st_size != self.size:
            raise self._changed(offset)
        return data if len(data) == size or or_fewer else read_whole(self, size, offset, "a member")

    def pread(self, size: int, offset: int) -> bytes:
        return self.read_exactly(size, offset, or_fewer=True)

    @contextmanager
    def unchecked(self) -> Iterator[Callable[[int, int], bytes]]:
        """A bare `pread` for many small reads, with one check for changes after them all."""
        descriptor = self.descriptor()
        yield partial(os.pread, descriptor.number)
        self.pread(0, 0)


def local_shard(path: str, file: object) -> _TarShard | None:
    """The shard that `file` is open on, if it is an ordinary file, at its start, that its name still leads to."""
    # Exact types, since a subclass may change what is read.
    raw: Any = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO or raw.closed or isinstance(raw.name, int) or not hasattr(os, "pread"):
        return None
    status = os.fstat(raw.fileno())
    # Some virtual file systems report a size of 0 for everything.
    if not stat.S_ISREG(status.st_mode) or not status.st_size or file.tell():  # type: ignore[attr-defined]
        return None
    # Without a cache, each small read would be a request to the store. Such a file is better read as a stream.
    if read_ahead_bytes() and bypasses_cache(raw.fileno()):
        return None
    shard = _TarShard(path, os.path.realpath(os.fsdecode(raw.name)), _stamp(status))
    try:
        shard.descriptor()
    except tarfile.ReadError:
        return None
    return shard


MAX_INDEX_BYTES = 64 << 20
# A pass that stops near the start of a shard has read at most this many headers in vain.
LISTING_MEMBERS = 64
# Once a pass has come this far into a shard it will probably go on. Then longer listings pay, and so does keeping
# the tiny members that come with the headers, which spares each a read and a check of the file.
_LONG_AFTER_BYTES, _LONG_LISTING_MEMBERS = 4 << 20, 256
# File times are coarse: a shard written this recently could be written again and keep its time.
SETTLE_SECONDS = 2
# The objects and dictionary entries around a listing, or around a shard's listings.
_OVERHEAD_BYTES = 512


class _Budget:
    used = 0

    def admits(self, size: int) -> bool:
        self.used += size + _OVERHEAD_BYTES
        return self.used <= MAX_INDEX_BYTES


class Known:
    """What is known of one version of one shard. It keeps listings as far as `budget` allows."""

    def __init__(self, budget: _Budget | None = None) -> None:
        self._budget = budget
        # By the offset of their first header, and marshalled, which is compact and quick to undo.
        self._listings: dict[int, bytes] = {}
        # Whether all its samples have been found whole.
        self.is_checked = False

    def listings(self, shard: _TarShard) -> Iterator[Listing]:
        """The listings of `shard`: from memory, or else read when they are asked for."""
        listing = Listing(0, {})
        while (offset := listing.end) is not None:
            if packed := self._listings.get(offset):
                listing = Listing(*marshal.loads(packed))
            else:
                is_long = offset >= _LONG_AFTER_BYTES
                count = _LONG_LISTING_MEMBERS if is_long else LISTING_MEMBERS
                with shard.unchecked() as pread:
                    listing = read_listing(shard, pread, listing, count, {} if is_long else None)
                # Without `kept`, the last field.
                fields: Any = listing[:-1]
                if self._budget and self._budget.admits(len(data := marshal.dumps(fields, 2))):
                    self._listings[offset] = data
            yield listing


class ReadHistory:
    """Remembers local shards, so that later passes read no headers.

    Once full it keeps what it has: epochs go in circles, so eviction would lose it all.
    """

    def __init__(self) -> None:
        self._shards: dict[object, Known] = {}
        self._budget = _Budget()

    def of(self, shard: _TarShard) -> Known:
        version = (shard.location, shard.stamp, shard.changed_ns)
        is_settled = abs(time.time() - shard.modified_ns / 1e9) >= SETTLE_SECONDS
        if version not in self._shards and is_settled and self._budget.admits(len(shard.location)):
            self._shards[version] = Known(self._budget)
        return self._shards.get(version) or Known()
