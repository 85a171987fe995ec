"""Finds how many samples each shard has: from `counts`, from a scan, or from files beside the shards."""

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes._io.stores import open_source, read_object
from torchdata.datapipes.iter.shards.count_files import MAX_COUNTS_BYTES, SUMMARY_NAME, Count, Counts, count_in_stats
from torchdata.datapipes.iter.shards.index import INDEX_FOLDER, beside, split_location
from torchdata.datapipes.iter.shards.indexing import ABSENT, SCAN_THREADS, Scanner, for_each, index_command, read_file
from torchdata.datapipes.iter.shards.locations import is_http, is_local, options_for
from torchdata.datapipes.iter.tar.shard import shard_samples

_FOLDER_FILES = (f"{INDEX_FOLDER}/{SUMMARY_NAME}", "sizes.json", "_info.json")
_REQUEST_THREADS = 16


def wrong_count(shard: str, fault: str) -> ValueError:
    return ValueError(
        f"The count of {public_name(shard)} is wrong or stale: {fault}. Correct it in `counts` if it is from there, "
        f"or else count again with: {index_command([shard], '--force')}"
    )


def find_counts(
    shards: list[str], patterns: list[str], counts: Any, scanner: Scanner
) -> tuple[list[Count], str | None]:
    """The count of each shard, and the location of `counts` if the shards' indexes are beside it."""
    summary = None
    if counts is None:
        found = _discovered(shards, patterns, scanner)
    elif isinstance(counts, Mapping):
        found = _looked_up(shards, Counts.from_mapping(counts), "TarSamples' `counts`")
    elif isinstance(counts, (str, os.PathLike)):
        location = os.path.expanduser(os.fsdecode(counts).removeprefix("file://"))
        options = options_for(location, shards[0], scanner.options)
        known = Counts.from_bytes(read_file(location, options, MAX_COUNTS_BYTES), location)
        found = _looked_up(shards, known, f"The `counts` file {public_name(location)}")
        summary = location if known.is_summary else None
    else:
        kind = type(counts).__name__
        raise TypeError(f"TarSamples' `counts` must map file names to numbers or name a JSON file, but got a {kind}.")
    # Reading checks the other counts, but would never open these shards.
    unchecked = [shard for shard, count in zip(shards, found, strict=True) if count == (0, None)]
    for_each(lambda shard: _check_empty(shard, scanner), unchecked, "Empty shards checked", _REQUEST_THREADS)
    if not any(count.samples for count in found):
        raise ValueError(
            f"TarSamples finds no sample in {public_name(shards[0])} or any other shard. A sample is made of "
            "neighbouring files whose names differ only in their extension, such as 7.jpg and 7.cls."
        )
    return found, summary


def _looked_up(shards: list[str], known: Counts, origin: str) -> list[Count]:
    found = []
    for shard in shards:
        if (count := known.of(shard)) is None:
            example = f", such as {public_name(next(iter(known.entries))):.200}" if known.entries else ""
            raise ValueError(
                f"{origin} has no count for {public_name(shard)} among its {len(known.entries)} names{example}. "
                "It needs one for each shard, by file name or URL."
            )
        found.append(count)
    return found


def _check_empty(shard: str, scanner: Scanner) -> None:
    with ExitStack() as stack:
        source = None if is_local(shard) else stack.enter_context(closing(open_source(shard, scanner.options)))
        samples = shard_samples(shard, source, on_skip=(lambda: None) if scanner.tolerant else None)
        if next(stack.enter_context(closing(samples)), None):
            raise wrong_count(shard, "it is 0, but the shard has samples")


def _discovered(shards: list[str], patterns: list[str], scanner: Scanner) -> list[Count]:
    local = list(dict.fromkeys(filter(is_local, shards)))
    found = dict(zip(local, for_each(scanner.local_count, local, "Shards counted", SCAN_THREADS), strict=True))
    folders: dict[str, list[str]] = {}
    for shard in shards:
        if shard not in found:
            folders.setdefault(split_location(shard)[0], []).append(shard)

    def of_folder(first: str) -> dict[str, Count]:
        return _in_folder_files(folders[split_location(first)[0]], scanner.options)

    def of_shard(shard: str) -> Count:
        if count := scanner.stored_count(shard) or _in_stats(shard, scanner.options):
            return count
        # If the shard itself is missing or forbidden, that is the better error.
        open_source(shard, scanner.options).close()
        use = "\nThen pass counts='index/counts.json'." if is_http(shard) else ""
        raise ValueError(
            f"TarSamples needs the number of samples in {public_name(shard)}, and finds no index, sizes.json, "
            f"_info.json or _stats.json for it. Pass `counts`, or write an index once, with:\n"
            f"    {index_command(patterns)}{use}"
        )

    for counts in for_each(of_folder, [own[0] for own in folders.values()], "Folders searched", _REQUEST_THREADS):
        found.update(counts)
    rest = [shard for shard in dict.fromkeys(shards) if shard not in found]
    found.update(zip(rest, for_each(of_shard, rest, "Counts fetched", _REQUEST_THREADS), strict=True))
    return [found[shard] for shard in shards]


def _in_folder_files(shards: list[str], options: Mapping[str, Any]) -> dict[str, Count]:
    """The counts that files in their common folder have for these shards."""
    found: dict[str, Count] = {}
    for name in _FOLDER_FILES:
        location = beside(shards[0], name)
        try:
            known = Counts.from_bytes(read_file(location, options, MAX_COUNTS_BYTES), location)
        except ABSENT:
            continue
        except ValueError as error:
            # It may be another program's file of the same name.
            warnings.warn(f"{error} TarSamples looks for counts elsewhere.", stacklevel=1)
            continue
        found.update((shard, count) for shard in shards if shard not in found and (count := known.of(shard)))
        if found.keys() >= set(shards):
            break
    return found


def _in_stats(shard: str, options: Mapping[str, Any]) -> Count | None:
    name = split_location(shard)[1]
    location = beside(shard, f"{name.rpartition('.tar')[0] or name}_stats.json")
    try:
        return count_in_stats(read_object(location, options), location)
    except ABSENT:
        return None
