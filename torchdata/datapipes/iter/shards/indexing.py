"""Finds and stores the indexes of shards: beside them, in a folder of the user's choice, or in the user's cache."""

import hashlib
import os
import shlex
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import Part, RangesIgnored, open_source, publish_file, read_range
from torchdata.datapipes._io.writing import replacing
from torchdata.datapipes.iter.shards.count_files import MAX_COUNTS_BYTES, SUMMARY_NAME, Counts
from torchdata.datapipes.iter.shards.format import Count, Format, Scan
from torchdata.datapipes.iter.shards.index import (
    INDEX_FOLDER,
    MAX_INDEX_BYTES,
    ShardIndex,
    beside,
    index_location,
    index_name,
    keys_location,
    keys_to_bytes,
    split_location,
)
from torchdata.datapipes.iter.shards.locations import allows_threads, is_http, is_local, options_for

T = TypeVar("T")
Options = Mapping[str, Any]

SCAN_THREADS = 8
# An object store refuses, rather than say that a file is missing, to a user who may not list it.
ABSENT = (FileNotFoundError, NotADirectoryError, PermissionError)
_REPORT_SECONDS = 3.0
_HEAD_BYTES = 1024


def index_command(patterns: Sequence[str], *flags: str) -> str:
    """The shell command that indexes these shards, without their credentials."""
    names = [shown(pattern) for pattern in patterns] if len(patterns) <= 3 else ["SHARDS"]
    words = [*flags, *(["--to", "index"] if is_http(patterns[0]) else [])]
    words += ["--", *names] if any(name.startswith("-") for name in names) else names
    return f"python -m torchdata.datapipes index {shlex.join(words)}"


def wrong_count(shard: str, fault: str) -> ValueError:
    return ValueError(
        f"The count of {shown(shard)} is wrong or stale: {fault}. Correct it in `counts` if it is from there, "
        f"or else count again with: {index_command([shard], '--force')}"
    )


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


def read_file(location: str, options: Options, limit: int, read: Callable[..., Part] = read_range) -> bytes:
    """A file's content, or its first `limit` bytes and one more."""
    try:
        return read(location, options, 0, limit + 1).data
    except RangesIgnored:
        with closing(open_source(location, options)) as source:
            return source.pread(limit + 1, 0)


@contextmanager
def draft_of(location: str, options: Options) -> Iterator[str]:
    """A local path to write to, whose file is published at `location` if the block succeeds."""
    if is_local(location):
        with replacing(location) as draft:
            yield draft
    else:
        with tempfile.TemporaryDirectory(prefix="torchdata-") as folder:
            yield (draft := os.path.join(folder, "draft"))
            publish_file(location, draft, options)


def _write_file(location: str, data: bytes, options: Options) -> None:
    with draft_of(location, options) as draft, open(draft, "wb") as file:
        file.write(data)


def save_index(location: str, scan: Scan, options: Options) -> None:
    # The index comes last, since it marks the shard as done.
    if scan.keys is not None:
        _write_file(keys_location(location), keys_to_bytes(scan.keys, scan.index.count), options)
    _write_file(location, scan.index.to_bytes(), options)


def index_head(location: str, options: Options) -> ShardIndex | None:
    """The index without its pieces, or None if there is none. A damaged one counts as none."""
    with suppress(*ABSENT, ValueError):
        return ShardIndex.from_head(read_file(location, options, _HEAD_BYTES))
    return None


def local_stamp(shard: str) -> tuple[int, str]:
    """The size and version of a local shard."""
    status = os.stat(shard)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"Only ordinary files can be shards, and {shard} is none. For a stream, use `open_files`.")
    return status.st_size, str(status.st_mtime_ns)


