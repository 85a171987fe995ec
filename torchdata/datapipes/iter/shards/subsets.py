"""Subsets of a source's samples, which keep their stored order. Those of a split are arithmetic, at any size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from torchdata.datapipes._hashing import Integers, below, derived_seed, digest


def _scaled(numbers: Integers, factor: int, divisor: int, plus: int = 0) -> Integers:
    """`(numbers * factor + plus) // divisor`, also where the product does not fit into 64 bits."""
    fits = (int(numbers.max(initial=0)) + 1) * factor < 1 << 62
    return ((numbers.astype(np.int64 if fits else object) * factor + plus) // divisor).astype(np.int64)


class _Strata(NamedTuple):
    """One sample at random from each of `count` equal runs of `total` samples; or, with `is_rest`, all the others."""

    total: int
    count: int  # type: ignore[assignment]
    seed: int
    is_rest: bool

    def _chosen(self, runs: Integers) -> Integers:
        starts = _scaled(runs, self.total, self.count)
        return starts + below(_scaled(runs + 1, self.total, self.count) - starts, self.seed, runs)

    def members(self, numbers: Integers) -> Integers:
        if not self.is_rest:
            return self._chosen(numbers)
        runs = _scaled(numbers + 1, self.count, self.total - self.count, -1)
        return numbers + runs + (numbers + runs >= self._chosen(runs))

    def count_before(self, samples: Integers) -> Integers:
        runs = _scaled(samples + 1, self.count, self.total, -1)
        chosen = runs + (self._chosen(runs) < samples)
        return samples - chosen if self.is_rest else chosen


class _Listed(NamedTuple):
    numbers: Integers

    def members(self, numbers: Integers) -> Integers:
        return self.numbers[numbers]

    def count_before(self, samples: Integers) -> Integers:
        return np.searchsorted(self.numbers, samples)


class _Subset:
    """All samples, narrowed by each of `steps` in turn. Checkpoints that hold a pipeline hold this."""

    def __init__(self, steps: tuple[_Strata | _Listed, ...] = (), checksum: int = 0) -> None:
        self._steps, self.checksum = steps, checksum

    def members(self, numbers: Integers) -> Integers:
        """The stored samples that have these numbers in the subset."""
        for step in reversed(self._steps):
            numbers = step.members(numbers)
        return numbers

    def count_before(self, samples: Integers) -> Integers:
        """How many of the subset come before each of these stored samples."""
        for step in self._steps:
            samples = step.count_before(samples)
        return samples

    def _narrowed(self, step: _Strata | _Listed, description: Any) -> "_Subset":
        return _Subset((*self._steps, step), digest([self.checksum, description]))

    def select(self, numbers: Integers) -> "_Subset":
        return self._narrowed(_Listed(numbers), [len(numbers), int(below(1 << 32, 0, numbers).sum())])

    def split(self, sizes: Iterable[int], total: int, seed: int) -> list["_Subset"]:
        """Disjoint parts of these sizes, which add up to `total`."""
        parts, rest, nothing = [], self, self.select(np.zeros(0, np.int64))
        for number, size in enumerate(sizes):
            # The smaller side is the one that is drawn. Otherwise most samples could never be on it.
            drawn = min(size, total - size)
            sides = [_Strata(total, drawn, derived_seed(seed, number), is_rest) for is_rest in (False, True)]
            small, large = (rest._narrowed(side, side) for side in sides) if drawn else (nothing, rest)
            part, rest = (small, large) if size == drawn else (large, small)
            parts.append(part)
            total -= size
        return parts
