"""Makes the indexes of shards by scanning them, and stores and finds them."""

import hashlib
import os
import shlex
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from tarfile import BLOCKSIZE
from typing import Any, TypeVar

from torchdata.datapipes._io.compression import compression_of
from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes._io.stores import open_source, publish_file, read_object
from torchdata.datapipes._io.writing import replacing
from torchdata.datapipes.iter.shards.count_files import MAX_COUNTS_BYTES, SUMMARY_NAME, Count, Counts
from torchdata.datapipes.iter.shards.index import (
    INDEX_FOLDER,
    MAX_INDEX_BYTES,
    ShardIndex,
    beside,
    index_location,
    index_name,
    split_location,
    without_offsets,
)
from torchdata.datapipes.iter.shards.locations import allows_threads, is_http, is_local, options_for
from torchdata.datapipes.iter.tar.shard import ReadHistory, scan_shard

T = TypeVar("T")

SCAN_THREADS = 8
# An object store refuses, rather than say that a file is missing, to a user who may not list it.
ABSENT = (FileNotFoundError, NotADirectoryError, PermissionError)
_REPORT_SECONDS = 3.0
_HEAD_BYTES = 1024


def index_command(patterns: Sequence[str], *flags: str) -> str:
    """The shell command that indexes these shards, without their credentials."""
    names = [public_name(pattern) for pattern in patterns] if len(patterns) <= 3 else ["SHARDS"]
    words = [*flags, *(["--to", "index"] if is_http(patterns[0]) else [])]
    words += ["--", *names] if any(name.startswith("-") for name in names) else names
    return f"python -m torchdata.datapipes index {shlex.join(words)}"


def for_each(work: Callable[[str], T], locations: Sequence[str], doing: str, threads: int) -> list[T]:
    """`work` for each location, on threads. Long work reports its progress, and the first error stops it."""
    results: list[Any] = [None] * len(locations)
    # The ranks on one machine each start elsewhere, so that they profit from each other's scans.
    first = int(rank) * 7919 if (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() else 0
    turns, lock, errors = iter(range(first, first + len(locations))), threading.Lock(), list[BaseException]()
    done, reported = 0, time.monotonic()

    def take_turns() -> None:
        nonlocal done, reported
        try:
            for turn in turns:
                if errors:
                    return
                number = turn % len(locations)
                results[number] = work(locations[number])
                with lock:
                    done += 1
                    if time.monotonic() - reported > _REPORT_SECONDS:
                        reported = time.monotonic()
                        print(f"{doing}: {done:,} of {len(locations):,}", file=sys.stderr, flush=True)
        except BaseException as error:
            errors.append(error)

    count = min(threads, len(locations)) if all(map(allows_threads, locations)) else 1
    # Daemons, so that an interrupt does not wait for the scan of a large shard.
    pool = [threading.Thread(target=take_turns, name="torchdata-count", daemon=True) for _ in range(count)]
    try:
        for thread in pool:
            thread.start()
        for thread in pool:
            thread.join()
    except BaseException as error:
        errors.append(error)
        raise
    if errors:
        raise errors[0]
    return results


def read_file(location: str, options: Mapping[str, Any], limit: int) -> bytes:
    """A file's content, or its first `limit` bytes and one more."""
    if is_local(location):
        with open(location, "rb") as file:
            # Asked for the limit, Python would set that much memory aside.
            return file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)
    with closing(open_source(location, options)) as source:
        return source.pread(limit + 1, 0)


def _write_file(location: str, data: bytes, options: Mapping[str, Any]) -> None:
    if is_local(location):
        with replacing(location) as draft, open(draft, "wb") as file:
            file.write(data)
    else:
        publish_file(location, data, options)


def _read_index(location: str, options: Mapping[str, Any], *, offsets: bool) -> ShardIndex | None:
    """None if there is none. A damaged index counts as none, since a scan replaces it."""
    with suppress(*ABSENT, ValueError):
        if not is_local(location):
            data = read_object(location, options)
        elif offsets or not (data := without_offsets(read_file(location, options, _HEAD_BYTES)) or b""):
            data = read_file(location, options, MAX_INDEX_BYTES)
        return ShardIndex.from_bytes(data if offsets else without_offsets(data) or data, location)
    return None


def _local_stamp(shard: str) -> tuple[int, str]:
    """The size and version of a local shard."""
    status = os.stat(shard)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"TarSamples reads only ordinary files, and {shard} is none. For a stream, use load_from_tar.")
    return status.st_size, str(status.st_mtime_ns)