def remembered_at(format: Format, shard: str) -> str:
    """Where the scan of a local shard is kept. It is not beside the shard: reading a data set should not change it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(os.fsencode(os.path.realpath(shard))).hexdigest()[:32]
    return os.path.join(home, "torchdata", "indexes-2", f"{name}{format.suffixes[0]}.idx")


def scanned(format: Format, shard: str, options: Options, *, tolerant: bool) -> Scan:
    """A new scan. That of a sound local shard is remembered."""
    if not is_local(shard):
        return format.scan(shard, options, tolerant=tolerant)
    _, version = local_stamp(shard)
    scan = format.scan(shard, {}, tolerant=tolerant)
    scan = replace(scan, index=replace(scan.index, version=version))
    if scan.is_sound:
        # Without a home folder to write to, the next run only has to scan again.
        with suppress(OSError):
            save_index(remembered_at(format, shard), scan, {})
    return scan


def local_count(format: Format, shard: str, *, tolerant: bool) -> Count:
    """From the index beside a local shard, from a remembered scan, or from a new one."""
    size, version = local_stamp(shard)
    if (stored := index_head(index_location(shard), {})) and stored.count.size == size:
        return stored.count
    remembered = index_head(remembered_at(format, shard), {})
    if remembered and (remembered.count.size, remembered.version) == (size, version):
        return remembered.count
    scan = scanned(format, shard, {}, tolerant=tolerant)
    # With the count from before the damage, the samples of other shards keep their numbers.
    earlier = [] if scan.is_sound else [index.count for index in (stored, remembered) if index]
    return next((count for count in earlier if count.samples >= scan.index.count.samples), scan.index.count)


def _current_count(shard: str, location: str, options: Options) -> Count | None:
    """The count in the index at `location`, if that is sound, has checksums and fits the shard."""
    if is_local(shard):
        size, version = local_stamp(shard)
    else:
        with closing(open_source(shard, options)) as source:
            size, version = source.size, source.version  # type: ignore[assignment]
    with suppress(*ABSENT, ValueError):
        data = read_file(location, options_for(location, shard, options), MAX_INDEX_BYTES)
        index = ShardIndex.from_bytes(data, location)
        if index.count.checksum is not None and index.count.size == size and index.version in (None, version):
            return index.count
    return None


def write_indexes(
    format: Format, shards: list[str], folder: str | None, options: Options, *, force: bool, tolerant: bool, jobs: int
) -> list[Count]:
    """Write each missing or stale index, then the summaries. They go beside the shards, or into `folder`."""
    summaries: dict[str, dict[str, str]] = {}
    summary_of: dict[str, str] = {}
    for shard in shards:
        name = split_location(shard)[1]
        if folder is None and is_http(shard):
            raise ValueError(f"Cannot write an index beside {shown(shard)}. Choose a folder with --to.")
        summary = f"{folder.rstrip('/')}/{SUMMARY_NAME}" if folder else beside(shard, f"{INDEX_FOLDER}/{SUMMARY_NAME}")
        summary_of[shard] = summary
        if summaries.setdefault(summary, {}).setdefault(name, shard) != shard:
            raise ValueError(f"Two shards are named {name}, so their indexes cannot share a folder. Omit --to.")

    def write(shard: str) -> Count:
        location = beside(summary_of[shard], index_name(shard))
        if not force and (count := _current_count(shard, location, options)):
            return count
        version = local_stamp(shard)[1] if is_local(shard) else None
        scan = format.scan(shard, options, tolerant=tolerant)
        index = replace(scan.index, version=version or scan.index.version)
        save_index(location, replace(scan, index=index), options_for(location, shard, options))
        return index.count

    unique = list(summary_of)
    jobs = jobs if allows_threads(folder or "") else 1
    counts = dict(zip(unique, for_each(write, unique, "Shards indexed", jobs), strict=True))
    for summary, members in summaries.items():
        entries, own_options = {}, options_for(summary, next(iter(members.values())), options)
        with suppress(*ABSENT, ValueError):
            entries = Counts.from_bytes(read_file(summary, own_options, MAX_COUNTS_BYTES), summary).entries
        entries.update((name, counts[shard]) for name, shard in members.items())
        _write_file(summary, Counts(entries).to_summary(), own_options)
    return list(counts.values())
