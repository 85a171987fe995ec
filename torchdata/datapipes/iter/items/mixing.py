"""Pipes that interleave several sources."""

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._traits import Traits, traits_of
from torchdata.datapipes.utils.lengths import input_length
from torchdata.datapipes.utils.topology import shares_of, upstream_of


def _not_empty(pipe: Any) -> Iterator[Any]:
    """The items of a source. If it is endless and sharded, an empty shard is an error: it would skew the weights."""
    # Not a generator: `iter` on a branch of a fork restarts it at once.
    items, pipes = iter(pipe), [each for each, _ in upstream_of(pipe)] if isinstance(pipe, IterDataPipe) else []
    is_endless = any(traits_of(each).passes == math.inf for each in pipes)
    return _checked(items) if is_endless and any(shares_of(each) > 1 for each in pipes) else items


def _checked(items: Iterator[Any]) -> Iterator[Any]:
    for first in items:
        yield first
        yield from items
        return
    raise ValueError(
        "An endless source of SampleMultiplexer has no items in this worker, so the weights cannot hold. It probably "
        "has fewer files than there are workers on all ranks. Shard its samples and not its files, or use `Mix`."
    )


class SampleMultiplexer(Pipe[T_co]):
    """Mix sources, drawing each item's source at random by weight, until all are drained.

    >>> mixed = SampleMultiplexer({IterableWrapper("aaa"): 3, IterableWrapper("bb"): 1}, seed=0)
    >>> "".join(mixed)
    'bbaaa'

    Each pass mixes differently; `seed` fixes the whole series. Without it, `DataLoader2` seeds each epoch.
    """

    _carried = ("random",)

    def __init__(self, pipes_to_weights_dict: Mapping[IterDataPipe[T_co], float], seed: int | None = None) -> None:
        if not pipes_to_weights_dict:
            raise ValueError("Empty dictionary given to SampleMultiplexer: it needs at least one `pipe: weight`.")
        for weight in pipes_to_weights_dict.values():
            if not 0 < weight < math.inf:
                raise ValueError(f"Expecting a positive and non-zero weight in SampleMultiplexer, but got {weight}.")
        total = sum(map(float, pipes_to_weights_dict.values()))
        self.pipes_and_weights = [(pipe, float(weight) / total) for pipe, weight in pipes_to_weights_dict.items()]
        self.seed = seed
        self.random = random.Random(seed)

    def _offer_seed(self, draw: Callable[[], int]) -> None:
        # Not `set_seed`: a pipe with that method takes a turn in seeding, and would shift the other pipes' seeds.
        if self.seed is None:
            self.random = random.Random(draw())

    def declare_traits(self) -> Traits:
        weights = [weight for _, weight in self.pipes_and_weights]
        return Traits(drops=False, looks=False, changes=False, settings={"weights": weights, "seed": self.seed})

    def __iter__(self) -> Iterator[T_co]:
        choose = self.random.choices
        live = [(_not_empty(pipe), weight) for pipe, weight in self.pipes_and_weights]
        while len(live) > 1:
            bounds = list(itertools.accumulate(weight for _, weight in live))
            while True:
                (chosen,) = choose(live, cum_weights=bounds)
                try:
                    item = next(chosen[0])
                except StopIteration:
                    break
                yield item
            live.remove(chosen)
        yield from live[0][0]

    def __len__(self) -> int:
        return sum(input_length(self, pipe) for pipe, _ in self.pipes_and_weights)


@functional_datapipe("mux_longest")
class MultiplexerLongest(Pipe[T_co]):
    """Take one item from each source in turn, passing over those that have ended.

    >>> "".join(IterableWrapper("abc").mux_longest(IterableWrapper("X")))
    'aXbc'
    """

    def __init__(self, *datapipes: IterDataPipe[T_co]) -> None:
        self.datapipes = datapipes

    def declare_traits(self) -> Traits:
        return Traits(drops=False, looks=False, changes=False, settings={})

    def __iter__(self) -> Iterator[T_co]:
        waiting = deque(iter(pipe) for pipe in self.datapipes)
        while waiting:
            source = waiting.popleft()
            for item in source:
                waiting.append(source)
                yield item
                break

    def __len__(self) -> int:
        return sum(input_length(self, pipe) for pipe in self.datapipes)
