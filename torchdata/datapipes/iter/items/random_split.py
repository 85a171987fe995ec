"""Splits a stream at random into parts of given sizes, without holding any of it."""

import math
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, Stage, T_co
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.arguments import at_least, check_type
from torchdata.datapipes.utils.lengths import known_length
from torchdata.datapipes.utils.spacing import spaced
from torchdata.datapipes.utils.topology import reshuffles, shares_of, upstream_of


def _scaled(weights: list[float], total: int) -> list[float]:
    whole = sum(weights)
    return [weight * total / whole for weight in weights]


def _quotas(weights: Mapping[Any, float], total: int) -> list[float]:
    """How many items each part is due. What is a whole number but for rounding, as 0.7 * 10 is, becomes one."""
    check_type("RandomSplitter", "weights", weights, Mapping)
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"RandomSplitter's `weights` must be 0 or more, and not all 0, but got {weights}.")
    quotas = _scaled([float(weight) for weight in weights.values()], total)
    return [float(round(quota)) if math.isclose(quota, round(quota), rel_tol=1e-14) else quota for quota in quotas]


def _fixed(seed: Any) -> Any:
    # Every part replays the same draws. With None each would make its own, and the parts would overlap.
    return random.SystemRandom().getrandbits(64) if seed is None else seed


@dataclass
class _SplitPlan:
    """What the parts of one split share."""

    quotas: list[float]
    total_length: int
    seed: Any

    def owners(self) -> Iterator[int]:
        """The part of each item, as if drawn from an urn that holds every part's quota."""
        choose = random.Random(self.seed).choices
        parts, urn = range(len(self.quotas)), list(self.quotas)
        for left in reversed(range(self.total_length)):
            (part,) = choose(parts, urn)
            yield part
            urn[part] -= 1
            if urn[part] < 0 and left:
                # The part got a whole item for a fraction of a quota, so the others share what is left.
                urn[part] = 0
                urn = _scaled(urn, left)


def _check_source(source: Any) -> None:
    """An item's position decides its part, so an item that moves would pass from one part into another."""
    for pipe, _ in upstream_of(source) if isinstance(source, IterDataPipe) else ():
        if reshuffles(pipe) or shares_of(pipe) > 1 or getattr(type(pipe), "is_dealt", False):
            own_split = f", or use {pipe_name(pipe)}'s own `split`" if hasattr(type(pipe), "split") else ""
            raise ValueError(
                f"random_split comes after {pipe_name(pipe)}, which shuffles or shards the items, so its parts would "
                f"overlap from one epoch or worker to the next. Shuffle and shard after the split{own_split}."
            )


class _RandomSplit(Stage[T_co]):
    def __init__(self, source_datapipe: IterDataPipe[T_co], plan: _SplitPlan, part: int, target: Hashable) -> None:
        self.source_datapipe = source_datapipe
        self.target = target
        self._plan = plan
        self._part = part

    def override_seed(self, seed: Any) -> "_RandomSplit[T_co]":
        """Change the seed of all parts, from their next pass on, and return this one."""
        self._plan.seed = _fixed(seed)
        return self

    def declare_traits(self) -> Traits:
        settings = {"weights": self._plan.quotas, "seed": self._plan.seed, "part": self._part}
        return Traits(looks=False, changes=False, holds=False, numbers=True, settings=settings)

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        _check_source(self.source_datapipe)
        owners = self._plan.owners()
        for item in items:
            owner = next(owners, None)
            if owner == self._part:
                yield item
            elif owner is None:
                raise ValueError(
                    f"random_split's source has more items than its `total_length` of {self._plan.total_length}. "
                    "Give the true number."
                )

    def __len__(self) -> int:
        total = available = self._plan.total_length
        with suppress(TypeError):
            available = known_length(self.source_datapipe)
        if available != total:
            cause = f"the source has {available} items, but `total_length` is {total}"
        elif not all(quota.is_integer() for quota in self._plan.quotas):
            cause = f"`weights` do not divide {total} items into whole numbers"
        else:
            return int(self._plan.quotas[self._part])
        raise TypeError(f"Lengths of the split cannot be known in advance: {cause}. Declare one with `set_length`.")


@functional_datapipe("random_split")
class RandomSplitter(Pipe[T_co]):
    """Split the source into a list of pipes, one per key of `weights`, or into the one pipe for the key `target`.

    >>> train, test = IterableWrapper(range(10)).random_split({"train": 0.8, "test": 0.2}, seed=0)
    >>> len(train), list(test)
    (8, [0, 6])

    `seed` and an item's position decide its part, so a source that shuffles or is sharded is an error: do
    that afterwards. Each part reads the whole source, and only one can be read at a time. A source without a
    length needs `total_length`. `override_seed(seed)` on any part changes the split from the next pass.
    """

    def __new__(  # type: ignore[misc]
        cls,
        source_datapipe: IterDataPipe[T_co],
        weights: Mapping[Any, float],
        seed: Any,
        total_length: int | None = None,
        target: Hashable | None = None,
    ) -> Any:
        if total_length is None:
            try:
                total_length = len(source_datapipe)
            except TypeError as error:
                raise TypeError("RandomSplitter needs `total_length`, because its source has no length.") from error
        total_length = at_least(0, "RandomSplitter", "total_length", total_length)
        plan = _SplitPlan(_quotas(weights, total_length), total_length, _fixed(seed))
        source = spaced(source_datapipe, 1)
        parts = {key: _RandomSplit(source, plan, part, key) for part, key in enumerate(weights)}
        if target is None:
            return list(parts.values())
        if target not in parts:
            raise KeyError(f"RandomSplitter's `target={target!r}` does not match any key in `weights`: {list(parts)}.")
        return parts[target]
