"""The order of an epoch, as arithmetic on the shards' counts. It reads nothing, and holds nothing for each sample.

Checkpoints hold only positions in this order, so it is a stored format. Hence it uses integers and a hash of its own,
and no generator of Python's or numpy's.

1. The shuffled shards are laid end to end, pass after pass: the *line*. An epoch is a stretch of the line.
2. That stretch is cut into equal *shares*, one for each worker of each rank.
3. A share is cut between shards into a few *lanes*. They are read forwards and side by side, so that they end
   together. That gives each sample a time at which it is read.
4. Each sample waits for a random time, and the samples come out in the order in which their waits end. The waits
   are distributed as in a shuffle buffer, but they are bounded and depend on nothing that came before. So the buffer
   at any *position* of the output follows from the last few `buffer_size` samples alone.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
# A half-open range.
Span = tuple[int, int]

_FEWEST_LANES, _MOST_LANES = 4, 32
# A sample waits for at most this many half-lives of the buffer.
_HALF_LIVES = 5
_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _hashes(seed: int, numbers: Integers) -> NDArray[np.uint64]:
    """The outputs with these numbers of the generator SplitMix64."""
    x = numbers.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64((seed + _GOLDEN) & _MASK)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def derived_seed(*numbers: int) -> int:
    seed = 0
    for number in numbers:
        seed = int(_hashes(seed ^ (number & _MASK), np.zeros(1, np.int64))[0])
    return seed


def share_of(total: int, shares: int, share: int) -> Span:
    return share * total // shares, (share + 1) * total // shares


class Interval(NamedTuple):
    """Positions in the output of one of the shares with which the epoch began."""

    share: int
    start: int
    stop: int


def _without_first(count: int, intervals: list[Interval]) -> list[Interval]:
    for number, (share, start, stop) in enumerate(intervals):
        if count < stop - start:
            return [Interval(share, start + count, stop), *intervals[number + 1 :]]
        count -= stop - start
    return []


def _cut_evenly(intervals: list[Interval], shares: int) -> list[list[Interval]]:
    total = sum(stop - start for _, start, stop in intervals)
    rest, result = intervals[::-1], []
    for share in range(shares):
        first, last = share_of(total, shares, share)
        own, missing = [], last - first
        while missing:
            origin, start, stop = rest.pop()
            end = min(stop, start + missing)
            own.append(Interval(origin, start, end))
            missing -= end - start
            if end < stop:
                rest.append(Interval(origin, end, stop))
        result.append(own)
    return result


def remaining(total: int, cuts: Sequence[Sequence[int]], share: int) -> list[Interval]:
    """What is left for one share of the last layout, in an epoch of `total` samples.

    `cuts` has a row for each layout that the epoch has run under: the samples consumed from each of its shares.
    """
    spans = (share_of(total, len(cuts[0]), number) for number in range(len(cuts[0])))
    shares = [[Interval(number, 0, stop - start)] for number, (start, stop) in enumerate(spans)]
    for layout, row in enumerate(cuts):
        if layout:
            shares = _cut_evenly([interval for own in shares for interval in own], len(row))
        for number, (consumed, own) in enumerate(zip(row, shares, strict=True)):
            if not 0 <= consumed <= (size := sum(stop - start for _, start, stop in own)):
                raise ValueError(
                    f"TarSamples cannot resume after {consumed} samples of share {number}, which has {size}. "
                    "The position was saved for other shards or another `epoch_size`."
                )
            shares[number] = _without_first(consumed, own)
    return shares[share]


class Place(NamedTuple):
    """A shard on the line."""

    shard: int
    start: int
    stop: int


class Line:
    """The samples of all shards, pass after pass. With a seed, each pass has the shards in another order."""

    def __init__(self, counts: Integers, seed: int | None) -> None:
        self.counts = counts
        self.seed = seed
        self.total = int(counts.sum())
        self._pass = lru_cache(_MOST_LANES + 1)(lambda number: _shard_order(counts, seed, number))

    def place_of(self, sample: int) -> Place:
        """The shard that holds the sample with this number on the line."""
        number, within = divmod(sample, self.total)
        shards, ends = self._pass(number)
        rank = int(np.searchsorted(ends, within, side="right"))
        shard, stop = int(shards[rank]), sample - within + int(ends[rank])
        return Place(shard, stop - int(self.counts[shard]), stop)


def _shard_order(counts: Integers, seed: int | None, number: int) -> tuple[Integers, Integers]:
    shards = np.arange(len(counts), dtype=np.int64)
    if seed is not None:
        # The hash is a bijection, so there are no ties for sorting methods to differ on.
        shards = np.argsort(_hashes(derived_seed(seed, 0, number), shards))
    return shards, np.cumsum(counts[shards])


class _Buffer(NamedTuple):
    """The state of a share at one position."""

    # For each lane, the first sample that has not been read.
    read: list[int]
    # The samples that have been read and have not come out.
    waiting: Integers


class Share:
    """The order of the samples from `start` to `stop` on the line. Its methods number them from 0 at `start`."""

    def __init__(self, line: Line, start: int, stop: int, buffer_size: int) -> None:
        self.line = line
        self.start = start
        self.size = stop - start
        self._buffer_size = 0 if line.seed is None or buffer_size == 1 else min(buffer_size, self.size)
        # With waits cut off after five half-lives, this keeps about `buffer_size` samples in the buffer.
        self._half_life = max(1, self._buffer_size * 4 // 5)
        self._step = min(max(self._buffer_size, 1024), 1 << 18)
        self._seed = derived_seed(line.seed or 0, 1, start)
        self.lanes = self._cut_lanes() if self._buffer_size else [(0, self.size)]

    def _cut_lanes(self) -> list[Span]:
        # Never inside a shard: without offsets, a lane that began there would read the part before it in vain.
        line = self.line
        # Small shards pass through the buffer whole, unless there are more lanes than it holds shards.
        wanted = -(-2 * self._buffer_size * int(np.count_nonzero(line.counts)) // line.total)
        count = min(max(wanted, _FEWEST_LANES), _MOST_LANES)
        bounds = {0, self.size}
        for lane in range(1, count):
            ideal = self.start + lane * self.size // count
            _, start, stop = line.place_of(ideal)
            inside = [end for end in (start, stop) if self.start < end < self.start + self.size]
            if inside:
                bounds.add(min(inside, key=lambda end: abs(end - ideal)) - self.start)
        return list(pairwise(sorted(bounds)))

    def _read_by(self, time: int) -> list[int]:
        """For each lane, the first sample that is read at `time` or later."""
        return [min(start - (-time * (stop - start) // self.size), stop) for start, stop in self.lanes]

    def _arrivals(self, time: int) -> tuple[Integers, Integers]:
        """The samples that are read in the step that begins at `time`, and the times at which they come out."""
        numbers, times = [], []
        for (start, stop), first, last in zip(
            self.lanes, self._read_by(time), self._read_by(time + self._step), strict=True
        ):
            # Split so that no product leaves 64 bits.
            whole, rest = divmod((first - start) * self.size, stop - start)
            steps = np.arange(last - first, dtype=np.int64)
            numbers.append(first + steps)
            times.append(whole + (rest + steps * self.size) // (stop - start))
        samples = np.concatenate(numbers)
        hashes = _hashes(self._seed, samples)
        # 0 for 16 in 31, 1 for 8 in 31, and so on.
        draws = (hashes >> np.uint64(48)) % np.uint64((1 << _HALF_LIVES) - 1) + np.uint64(1)
        half_lives = np.sum([draws < np.uint64(1 << bit) for bit in range(1, _HALF_LIVES)], axis=0, dtype=np.int64)
        fraction = ((hashes & np.uint64((1 << 48) - 1)) % np.uint64(self._half_life << 8)).astype(np.int64)
        # Nothing comes out until the buffer is full. Eight more bits keep ties rare in a small buffer.
        due = np.maximum(np.concatenate(times), self._buffer_size) + half_lives * self._half_life
        return samples, (due << 8) + fraction

    def _steps(self, position: int) -> Iterator[tuple[int, Integers, _Buffer]]:
        """From a step at or before `position` on: its first position, its output, and the state after it."""
        # No more samples than this can have come out by `begin`, and all read before `time` are out by then.
        begin = max(position - len(self.lanes), 0)
        time = begin - _HALF_LIVES * self._half_life
        time = 0 if time <= self._buffer_size else time
        done = sum(first - start for first, (start, _) in zip(self._read_by(time), self.lanes, strict=True))
        waiting = due = np.zeros(0, np.int64)
        while done < self.size:
            new, new_due = self._arrivals(time)
            waiting, due = np.concatenate([waiting, new]), np.concatenate([due, new_due])
            time += self._step
            out = due < time << 8
            output = waiting[out][np.lexsort((waiting[out], due[out]))]
            waiting, due = waiting[~out], due[~out]
            if done + len(output) > position:
                yield done, output, _Buffer(self._read_by(time), waiting)
            done += len(output)

    def samples(self, start: int, stop: int) -> Iterator[int]:
        """The samples at the positions from `start` to `stop`."""
        if not self._buffer_size:
            yield from range(start, stop)
            return
        for first, output, _ in self._steps(start):
            if first >= stop:
                return
            yield from output[max(start - first, 0) : stop - first].tolist()

    def _buffer_at(self, position: int) -> _Buffer:
        if position in (0, self.size):
            return _Buffer([lane[bool(position)] for lane in self.lanes], np.zeros(0, np.int64))
        first, output, after = next(self._steps(position))
        return _Buffer(after.read, np.concatenate([after.waiting, output[position - first :]]))

    def needs(self, start: int, stop: int) -> list[list[Span]]:
        """The same samples as `samples` gives, for each lane, as rising spans."""
        if not self._buffer_size:
            return [[(start, stop)]]
        before, after = self._buffer_at(start), self._buffer_at(stop)
        result = []
        for (low, high), first, last in zip(self.lanes, before.read, after.read, strict=True):
            # What has come out is all that was read but for what is waiting, and it only grows. So the samples that
            # are needed are those in an odd number of these spans.
            singles = np.concatenate([w[(w >= low) & (w < high)] for w in (before.waiting, after.waiting)])
            ends, repeats = np.unique(np.concatenate([singles, singles + 1, [first, last]]), return_counts=True)
            edges = ends[repeats % 2 == 1].tolist()
            result.append(list(zip(edges[::2], edges[1::2], strict=True)))
        return result
