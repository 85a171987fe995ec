"""Reads the formats that are a row of samples, tar and JSON Lines: by range with an index, or else as a stream."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice, pairwise, repeat
from typing import Any, Protocol

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import RangesIgnored
from torchdata.datapipes.iter.shards.format import Sample, Samples
from torchdata.datapipes.iter.shards.index import ShardIndex
from torchdata.datapipes.iter.shards.indexing import index_command, wrong_count
from torchdata.datapipes.iter.shards.store import Shard
from torchdata.datapipes.iter.shards.stream import Stream

# To save requests, this much may be fetched in vain for each byte that is wanted.
_MOST_WASTE = 1 / 3

# Some samples, and the number of one of them.
Place = tuple[Samples, int]


class Parser(Protocol):
    """Finds the samples of one shard. A record is whatever stands for a sample until it is built."""

    # The type of the error that damage raises.
    error: type[Exception]

    def streamed(self, stream: Stream, index: ShardIndex | None) -> Generator[Any, None, None]:
        """The records of the whole shard. Damage ends them with an error, or with `stream.on_skip` and a warning."""

    def build(self, record: Any) -> Sample | None:
        """The sample for a record. The record None, for a sample that damage has taken, gives None."""

    def samples(self, index: ShardIndex, first: int, last: int, data: memoryview) -> Samples | None:
        """The samples in `data`, which is the pieces from `first` to before `last`, or None if it cannot be."""


class LazySamples(Sequence[Sample | None]):
    """Builds each sample when it is asked for. Until then it takes no more memory than its bytes."""

    def __init__(self, build: Callable[[Any], Sample | None], records: list[Any]) -> None:
        self._build, self._records = build, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: Any) -> Any:
        return self._build(self._records[number])

    def __iter__(self) -> Iterator[Sample | None]:
        return map(self._build, self._records)


def _sample_at(place: Place) -> Sample | None:
    return place[0][place[1]]


def joined(spans: Sequence[tuple[int, int]], offset_of: Callable[[int], int] = int) -> list[tuple[int, int]]:
    """Rising spans to request, with the closest made into one for as long as little is fetched in vain."""
    gaps = sorted((offset_of(spans[at][0]) - offset_of(spans[at - 1][1]), at) for at in range(1, len(spans)))
    spare = _MOST_WASTE * (offset_of(spans[-1][1]) - offset_of(spans[0][0]) - sum(gap for gap, _ in gaps))
    breaks = sorted(at for gap, at in gaps if (spare := spare - gap) < 0)
    return [(spans[low][0], spans[high - 1][1]) for low, high in pairwise([0, *breaks, len(spans)])]


def _spans(pieces: Sequence[int], index: ShardIndex) -> list[tuple[int, int]]:
    """The start and stop of each request for these rising numbers of pieces."""
    if pieces[-1] - pieces[0] < len(pieces):
        return [(pieces[0], pieces[-1] + 1)]
    breaks = [0, *(at for at in range(1, len(pieces)) if pieces[at] > pieces[at - 1] + 1), len(pieces)]
    return joined([(pieces[low], pieces[high - 1] + 1) for low, high in pairwise(breaks)], index.start_of)


def _samples_before(index: ShardIndex, piece: int) -> int:
    return index.rows[piece - 1] if index.rows and piece else piece


def _is_rewritten(old: ShardIndex, new: ShardIndex) -> bool:
    """Whether a sound shard differs from its index by more than some damaged bytes within its samples."""
    if old.offsets != new.offsets or old.checksums is None:
        return True
    before, now = old.fingerprints(), new.fingerprints()
    others = [theirs for ours, theirs in zip(before, now, strict=True) if ours != theirs]
    return 2 * len(others) >= len(before) or not set(before).isdisjoint(others)


class PieceReader:
    """A `ShardReader` for what `parser` parses."""

    def __init__(self, shard: Shard, parser: Parser) -> None:
        self._shard, self._parser = shard, parser
        self._stream: Generator[Any, None, None] | None = None
        # The number of the stream's next sample.
        self._next = 0

    def read(self, numbers: Sequence[int]) -> Samples:
        if not len(numbers):
            return []
        if self._stream is None and self._shard.count.unit and (index := self._shard.index()) and index.offsets:
            try:
                return self._by_range(index, numbers)
            except RangesIgnored:
                pass
        return LazySamples(self._parser.build, self._from_stream(numbers))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _by_range(self, index: ShardIndex, numbers: Sequence[int]) -> Samples:
        pieces, places = numbers, list[Place]()
        if rows := index.rows:
            pieces = sorted({bisect_right(rows, number) for number in numbers})
        for first, last in _spans(pieces, index):
            start, stop = index.start_of(first), index.start_of(last)
            data = self._shard.view(start, stop) if index.checksums else memoryview(self._shard.fetch(start, stop).data)
            samples = self._samples(index, first, last, data) or self._salvaged(index, first, last)
            low = _samples_before(index, first)
            wanted = numbers[len(places) : bisect_right(numbers, low + len(samples) - 1)]
            if len(wanted) == len(samples) == len(numbers):
                return samples
            places += ((samples, number - low) for number in wanted)
        return LazySamples(_sample_at, places)

    def _samples(self, index: ShardIndex, first: int, last: int, data: memoryview) -> Samples | None:
        return self._parser.samples(index, first, last, data) if index.matches(first, last, data) else None

    def _salvaged(self, index: ShardIndex, first: int, last: int) -> Samples:
        """The samples of pieces that do not all match the index, with None for the damaged ones, or else an error."""
        shard, start, places = self._shard, index.start_of(first), list[Place]()
        # The read may be at fault: on an old kernel, a direct one loses bytes if another thread forks meanwhile.
        data = memoryview(shard.fetch(start, index.start_of(last), is_checked=bool(index.checksums)).data)
        if samples := self._samples(index, first, last, data):
            return samples
        # Unless it is tolerated, the scan raises for damage that the format itself reveals.
        scan = shard.scan()
        if scan.is_sound and shard.once("is_rewritten", lambda: _is_rewritten(index, scan.index)):
            raise shard.changed()
        for piece in range(first, last):
            low, high = index.start_of(piece), index.start_of(piece + 1)
            if (samples := self._samples(index, piece, piece + 1, data[low - start : high - start])) is None:
                message = f"{shown(shard.location)} is damaged: bytes {low} to {high} do not match its index."
                if not shard.tolerant:
                    command = index_command([shard.location], "--force")
                    raise self._parser.error(f"{message} Download it again. If it was changed on purpose: {command}")
                warnings.warn(f"{message} Their samples are skipped.", stacklevel=1)
                samples = [None] * (_samples_before(index, piece + 1) - _samples_before(index, piece))
            places += ((samples, number) for number in range(len(samples)))
        return LazySamples(_sample_at, places)

    def _from_stream(self, numbers: Sequence[int]) -> list[Any]:
        stream = self._stream = self._stream or self._checked_stream()
        found = []
        for number in numbers:
            if number > self._next:
                next(islice(stream, number - self._next - 1, None))
            found.append(next(stream))
            self._next = number + 1
        return found

    def _checked_stream(self) -> Generator[Any, None, None]:
        """As many records as the count says, with None for those after damage. Any other number is an error."""
        shard, count, found, last = self._shard, self._shard.count, 0, None
        # Only a count from a scan has a checksum, and so an index to go with it.
        index = None if count.checksum is None else shard.index()
        with Stream(shard.location, shard.options, shard.cache, tolerant=shard.tolerant) as stream:
            shard.check_size(stream.size)
            with closing(self._parser.streamed(stream, index)) as records:
                for found, last in enumerate(records, 1):
                    if found > count.samples:
                        raise wrong_count(shard.location, f"it is {count.samples}, but the shard has more")
                    # The last sample waits for the checks, since nobody need ask for another.
                    if found < count.samples:
                        yield last
            if count.checksum is not None:
                stream.finish()
        if not stream.is_damaged:
            shard.check_count(count._replace(samples=found, checksum=stream.checksum))
        yield from [last] if found == count.samples else repeat(None, count.samples - found)
