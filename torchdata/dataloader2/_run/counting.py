"""Counts the items that pass a point, and notices an endless stream of which nothing comes out."""

import itertools
import operator
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

# A stage is reported once it has let nothing through in this many passes, or in the second number over this long.
_PASSES, _SLOW_PASSES, _SLOW_SECONDS = 100, 3, 30.0


class Counter:
    """Counts in C, at a few nanoseconds an item."""

    def __init__(self, start: int = 0) -> None:
        self._ticks = itertools.repeat(True, sys.maxsize - start)

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        return itertools.compress(items, self._ticks)

    def __call__(self) -> int:
        return sys.maxsize - operator.length_hint(self._ticks)


class StallCheck:
    """Called after each pass of an endless cycle. Warns once if a stage takes items in and lets none out."""

    def __init__(self) -> None:
        # Each stage's name and counters. A source has none for its input.
        self._stages: list[tuple[str, Counter | None, Counter]] = []
        # For each stage, as of its last output: its counts, the number of passes and the time.
        self._last: dict[int, tuple[int, int, int, float]] = {}
        self._passes = 0

    def watch(self, name: str, entered: Counter | None, left: Counter) -> None:
        self._stages.append((name, entered, left))

    def __call__(self) -> None:
        self._passes += 1
        for index, (name, entered, left) in enumerate(self._stages):
            now = self._passes if entered is None else entered(), left(), self._passes, time.monotonic()
            last = self._last.setdefault(index, now)
            taken, given, passes, seconds = map(operator.sub, now, last)
            if given or not taken:
                self._last[index] = now
            elif passes >= _PASSES or (passes >= _SLOW_PASSES and seconds >= _SLOW_SECONDS):
                self._stages = []
                warnings.warn(
                    f"{name} has yielded nothing in {passes} passes of an endless `cycle`, so the loader may wait for "
                    f"ever. Run the pipeline once without `cycle`, and look at what reaches that stage: a filter may "
                    f"ask for an extension that the shards do not have.",
                    stacklevel=1,
                )
                return
