"""Pipes that repeat each item or the whole source."""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Real

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, Stage, T_co
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.arguments import as_integer
from torchdata.datapipes.utils.lengths import input_length

# A random filter can leave a pass empty by chance, so one empty pass does not show that a source has run dry.
_MAX_EMPTY_PASSES = 1000


@functional_datapipe("repeat")
class Repeater(Stage[T_co]):
    """Yield each item `times` times in a row. `times` must be 2 or more. Of a dict or list it yields shallow copies.

    >>> list(IterableWrapper("ab").repeat(2))
    ['a', 'a', 'b', 'b']
    """

    def __init__(self, source_datapipe: IterDataPipe[T_co], times: int) -> None:
        self.source_datapipe = source_datapipe
        self.times = as_integer("Repeater", "times", times)
        if self.times < 2:
            raise ValueError(f"The number of repetition must be > 1, but Repeater's `times` is {times}.")

    def declare_traits(self) -> Traits:
        return Traits(drops=False, looks=False, changes=False, repeats=True, settings={"times": self.times})

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        for item in items:
            # `map(input_col=...)` edits a dict or list in place.
            for _ in range(self.times - 1):
                yield copy.copy(item) if isinstance(item, (dict, list)) else item
            yield item

    def __len__(self) -> int:
        return input_length(self, self.source_datapipe) * self.times


@functional_datapipe("cycle")
class Cycler(Pipe[T_co]):
    """Read the source `count` times over, or without end if it is None. Nothing is cached.

    >>> list(IterableWrapper("ab").cycle(2))
    ['a', 'b', 'a', 'b']

    An endless cycle over an empty source ends with a warning. Over a source that runs dry later it raises.
    """

    _run_state = ("_on_pass",)
    # A loader's check, called after each pass of an endless cycle.
    _on_pass: Callable[[], None] | None = None

    def __init__(self, source_datapipe: IterDataPipe[T_co], count: int | None = None) -> None:
        self.source_datapipe = source_datapipe
        if isinstance(count, Real) and count > 0:
            count = None if count == math.inf else math.ceil(count)
        self.count = None if count is None else as_integer("Cycler", "count", count)
        if self.count is not None and self.count < 0:
            raise ValueError(f"Expected non-negative count for Cycler, or None for no end, but got {count}.")

    def declare_traits(self) -> Traits:
        return Traits(
            drops=False,
            looks=False,
            changes=False,
            settings={"count": self.count},
            passes=math.inf if self.count is None else self.count,
            after_pass=self._after_pass,
        )

    def _after_pass(self, check: Callable[[], None] | None) -> None:
        self._on_pass = check

    def __iter__(self) -> Iterator[T_co]:
        if self.count is not None:
            for _ in range(self.count):
                yield from self.source_datapipe
            return
        last_with_items = None
        for number in itertools.count():
            for item in self.source_datapipe:
                last_with_items = number
                yield item
            if last_with_items is None:
                # Not an error: this may be the one worker whose shard is empty.
                warnings.warn("cycle() ends at once, because its source is empty.", stacklevel=2)
                return
            if self._on_pass is not None:
                self._on_pass()
            if number - last_with_items == _MAX_EMPTY_PASSES:
                raise RuntimeError(
                    f"The source of cycle() has been empty for {_MAX_EMPTY_PASSES} passes. If it wraps an iterator or "
                    "a generator, which can be read only once, wrap a list or put `in_memory_cache()` before the cycle."
                )

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("This Cycler instance cycles forever, and therefore doesn't have valid length")
        return input_length(self, self.source_datapipe) * self.count
