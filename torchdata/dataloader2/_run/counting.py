"""Counts the items that pass a point, and notices an endless stream of which nothing comes out."""

import itertools
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchdata.dataloader2._run.profile import stage_name
from torchdata.datapipes._chain import Step

# It is an error once a stage has let nothing through in this many passes, or in the second number over this long.
_PASSES, _SLOW_PASSES, _SLOW_SECONDS = 1000, 3, 30.0


class Counter:
    """Counts in C, at a few nanoseconds an item."""

    def __init__(self, start: int = 0) -> None:
        self._ticks = itertools.repeat(True, sys.maxsize - start)

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        return itertools.compress(items, self._ticks)

    def __call__(self) -> int:
        return sys.maxsize - operator.length_hint(self._ticks)


class StallCheck:
    """Called after each pass of an endless stream. Raises if a stage takes items in and lets none out."""

    def __init__(self, is_needed: bool) -> None:
        self._is_needed = is_needed
        # Each stage's name and counters. A source has none for its input.
        self._stages: list[tuple[str, Counter | None, Counter]] = []
        # For each stage, as of its last output: its counts, the number of passes and the time.
        self._last: dict[int, tuple[int, int, int, float]] = {}
        self._passes = 0

    def __bool__(self) -> bool:
        return self._is_needed

    def watch_source(self, source: Step, items: Iterator[Any]) -> Iterator[Any]:
        if not (self and source.traits.drops):
            return items
        self._stages.append((stage_name(source.pipe), None, left := Counter()))
        return left.counted(items)

    def watch(self, step: Step, layer: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        """`layer`, which runs the stage, with counters on both sides if the stage may drop items."""
        if not (self and step.traits.drops):
            return layer
        self._stages.append((stage_name(step.pipe), entered := Counter(), left := Counter()))
        return lambda items: left.counted(layer(entered.counted(items)))

    def __call__(self) -> None:
        self._passes += 1
        for index, (name, entered, left) in enumerate(self._stages):
            now = self._passes if entered is None else entered(), left(), self._passes, time.monotonic()
            last = self._last.setdefault(index, now)
            taken, given, passes, seconds = map(operator.sub, now, last)
            if given or not taken:
                self._last[index] = now
            elif passes >= _PASSES or (passes >= _SLOW_PASSES and seconds >= _SLOW_SECONDS):
                raise RuntimeError(
                    f"{name} has yielded nothing in {passes} passes of an endless stream, so the loader would wait "
                    f"for ever. Run the pipeline for one pass, and look at what reaches that stage: a filter may ask "
                    f"for an extension that the samples do not have."
                )
