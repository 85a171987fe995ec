"""The shards that a command was given. Unlike a source, it can read them without knowing their counts."""

import os
import random
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchdata.datapipes.iter.shards import jsonl_format
from torchdata.datapipes.iter.shards.counting import NoCounts, find_counts
from torchdata.datapipes.iter.shards.format import Count, Format, Sample, Scan
from torchdata.datapipes.iter.shards.index import MAX_INDEX_BYTES, ShardIndex, beside, index_location, index_name
from torchdata.datapipes.iter.shards.indexing import ABSENT, SCAN_THREADS, for_each, local_stamp, read_file
from torchdata.datapipes.iter.shards.locations import is_local, options_for
from torchdata.datapipes.iter.shards.store import Store
from torchdata.datapipes.iter.shards.stream import Stream
from torchdata.datapipes.iter.shards.tar_format import TarFormat
from torchdata.datapipes.iter.tar.samples import ScatteredSampleError
from torchdata.datapipes.iter.tar.shard import shard_samples

# A quick look takes about so many bytes in all, from the starts of so many shards.
_HEAD_BYTES, _HEAD_SHARDS = 16 << 20, 8
_EMPTY_TAR_BYTES = 10240
_PARQUET_ROWS = 64


class Reading(NamedTuple):
    """What is known of a shard once it has been read. If only its start was, `found.samples` is an estimate."""

    location: str
    found: Count
    is_whole: bool
    # What the caller's function has made of the samples, without each None.
    results: list[Any]


class _WithoutScans:
    """A format for `find_counts` that refuses to read a large local shard just to count it."""

    def __init__(self, format: Format) -> None:
        self._format = format

    def __getattr__(self, name: str) -> Any:
        return getattr(self._format, name)

    def scan(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> Scan:
        if is_local(location) and not self.has_footer and local_stamp(location)[0] > _EMPTY_TAR_BYTES:
            raise NoCounts
        return self._format.scan(location, options, tolerant=tolerant)


def key_folder(location: str) -> str:
    """What a shard's whole keys begin with."""
    return os.path.normpath(location).replace("\\", "/") + "/"


def short_key(location: str, number: int, sample: Sample | ValueError) -> str:
    """A sample's key without the name of its shard. A row that has none goes by its number in the shard."""
    key = sample.get("__key__", number) if isinstance(sample, dict) else number
    return str(key).removeprefix(key_folder(location))


@dataclass
class Dataset:
    format: Format
    shards: list[str]
    options: Mapping[str, Any]
    counts_file: str | None

    def counts(self) -> list[Count] | None:
        """The counts that a source would go by, or None if it would have to scan the shards or lacks counts."""
        format: Any = _WithoutScans(self.format)
        with suppress(NoCounts):
            options = self.options
            return find_counts(
                format, self.shards, self.shards, self.counts_file, storage_options=options, tolerant=False
            )[0]
        return None

    def index(self, shard: str) -> ShardIndex | None:
        """The shard's stored index, if it has one. A damaged one is a ValueError."""
        given = [beside(os.path.expanduser(self.counts_file), index_name(shard))] if self.counts_file else []
        for location in *given, index_location(shard):
            with suppress(*ABSENT):
                data = read_file(location, options_for(location, shard, self.options), MAX_INDEX_BYTES)
                return ShardIndex.from_bytes(data, location)
        return None

    def heads(self, use: Callable[[int, Any], Any], chance: random.Random) -> list[Reading]:
        """Read the starts of a few shards."""
        chosen = chance.sample(self.shards, min(len(self.shards), _HEAD_SHARDS))
        limit = _HEAD_BYTES / len(chosen)
        return for_each(lambda shard: self.read(shard, use, limit), chosen, "Shards read", SCAN_THREADS)

    def read(self, shard: str, use: Callable[[int, Any], Any], limit: float = float("inf")) -> Reading:
        """Call `use` with the number of each sample and the sample, until about `limit` bytes have been read.

        For a bad line of JSON, `use` gets the error in place of a sample. Other damage is raised.
        """
        if self.format.has_footer:
            return self._read_rows(shard, use, limit)
        with suppress(ScatteredSampleError):
            return self._read_stream(shard, use, limit, gather=False)
        return self._read_stream(shard, use, float("inf"), gather=True)

    def _read_rows(self, shard: str, use: Callable[[int, Any], Any], limit: float) -> Reading:
        count = self.format.scan(shard, self.options, tolerant=False).index.count
        rows = int(min(count.samples, 1 + limit * (count.samples + 1) / (count.unpacked or 1)))
        store = Store(self.format, storage_options=self.options, cache=None, summary=None, tolerant=False)
        results: list[Any] = []
        with closing(store.reader(shard, count)) as reader:
            for start in range(0, rows, _PARQUET_ROWS):
                numbers = range(start, min(start + _PARQUET_ROWS, rows))
                results += (each for each in map(use, numbers, reader.read(numbers)) if each is not None)
        return Reading(shard, count, rows == count.samples, results)

    def _read_stream(self, shard: str, use: Callable[[int, Any], Any], limit: float, *, gather: bool) -> Reading:
        results: list[Any] = []
        with Stream(shard, self.options, tolerant=False) as stream:
            # Only the stream can tell how many bytes a part of the shard has taken.
            is_in_place = stream.is_in_place and limit >= (stream.size or 0)
            is_tar, position, number = isinstance(self.format, TarFormat), 0, -1
            samples = _tar_samples(shard, None if is_in_place else stream, gather) if is_tar else _lines(shard, stream)
            with closing(samples):
                for number, sample in enumerate(samples):
                    # Parsers read ahead, so bytes and samples match only at the moment when the parser reads more.
                    if limit <= position < stream.position:
                        estimate = round(number * (stream.size or position) / position)
                        return Reading(shard, Count(estimate, stream.size), False, results)
                    position = stream.position
                    if (result := use(number, sample)) is not None:
                        results.append(result)
            stream.finish()
        return Reading(shard, Count(number + 1, stream.position, checksum=stream.checksum), True, results)


def _tar_samples(shard: str, stream: Stream | None, gather: bool) -> Generator[Sample, None, None]:
    # `shard_samples` remembers only recent keys, and so would miss the parts of a sample that lie far apart.
    keys = set()
    with closing(shard_samples(shard, stream, gather=gather)) as samples:
        for sample in samples:
            if sample["__key__"] in keys and not gather:
                raise ScatteredSampleError
            keys.add(sample["__key__"])
            yield sample


def _lines(shard: str, stream: Stream) -> Generator[Sample | ValueError | None, None, None]:
    parser = jsonl_format._Parser(shard, tolerant=False)
    with closing(parser.streamed(stream, None)) as records:
        for record in records:
            try:
                yield parser.build(record)
            except ValueError as error:
                yield error
