"""The order of `TarSamples` in states of format 2. Only the rest of such a state's epoch is read in it.

1. The shuffled shards are laid end to end, pass after pass. An epoch is cut into one equal share for each worker.
2. A share is cut between shards into a few *lanes*. They are read forwards and side by side, so that they end
   together. That gives each sample a time at which it is read.
3. Each sample waits for a bounded random time, and the samples come out in the order in which their waits end.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from torchdata.datapipes._hashing import Integers, derived_seed, hashes
from torchdata.datapipes.iter.seeking.source import Plan
from torchdata.datapipes.iter.shards.order import Stretch, share_with, shuffled_shards
from torchdata.datapipes.iter.shards.plan import Span, spans_of
from torchdata.datapipes.iter.shards.table import _ShardTable

_FEWEST_LANES, _MOST_LANES = 4, 32
# A sample waits for at most this many half-lives of the buffer.
_HALF_LIVES = 5


def first_plan(
    settings: dict[str, Any], seed: int, epoch: int, workers: int, cuts: Sequence[Sequence[int]] = ()
) -> Plan:
    """The plan of an epoch. `cuts` has a row for each earlier layout: the samples that each of its workers consumed."""
    length, order_seed = settings["epoch_size"] or settings["total"], seed if settings["shuffle"] else None
    first_workers = len(cuts[0]) if cuts else workers
    stretch = Stretch(epoch * length, length, first_workers, order_seed, settings["buffer_size"] or 1)
    plan = {
        **{key: settings[key] for key in ("data", "total")},
        "order": 1,
        "stretches": [list(stretch)],
        "next_pass": None,
        "left": [stretch.start, stretch.start + length],
    }
    for row in cuts:
        rests = (spans_of({**plan, "workers": len(row)}, worker, count) for worker, count in enumerate(row))
        plan["left"] = list(chain.from_iterable(chain.from_iterable(rests)))
    return {**plan, "workers": workers}


def later_pass(plan: Plan) -> Plan:
    """The pass that follows in the same epoch, as under `cycle`."""
    stretch = Stretch(*plan["stretches"][0])
    seed, epoch = stretch.seed, stretch.start // stretch.length
    if seed is not None and not plan.get("is_later"):
        seed = derived_seed(seed, epoch)
    start = stretch.start + stretch.length
    stretches = [list(stretch._replace(start=start, seed=seed))]
    return {**plan, "stretches": stretches, "left": [start, start + stretch.length], "is_later": True}


class Line:
    def __init__(self, table: _ShardTable, stretch: Stretch) -> None:
        self.table, self.stretch = table, stretch
        self._pass = lru_cache(_MOST_LANES + 1)(self._shards_of_pass)

    def _shards_of_pass(self, number: int) -> tuple[Integers, Integers]:
        shards = shuffled_shards(len(self.table.counts), self.stretch.seed, number)
        return shards, np.cumsum(self.table.counts[shards])

    def shard_around(self, position: int) -> Span:
        number, within = divmod(position, self.table.total)
        shards, ends = self._pass(number)
        rank = int(np.searchsorted(ends, within, side="right"))
        stop = position - within + int(ends[rank])
        return stop - int(self.table.counts[shards[rank]]), stop

    def _samples(self, positions: Integers) -> Iterator[Integers]:
        """The samples at these positions, in runs that each lie in one pass, so that none has a sample twice."""
        passes, within = np.divmod(positions, self.table.total)
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(passes)) + 1), len(passes)]):
            shards, ends = self._pass(int(passes[start]))
            ranks = np.searchsorted(ends, within[start:stop], side="right")
            yield self.table.starts[shards[ranks] + 1] - (ends[ranks] - within[start:stop])

    def rounds(self, start: int, stop: int) -> Iterator[Integers]:
        stretch = self.stretch
        while start < stop:
            share = share_with(start - stretch.start, stretch.length, stretch.workers)
            base, end = stretch.start + share.start, min(stop, stretch.start + share.stop)
            for output in _Share(self, base, len(share)).outputs(start - base, end - base):
                yield from self._samples(base + output)
            start = end


class _Share:
    """The order of the `size` positions from `start` on. Its methods number them from 0."""

    def __init__(self, line: Line, start: int, size: int) -> None:
        self.line, self.start, self.size = line, start, size
        seed, buffer_size = line.stretch.seed, line.stretch.round
        self._buffer_size = 0 if seed is None or buffer_size == 1 else min(buffer_size, self.size)
        self._half_life = max(1, self._buffer_size * 4 // 5)
        self._step = min(max(self._buffer_size, 1024), 1 << 18)
        self._seed = derived_seed(seed or 0, 1, start)
        self.lanes = self._cut_lanes()

    def _cut_lanes(self) -> list[Span]:
        table = self.line.table
        wanted = -(-2 * self._buffer_size * int(np.count_nonzero(table.counts)) // table.total)
        count = min(max(wanted, _FEWEST_LANES), _MOST_LANES)
        bounds = {0, self.size}
        for lane in range(1, count):
            ideal = self.start + lane * self.size // count
            if inside := [end for end in self.line.shard_around(ideal) if self.start < end < self.start + self.size]:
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
        bits = hashes(self._seed, samples)
        # 0 for 16 in 31, 1 for 8 in 31, and so on.
        draws = (bits >> np.uint64(48)) % np.uint64((1 << _HALF_LIVES) - 1) + np.uint64(1)
        half_lives = np.sum([draws < np.uint64(1 << bit) for bit in range(1, _HALF_LIVES)], axis=0, dtype=np.int64)
        fraction = ((bits & np.uint64((1 << 48) - 1)) % np.uint64(self._half_life << 8)).astype(np.int64)
        # Nothing comes out until the buffer is full. Eight more bits keep ties rare in a small buffer.
        due = np.maximum(np.concatenate(times), self._buffer_size) + half_lives * self._half_life
        return samples, (due << 8) + fraction

    def outputs(self, start: int, stop: int) -> Iterator[Integers]:
        """What comes out from `start` to `stop`, a step at a time."""
        if not self._buffer_size:
            yield from (np.arange(first, min(first + self._step, stop)) for first in range(start, stop, self._step))
            return
        # All that was read before `time` has come out before `start`.
        time = max(start - len(self.lanes), 0) - _HALF_LIVES * self._half_life
        time = 0 if time <= self._buffer_size else time
        done = sum(first - low for first, (low, _) in zip(self._read_by(time), self.lanes, strict=True))
        waiting = due = np.zeros(0, np.int64)
        while done < stop:
            new, new_due = self._arrivals(time)
            waiting, due = np.concatenate([waiting, new]), np.concatenate([due, new_due])
            time += self._step
            out = due < time << 8
            output = waiting[out][np.lexsort((waiting[out], due[out]))]
            waiting, due = waiting[~out], due[~out]
            if len(wanted := output[max(start - done, 0) : stop - done]):
                yield wanted
            done += len(output)
