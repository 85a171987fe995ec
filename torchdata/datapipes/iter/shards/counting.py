"""Finds how many samples each shard has: from `counts`, from files beside the shards, or from a scan."""

import os
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import RangesIgnored, open_source, read_range
from torchdata.datapipes.iter.shards.count_files import MAX_COUNTS_BYTES, SUMMARY_NAME, Counts, count_in_stats
from torchdata.datapipes.iter.shards.format import Count, Format
from torchdata.datapipes.iter.shards.index import INDEX_FOLDER, beside, index_location, split_location
from torchdata.datapipes.iter.shards.indexing import (
    ABSENT,
    SCAN_THREADS,
    Options,
    for_each,
    index_command,
    index_head,
    local_count,
    read_file,
    wrong_count,
)
from torchdata.datapipes.iter.shards.locations import is_http, is_local, options_for

_SUMMARY = f"{INDEX_FOLDER}/{SUMMARY_NAME}"
_REQUEST_THREADS = 16


class NoCounts(ValueError):
    """Nothing states how many samples a shard has."""


def find_counts(
    format: Format, shards: list[str], patterns: list[str], counts: Any, *, storage_options: Options, tolerant: bool
) -> tuple[list[Count], str | None]:
    """The count of each shard, and the location of `counts` if the shards' indexes are beside it."""
    summary = None
    if counts is None:
        found = _Search(format, patterns, storage_options, tolerant).counts(shards)
    elif isinstance(counts, Mapping):
        found = _looked_up(shards, Counts.from_mapping(counts, format.pipe), f"{format.pipe}' `counts`")
    elif isinstance(counts, (str, os.PathLike)):
        location = os.path.expanduser(os.fsdecode(counts).removeprefix("file://"))
        known = _counts_at(location, options_for(location, shards[0], storage_options))
        found = _looked_up(shards, known, f"The `counts` file {shown(location)}")
        summary = location if known.is_summary else None
    else:
        kind = type(counts).__name__
        raise TypeError(f"{format.pipe}' `counts` must map file names to numbers or name a JSON file, not a {kind}.")

    def check_empty(shard: str) -> None:
        if samples := format.scan(shard, storage_options, tolerant=tolerant).index.count.samples:
            raise wrong_count(shard, f"it is 0, but the shard has {samples}")

    # Reading checks the other counts, but would never open these shards.
    empty = [shard for shard, count in zip(shards, found, strict=True) if not count.samples]
    for_each(check_empty, empty, "Empty shards checked", _REQUEST_THREADS)
    if len(empty) == len(shards):
        hint = " A sample is made of files whose names differ only in their extension, such as 7.jpg and 7.cls."
        raise ValueError(
            f"{format.pipe} finds no sample in {shown(shards[0])} or any other shard."
            + (hint if ".tar" in format.suffixes else "")
        )
    return _as_served(shards, found, storage_options), summary


def _counts_at(location: str, options: Options) -> Counts:
    return Counts.from_bytes(read_file(location, options, MAX_COUNTS_BYTES), location)


def _looked_up(shards: list[str], known: Counts, origin: str) -> list[Count]:
    found = []
    for shard in shards:
        if (count := known.of(shard)) is None:
            example = f", such as {shown(next(iter(known.entries))):.200}" if known.entries else ""
            raise ValueError(
                f"{origin} has no count for {shown(shard)} among its {len(known.entries)} names{example}. "
                "It needs one for each shard, by file name or URL."
            )
        found.append(count)
    return found


def _as_served(shards: list[str], counts: list[Count], options: Options) -> list[Count]:
    """The counts, with a unit of 0 on HTTP servers that serve no ranges. It asks each server once."""
    serves_ranges: dict[str, bool] = {}
    for number, (shard, count) in enumerate(zip(shards, counts, strict=True)):
        if count.unit and is_http(shard):
            if (host := shard.split("/", 3)[2]) not in serves_ranges:
                try:
                    serves_ranges[host] = bool(read_range(shard, options, 0, 1))
                except RangesIgnored:
                    serves_ranges[host] = False
            if not serves_ranges[host]:
                counts[number] = count._replace(unit=0)
    return counts