def _remembered_at(shard: str) -> str:
    """Not beside the shard: reading a data set should not change it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(os.fsencode(os.path.realpath(shard))).hexdigest()[:32]
    return os.path.join(home, "torchdata", "tar-indexes", f"{name}.idx")


def local_index(shard: str, *, offsets: bool) -> ShardIndex | None:
    """The index that fits a local shard as it is now: the one beside it, or else that of an earlier scan."""
    size, version = _local_stamp(shard)
    if (index := _read_index(index_location(shard), {}, offsets=offsets)) and index.size == size:
        return index
    index = _read_index(_remembered_at(shard), {}, offsets=offsets)
    return index if index and (index.size, index.version) == (size, version) else None


def is_cut_short(shard: str, options: Mapping[str, Any]) -> bool:
    """Whether `shard` is a plain tar without an end marker. Cut between two members, it reads without an error."""
    with closing(open_source(shard, {} if is_local(shard) else options)) as source:
        if source.size is None or compression_of(source.pread(BLOCKSIZE, 0)):
            return False
        return any(source.pread(2 * BLOCKSIZE, max(source.size - 2 * BLOCKSIZE, 0)))


class Scanner:
    """Scans shards. If `tolerant`, a damaged one gives a warning and counts as its samples before the damage."""

    def __init__(self, options: Mapping[str, Any], history: ReadHistory, *, tolerant: bool) -> None:
        self.options, self.history, self.tolerant = options, history, tolerant

    def _scan(self, shard: str, source: ByteSource | None) -> tuple[ShardIndex, bool]:
        """The index, and whether the shard is sound."""
        size, version = _local_stamp(shard) if source is None else (source.size, source.version)
        damage: list[bool] = []
        on_skip = (lambda: damage.append(True)) if self.tolerant else None
        samples, offsets, *_ = scan_shard(shard, source, on_skip=on_skip, history=self.history)
        return ShardIndex(size, samples, offsets, version), not damage

    def local_count(self, shard: str) -> Count:
        """From an index, or from a scan that is then remembered."""
        if (index := local_index(shard, offsets=False)) is None:
            index, is_sound = self._scan(shard, None)
            if is_sound and not (self.tolerant and is_cut_short(shard, {})):
                # Without a home folder to write to, the next run only has to scan again.
                with suppress(OSError):
                    _write_file(_remembered_at(shard), index.to_bytes(), {})
            else:
                # With the count from before the damage, the samples of other shards keep their positions.
                earlier = (_read_index(at, {}, offsets=False) for at in (index_location(shard), _remembered_at(shard)))
                index = next((old for old in earlier if old and old.samples >= index.samples), index)
        return Count(index.samples, index.size)

    def stored_count(self, shard: str) -> Count | None:
        index = _read_index(index_location(shard), self.options, offsets=False)
        return None if index is None else Count(index.samples, index.size)

    def _write_index(self, shard: str, location: str, force: bool) -> Count:
        source = None if is_local(shard) else open_source(shard, self.options)
        options = options_for(location, shard, self.options)
        try:
            size, version = _local_stamp(shard) if source is None else (source.size, source.version)
            index = None if force else _read_index(location, options, offsets=True)
            if index is None or index.size != size or index.version not in (None, version):
                index, _ = self._scan(shard, source)
                _write_file(location, index.to_bytes(), options)
        finally:
            if source is not None:
                source.close()
        return Count(index.samples, index.size)

    def write_indexes(self, shards: list[str], folder: str | None, *, force: bool, threads: int) -> list[Count]:
        """Write each missing or stale index, then the summaries. They go beside the shards, or into `folder`."""
        summaries: dict[str, dict[str, str]] = {}
        summary_of: dict[str, str] = {}
        for shard in shards:
            name = split_location(shard)[1]
            if folder is None and is_http(shard):
                raise ValueError(f"Cannot write an index beside {public_name(shard)}. Choose a folder with --to.")
            summary = (
                f"{folder.rstrip('/')}/{SUMMARY_NAME}" if folder else beside(shard, f"{INDEX_FOLDER}/{SUMMARY_NAME}")
            )
            summary_of[shard] = summary
            if summaries.setdefault(summary, {}).setdefault(name, shard) != shard:
                raise ValueError(f"Two shards are named {name}, so their indexes cannot share a folder. Omit --to.")

        def write(shard: str) -> Count:
            return self._write_index(shard, beside(summary_of[shard], index_name(shard)), force)

        unique = list(summary_of)
        threads = threads if allows_threads(folder or "") else 1
        counts = dict(zip(unique, for_each(write, unique, "Shards indexed", threads), strict=True))
        for summary, members in summaries.items():
            entries, options = {}, options_for(summary, next(iter(members.values())), self.options)
            with suppress(*ABSENT, ValueError):
                entries = Counts.from_bytes(read_file(summary, options, MAX_COUNTS_BYTES), summary).entries
            entries.update((name, counts[shard]) for name, shard in members.items())
            _write_file(summary, Counts(entries).to_summary(), options)
        return list(counts.values())
