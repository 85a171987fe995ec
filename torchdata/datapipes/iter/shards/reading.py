"""Reads the samples of a share in its order, and checks the shards against their counts."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes.iter.shards.cache import BlockCache
from torchdata.datapipes.iter.shards.order import Share, Span
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.iter.tar.local import Index
from torchdata.datapipes.iter.tar.reader import ArchiveReader, ShardInfo
from torchdata.datapipes.iter.tar.samples import samples_of

# None stands for a sample that damage has taken.
Sample = dict[str, Any] | None


def whole_shard(path: str, tolerant: bool, damage: list[bool] | None = None) -> Generator[Any, None, None]:
    shard, damage = ShardInfo(path), [] if damage is None else damage
    reader = ArchiveReader(Index(), None, (lambda: damage.append(True)) if tolerant else None)
    with open(path, "rb") as file:
        yield from samples_of(shard, reader.batches(shard, file))


def _by_shard(share: Share, spans: list[Span]) -> Iterator[tuple[int, int, list[Span]]]:
    """For each shard that `spans` touch: which it is, the number in the share of its sample 0, and its own spans."""
    shard, base, end = -1, 0, 0
    own: list[Span] = []
    for start, stop in spans:
        while start < stop:
            if not own or start >= end:
                if own:
                    yield shard, base, own
                place = share.line.place_of(share.start + start)
                shard, base, end, own = place.shard, place.start - share.start, place.stop - share.start, []
            own.append((start - base, min(stop, end) - base))
            start = min(stop, end)
    if own:
        yield shard, base, own


class Reader:
    """Reads for one pass."""

    def __init__(
        self, table: _ShardTable, options: Mapping[str, Any], cache: BlockCache | None, tolerant: bool
    ) -> None:
        self._table, self._options, self._cache, self._tolerant = table, options, cache, tolerant

    def samples(self, share: Share, start: int, stop: int) -> Generator[Sample, None, None]:
        """The samples at these positions of `share`."""
        ends = [end for _, end in share.lanes]
        waiting: dict[int, Sample] = {}
        with ExitStack() as stack:
            lanes = [stack.enter_context(closing(self._lane(share, spans))) for spans in share.needs(start, stop)]
            for number in share.samples(start, stop):
                if number not in waiting:
                    for read, waiting[read] in lanes[bisect_right(ends, number)]:
                        if read == number:
                            break
                yield waiting.pop(number)

    def _lane(self, share: Share, spans: list[Span]) -> Generator[tuple[int, Sample], None, None]:
        for shard, base, own in _by_shard(share, spans):
            path, count, damage = self._table.location(shard), self._table.count(shard).samples, list[bool]()
            with closing(whole_shard(path, self._tolerant, damage)) as samples:
                read = 0
                for first, last in own:
                    while read < last:
                        sample, read = next(samples, None), read + 1
                        if (sample is None and not damage) or (read == count and next(samples, None)):
                            raise ValueError(f"{public_name(path)} does not have {count} samples, as its count says.")
                        if read > first:
                            yield base + read - 1, sample
