"""Which sample lies at each position of a source's line. It reads nothing, and holds nothing for each sample.

Checkpoints hold only positions in this order, so it is a stored format.

1. Each pass shuffles the shards and takes them in groups, so that a worker needs the indexes of only so many at a time.
2. The shards of a group are cut into *blocks* of neighbouring samples, each worth one request, at borders that differ
   from pass to pass. A shard that cannot be read by range is one block. The blocks are shuffled, and laid end to end.
3. The result is cut into the workers' shares, and each share into *tiles* of several dozen blocks.
4. The blocks of a tile are read side by side, so that a batch has few samples from any one. If a tile does not fit into
   memory, it is read in *rounds*, each of which takes the next slice of every block.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from torchdata.datapipes._hashing import Integers, below, derived_seed, hashes
from torchdata.datapipes.iter.seeking.source import share_of
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable

# Plans name the version of their order.
VERSION = 2
# A worker holds one round while it fetches the next.
ROUND_BYTES = 48 << 20
BLOCK_BYTES = 1 << 20
# A batch of 64 from so many blocks has 99% of the labels of a full shuffle. Streams cost a connection each.
_BLOCKS_IN_TILE, _STREAMS_IN_TILE = 64, 32
# The most samples in a round, however small they are, and the number if their size is not known.
_LONGEST_ROUND, _UNSIZED_ROUND = 1 << 16, 1000
_FEWEST_IN_GROUP, _MOST_IN_GROUP = 8, 512
# A group's indexes take about 8 bytes a sample. They are bounded in memory, and to 4% of what a worker reads.
_MOST_SAMPLES_IN_GROUP, _SHARE_BYTES_PER_SAMPLE, _MOST_BLOCKS_IN_GROUP = 1 << 22, 200, 640_000


class Stretch(NamedTuple):
    """The settings that fix the order from `start` on. The line is cut into shares every `length` positions."""

    start: int
    length: int
    workers: int
    # None for the stored order.
    seed: int | None
    # The most samples in a round, and in a tile.
    round: int
    tile: int = 0
    # The samples in a block, or 0 to keep the shards in a row; and the shards in a group.
    block: int = 0
    group: int = _MOST_IN_GROUP
    # The shards' `Count.unit`, as a value, how many shards in a row have it, and so on. An index that is written later
    # changes those of the table. Empty for all 0.
    units: Sequence[int] = ()


class _Blocks(NamedTuple):
    """Runs of samples: the number of the first, how many, and whether they can only be read from their start."""

    firsts: Integers
    lengths: Integers
    are_streams: Integers


def round_length(sample_bytes: float | None, buffer_size: int | None, part: float = 1) -> int:
    usual = _UNSIZED_ROUND if sample_bytes is None else min(ROUND_BYTES / sample_bytes, _LONGEST_ROUND)
    return max(int((buffer_size or usual) * part), 1)


def choose_stretch(table: _ShardTable, subset: _Subset, stretch: Stretch, part: float = 1) -> Stretch:
    """`stretch` with all its other settings chosen to suit `round`. A small `part` opens fewer blocks at once."""
    share, sample_bytes = max(-(-stretch.length // stretch.workers), 1), table.sample_bytes or 1
    # Equal tiles, and blocks that are smaller where a worker would otherwise have too few.
    tile = -(-share // -(-share // stretch.round))
    block = max(min(tile // max(int(_BLOCKS_IN_TILE * part), 4), int(BLOCK_BYTES / sample_bytes)), 1)
    indexed = min(_MOST_SAMPLES_IN_GROUP, share * sample_bytes / _SHARE_BYTES_PER_SAMPLE)
    in_shard = max(table.total / len(table.counts), 1)
    group = min(max(indexed / in_shard, _FEWEST_IN_GROUP), _MOST_IN_GROUP, _MOST_BLOCKS_IN_GROUP * block / in_shard)
    starts = np.flatnonzero(np.diff(table.units, prepend=-1))
    units = np.stack([table.units[starts], np.diff(starts, append=len(table.units))], 1).ravel().tolist()
    return with_tiles(table, subset, stretch._replace(block=block, group=max(int(group), 1), units=units), part)


def with_tiles(table: _ShardTable, subset: _Subset, stretch: Stretch, part: float = 1) -> Stretch:
    """`stretch` with tiles that are long enough for several dozen of its blocks."""
    streams = min(max(int(_STREAMS_IN_TILE * part), 2), stretch.round)
    return stretch._replace(tile=max(stretch.round, int(streams * Line(table, subset, stretch).mean_block)))


def shuffled_shards(count: int, seed: int | None, number: int) -> Integers:
    """The order of the shards in the pass with this number."""
    shards = np.arange(count, dtype=np.int64)
    return shards if seed is None else np.argsort(hashes(derived_seed(seed, 0, number), shards))


def _numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths in a row: the run of each element, and its number in that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]


class Line:
    """The order of a subset of a table's samples, which it numbers from 0."""

    def __init__(self, table: _ShardTable, subset: _Subset, stretch: Stretch) -> None:
        self._table, self._subset, self._stretch = table, subset, stretch
        self._starts = subset.count_before(table.starts)
        self._counts = np.diff(self._starts)
        self.total = int(self._starts[-1])
        units = np.repeat(stretch.units[::2], stretch.units[1::2]) if stretch.units else np.zeros_like(self._counts)
        self._units, unit = units, np.maximum(units, 1)
        # For each shard, the length that is cut into blocks, and the length of a block. Where reading can begin only
        # at a row group, they count stored samples, and not the subset's.
        self._lengths = np.where(units > 1, table.counts, self._counts)
        self._steps = np.maximum(np.where(units, unit * np.maximum(stretch.block // unit, 1), self._lengths), 1)
        self.mean_block = self.total / max(int((-(-self._lengths // self._steps)).sum()), 1)
        self._shards, self._blocks = lru_cache(2)(self._find_shards), lru_cache(2)(self._find_blocks)

    def _find_shards(self, number: int) -> tuple[Integers, Integers]:
        shards = shuffled_shards(len(self._counts), self._stretch.seed, number)
        return shards, np.concatenate([[0], np.cumsum(self._counts[shards])])

    def _find_blocks(self, number: int, group: range) -> tuple[_Blocks, Integers]:
        """The blocks of a group of shards in their order, and the position at which each ends in the group."""
        shards, seed = self._shards(number)[0][group.start : group.stop], self._stretch.seed or 0
        counts, steps, units = self._lengths[shards], self._steps[shards], self._units[shards]
        phases = below(steps, derived_seed(seed, 1, number), shards) * (counts > steps)
        phases -= phases % np.maximum(units, 1)
        owner, index = _numbered(-(-(counts + phases) // steps))
        borders = []
        for border in index, index + 1:
            offsets = np.clip(border * steps[owner] - phases[owner], 0, counts[owner])
            stored = self._subset.count_before(self._table.starts[shards][owner] + offsets)
            borders.append(np.where(units[owner] > 1, stored, self._starts[shards][owner] + offsets))
        order = np.arange(len(owner))
        order = np.argsort(hashes(derived_seed(seed, 2, number, group.start), order)) if self._stretch.block else order
        blocks = _Blocks(borders[0][order], (borders[1] - borders[0])[order], (units[owner] != 1)[order])
        return blocks, np.cumsum(blocks.lengths)

    def _tile(self, start: int, stop: int) -> _Blocks:
        """The blocks, and parts of blocks, from `start` to `stop`, which lie in one pass."""
        number, low = divmod(start, self.total)
        high, before, parts = low + stop - start, self._shards(number)[1], []
        shards = len(self._counts)
        groups = max(round(shards / self._stretch.group), 1)
        while low < high:
            group = share_with(int(np.searchsorted(before, low, "right")) - 1, shards, groups)
            blocks, ends = self._blocks(number, group)
            first, last = low - before[group.start], min(high, before[group.stop]) - before[group.start]
            taken = slice(np.searchsorted(ends, first, "right"), np.searchsorted(ends, last) + 1)
            starts = ends[taken] - blocks.lengths[taken]
            skipped = np.maximum(first - starts, 0)
            lengths = np.minimum(ends[taken], last) - starts - skipped
            parts.append((blocks.firsts[taken] + skipped, lengths, blocks.are_streams[taken]))
            low += int(last - first)
        return _Blocks(*map(np.concatenate, zip(*parts, strict=True)))

    def rounds(self, start: int, stop: int) -> Iterator[Integers]:
        """The samples at the positions from `start` to `stop`, a round at a time. No round has a sample twice."""
        stretch = self._stretch
        while start < stop:
            base = start - (start - stretch.start) % stretch.length
            share = share_with(start - base, stretch.length, stretch.workers)
            this_pass = start - start % self.total
            low, high = max(base + share.start, this_pass), min(base + share.stop, this_pass + self.total)
            tile = share_with(start - low, high - low, -(-(high - low) // stretch.tile))
            end = min(low + tile.stop, stop)
            if stretch.seed is None:
                for first in range(start, end, stretch.round):
                    yield np.arange(first, min(first + stretch.round, end)) - this_pass
            else:
                first = low + tile.start
                blocks = self._tile(first, low + tile.stop)
                seed, count = derived_seed(stretch.seed, 3, first), -(-len(tile) // stretch.round)
                yield from _side_by_side(blocks, seed, count, start - first, end - first)
            start = end


def share_with(position: int, total: int, shares: int) -> range:
    """That one of the equal shares of `range(total)` which holds `position`."""
    return share_of(total, shares, ((position + 1) * shares - 1) // total)


def _side_by_side(blocks: _Blocks, seed: int, rounds: int, start: int, stop: int) -> Iterator[Integers]:
    """The samples from `start` to `stop` of a tile that is read in so many rounds."""
    numbers = np.arange(len(blocks.lengths))
    rounding, turns = below(rounds, seed + 1, numbers), below(1 << 20, seed + 2, numbers) / (1 << 20)
    directions = 1 - 2 * below(2, seed + 3, numbers)

    def read_before(round: int) -> Integers:
        return (round * blocks.lengths + rounding) // rounds

    for round in range(bisect_right(range(rounds), start, key=lambda round: read_before(round).sum()) - 1, rounds):
        done = read_before(round)
        if (position := int(done.sum())) >= stop:
            return
        counts = read_before(round + 1) - done
        block, index = _numbered(counts)
        samples = (blocks.firsts + done)[block] + index
        # A slice that can be read by range goes forwards or backwards, so that what is left of it at a checkpoint is
        # still one range. A stream is read from its start in any case, so its slice is shuffled in full.
        within = np.where(blocks.are_streams[block], below(1 << 62, seed, samples), index * directions[block])
        samples = samples[np.lexsort((within, block))]
        order = np.argsort((index + turns[block]) / counts[block], kind="stable")
        if len(wanted := samples[order][max(start - position, 0) : stop - position]):
            yield wanted
