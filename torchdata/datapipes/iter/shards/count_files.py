"""Reads the files in which data sets state how many samples their shards have."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any
from urllib.parse import unquote

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.shards.format import Count
from torchdata.datapipes.iter.shards.index import (
    MAX_SAMPLES,
    MAX_SHARD_BYTES,
    checked_counts,
    is_whole_number,
    split_location,
)

MAX_COUNTS_BYTES = 128 << 20
# Of the summary that `python -m torchdata.datapipes index` writes for a folder. This is a stored format.
# It has a column for the names and for each field of `Count`, since a million rows would be slow to parse:
# {"format": 2, "shards": ["0.tar"], "samples": [9], "size": [10240], "unit": [1], "unpacked": [10240], "checksum": [7]}
# Format 1 has only sizes:  {"format": 1, "shards": [{"name": "0.tar", "samples": 1000, "size": 10240}]}
SUMMARY_VERSION = 2
SUMMARY_NAME = "counts.json"
_EXAMPLE = '{"train-0.tar": 1000, "train-1.tar": 998}'
_COMPRESSED_NAME = re.compile(r"(?i)\.(?:gz|bz2|xz|lzma|zstd?|lz4|tgz|tbz2?|txz|tzst)\Z")
# Most shards have the same count. An object for each would set off full garbage collections, which are slow.
_shared_count = lru_cache(4096)(Count)


def _number(value: Any, what: str, limit: int = MAX_SAMPLES) -> int:
    # open_clip takes strings of digits, and pandas writes whole floats.
    number = int(value) if isinstance(value, str) and re.fullmatch(r" *[0-9]{1,20} *", value) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= number <= limit or number % 1:  # type: ignore[operator]
        raise ValueError(f"{what} must be a whole number from 0 to {limit:,}, but it is {value!r:.60}")
    return int(number)  # type: ignore[call-overload]


def _count(name: Any, samples: Any, size: Any = None) -> tuple[str, Count]:
    if not isinstance(name, str):
        raise ValueError(f"the name of a shard must be a string, but one is {name!r:.60}")
    # The usual case comes first, since a data set may have a million shards.
    if not is_whole_number(samples, MAX_SAMPLES):
        samples = _number(samples, f"the count of {shown(name):.200}")
    if size is None:
        return name, _shared_count(samples)
    if not is_whole_number(size, MAX_SHARD_BYTES):
        size = _number(size, f"the size of {shown(name):.200}", MAX_SHARD_BYTES)
    return name, _shared_count(samples, size, 0 if _COMPRESSED_NAME.search(name) else 1)


def _summary_entries(document: dict[str, Any]) -> Iterator[tuple[str, Count]]:
    names, columns = document["shards"], [document.get(field, ()) for field in Count._fields]
    if set(map(type, names)) - {str} or not all(type(each) is list and len(each) == len(names) for each in columns):
        raise ValueError(f'it needs names in "shards", and equally long lists in {", ".join(Count._fields)}')
    return zip(names, checked_counts(columns), strict=True)


def _objects(value: Any, name: str) -> Iterable[dict[str, Any]]:
    values = list(value.values()) if isinstance(value, dict) else value
    if not all(isinstance(each, dict) for each in values):
        raise ValueError(f'"{name}" must hold objects')
    return values


def _entries(document: dict[str, Any]) -> Iterator[tuple[str, Count]]:
    if "format" in document and isinstance(document.get("shards"), list):
        if document["format"] == SUMMARY_VERSION:
            yield from _summary_entries(document)
        elif document["format"] == 1:
            for shard in _objects(document["shards"], "shards"):
                yield _count(shard.get("name"), shard.get("samples"), shard.get("size"))
        else:
            raise ValueError(f"its format is not {SUMMARY_VERSION}, so it needs a newer torchdata-datapipes")
    elif isinstance(document.get("shard_counts"), dict):
        # Energon's `.nv-meta/.info.json`.
        yield from (_count(name, samples) for name, samples in document["shard_counts"].items())
    elif isinstance(document.get("splits"), (dict, list)):
        # timm's `_info.json`.
        for split in _objects(document["splits"], "splits"):
            names, lengths = split.get("filenames"), split.get("shard_lengths")
            if not (isinstance(names, list) and isinstance(lengths, list) and len(names) == len(lengths)):
                raise ValueError('each split needs the lists "filenames" and "shard_lengths", equally long')
            yield from map(_count, names, lengths)
    elif isinstance(document.get("shardlist"), list):
        # The index of webdataset's `wids`.
        for shard in _objects(document["shardlist"], "shardlist"):
            yield _count(shard.get("url"), shard.get("nsamples"))
    else:
        yield from (_count(name, samples) for name, samples in document.items())


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result and result[name] != value:
            raise ValueError(f"it has {shown(name):.200} twice, with different values")
        result[name] = value
    return result


def _document(data: bytes, example: str = _EXAMPLE) -> dict[str, Any]:
    if len(data) > MAX_COUNTS_BYTES:
        raise ValueError(f"it is larger than {MAX_COUNTS_BYTES >> 20} MB")
    try:
        # From bytes, json finds UTF-16 and byte order marks by itself.
        document = json.loads(data, object_pairs_hook=_without_conflicts)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON in UTF-8 or UTF-16 ({error}). It should be like {example}") from None
    if not isinstance(document, dict):
        raise ValueError(f"it must be a JSON object, like {example}")
    return document


class Counts:
    """Counts by the names of shards. A name may be a whole path or URL, its end, or just the file name."""

    def __init__(self, entries: dict[str, Count]) -> None:
        self.entries = entries
        self._has_folders = any("/" in name for name in entries)
        self._by_file_name: dict[str, Count | None] | None = None

    @property
    def is_summary(self) -> bool:
        return any(count.size is not None for count in self.entries.values())

    @classmethod
    def from_mapping(cls, mapping: Mapping[Any, Any], pipe: str) -> "Counts":
        try:
            return cls(dict(_count(str(name), samples) for name, samples in mapping.items()))
        except ValueError as error:
            raise ValueError(f"In {pipe}' `counts`, {error}.") from None

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> "Counts":
        """The counts in a file of any of the known layouts. Raises ValueError, naming `location`, for another."""
        try:
            return cls(_without_conflicts(_entries(_document(data))))
        except ValueError as error:
            raise ValueError(f"Cannot read counts from {shown(location)}: {error}.") from None

    def to_summary(self) -> bytes:
        names = sorted(self.entries)
        columns = {field: [getattr(self.entries[name], field) for name in names] for field in Count._fields}
        return (
            json.dumps({"format": SUMMARY_VERSION, "shards": names, **columns}, separators=(",", ":")).encode() + b"\n"
        )

    def of(self, shard: str) -> Count | None:
        if found := self.entries.get(shard):
            return found
        folder, name, _ = split_location(shard)
        # The longest end of the path first, so that `train/0.tar` and `val/0.tar` can differ.
        path, cut = folder + name if self._has_folders else name, 0
        while not (found := self.entries.get(path[cut:])) and (cut := path.find("/", cut) + 1):
            pass
        return found or self._of_file_name(name) or self._of_file_name(unquote(name))

    def _of_file_name(self, name: str) -> Count | None:
        """For counts that were written down with the folder from which the shards have since moved, or on macOS."""
        if self._by_file_name is None:
            self._by_file_name = {}
            for key, count in self.entries.items():
                known = unicodedata.normalize("NFC", split_location(key.strip().replace("\\", "/"))[1])
                self._by_file_name[known] = count if self._by_file_name.get(known, count) == count else None
        return self._by_file_name.get(unicodedata.normalize("NFC", name))


def count_in_stats(data: bytes, location: str) -> Count | None:
    """The count in the `N_stats.json` that img2dataset writes beside `N.tar`, or None if it has no count."""
    try:
        stats = _document(data, '{"successes": 1000}')
        # These are video2dataset's, whose "successes" counts videos. It stores failures too, and clips as samples.
        if "failed_to_subsample" in stats or "bytes_downloaded" in stats:
            return None
        # Its "count" includes the downloads that failed.
        return Count(_number(stats.get("successes"), '"successes"'))
    except ValueError as error:
        raise ValueError(f"Cannot read a count from {shown(location)}: {error}.") from None