class _Search:
    """Looks for counts that the user has not given: first in a file for each folder, then for each shard."""

    def __init__(self, format: Format, patterns: list[str], options: Options, tolerant: bool) -> None:
        self._format, self._patterns, self._options, self._tolerant = format, patterns, options, tolerant

    def counts(self, shards: list[str]) -> list[Count]:
        folders: dict[str, list[str]] = {}
        for shard in shards:
            folders.setdefault(split_location(shard)[0], []).append(shard)
        by_first = {own[0]: own for own in folders.values()}
        found: dict[str, Count] = {}
        for counts in for_each(
            lambda first: self._of_folder(by_first[first]), list(by_first), "Folders searched", _REQUEST_THREADS
        ):
            found.update(counts)
        rest = [shard for shard in dict.fromkeys(shards) if shard not in found]
        threads = SCAN_THREADS if is_local(shards[0]) else _REQUEST_THREADS
        found.update(zip(rest, for_each(self._of_shard, rest, "Shards counted", threads), strict=True))
        return [found[shard] for shard in shards]

    def _of_folder(self, shards: list[str]) -> dict[str, Count]:
        found = self._in_file(shards, _SUMMARY)
        if is_local(shards[0]):
            written = os.stat(beside(shards[0], _SUMMARY)).st_mtime_ns if found else 0
            return {shard: count for shard, count in found.items() if _is_unchanged(shard, count, written)}
        # Indexes and footers tell more than other programs' files do.
        rest = [shard for shard in shards if shard not in found]
        if rest and not self._format.has_footer and not index_head(index_location(rest[0]), self._options):
            for name in "sizes.json", "_info.json":
                found |= self._in_file(rest := [shard for shard in rest if shard not in found], name)
        return found

    def _in_file(self, shards: list[str], name: str) -> dict[str, Count]:
        """The counts that the file `name` in their common folder has for these shards."""
        try:
            known = _counts_at(beside(shards[0], name), self._options) if shards else Counts({})
        except ABSENT:
            return {}
        except ValueError as error:
            # It may be another program's file of the same name.
            warnings.warn(f"{error} {self._format.pipe} looks for counts elsewhere.", stacklevel=1)
            return {}
        return {shard: count for shard in shards if (count := known.of(shard))}

    def _of_shard(self, shard: str) -> Count:
        if is_local(shard):
            return local_count(self._format, shard, tolerant=self._tolerant)
        if self._format.has_footer:
            return self._format.scan(shard, self._options, tolerant=self._tolerant).index.count
        if index := index_head(index_location(shard), self._options):
            return index.count
        with suppress(*ABSENT):
            stem, is_tar, _ = split_location(shard)[1].rpartition(".tar")
            location = beside(shard, f"{stem}_stats.json")
            if is_tar and (count := count_in_stats(read_file(location, self._options, MAX_COUNTS_BYTES), location)):
                return count
        # If the shard itself is missing or forbidden, that is the better error.
        with closing(open_source(shard, self._options)):
            flags = () if ".tar" in self._format.suffixes else ("--format", self._format.suffixes[0][1:])
            use = "\nThen pass counts='index/counts.json'." if is_http(shard) else ""
            raise NoCounts(
                f"{self._format.pipe} needs the number of samples in {shown(shard)}, and finds no index and no "
                f"file that has it. Pass `counts`, or write an index once, with:\n"
                f"    {index_command(self._patterns, *flags)}{use}"
            )


def _is_unchanged(shard: str, count: Count, since_ns: int) -> bool:
    status = os.stat(shard)
    return status.st_size == count.size and status.st_mtime_ns <= since_ns
