"""Sharded sources whose shards are only counts. Each sample is its own number."""

import itertools
from contextlib import closing

from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.shards.format import Count
from torchdata.datapipes.iter.shards.shard_set import _ShardSet
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable


class _Numbers(_ShardSet):
    def samples(self, rounds, round_length):
        return closing(self._numbers(rounds))

    def _numbers(self, rounds):
        for numbers in rounds:
            assert len(set(numbers.tolist())) == len(numbers)
            yield from (self.storage_options["first"] + self.subset.members(numbers)).tolist()


def made_up(counts, *, unit=1, sample_bytes=10_000, first=0, shuffle=True, buffer_size=None, epoch_size=None):
    """`unit` is that of all shards, or a list with each one's."""
    units = unit if isinstance(unit, list) else itertools.repeat(unit)
    shards = [Count(count, count * sample_bytes, own) for count, own in zip(counts, units, strict=False)]
    table = _ShardTable([f"{number}.tar" for number in range(len(counts))], shards)
    source = object.__new__(TarSamples)
    source._sets = (_Numbers(source._format, table, _Subset(), {"first": first}, None, None, False),)
    source._shuffle, source.buffer_size, source.epoch_size = shuffle, buffer_size, epoch_size
    return source


class Job:
    """Drives a pipe that seeks as a loader would, without processes."""

    def __init__(self, seed=0):
        self.seed, self.plan, self.cursors = seed, None, []

    def run(self, pipe, steps):
        """Go on with one worker for each number in `steps`, which takes so many items. Returns each one's."""
        plan = pipe.seek(self.plan, self.cursors, len(steps)) if self.plan else pipe.plan(self.seed, len(steps), None)
        if plan != self.plan:
            self.plan, self.cursors = plan, [pipe.first_cursor] * len(steps)
        found = []
        for worker, count in enumerate(steps):
            pairs = list(itertools.islice(pipe.read(plan, worker, self.cursors[worker]), count))
            self.cursors[worker] = pairs[-1][0] if pairs else self.cursors[worker]
            found.append([item for _, item in pairs])
        return found

    def items(self, pipe, steps):
        return list(itertools.chain(*self.run(pipe, steps)))
