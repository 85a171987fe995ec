"""Measures each stage's own time."""

import functools
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import is_stock, traits_of

# A stage, by its place in the graph and its name, with its items, seconds and skipped samples.
Row = tuple[tuple[int, int, str], int, float, int]

# Sections of a graph, in the order in which items pass them.
DISPATCHER, WORKER, MAIN = range(3)


def stage_name(pipe: Any) -> str:
    """The pipe's class and the user's function, as in "Mapper(decode)"."""
    attributes = getattr(pipe, "__dict__", {})
    named = (fn for name, fn in attributes.items() if name.endswith("fn") and name != "copy_fn" and callable(fn))
    for fn in (*traits_of(pipe).functions, *named):
        while isinstance(fn, functools.partial):
            fn = fn.func
        return f"{pipe_name(pipe)}({getattr(fn, '__name__', type(fn).__name__)})"
    return pipe_name(pipe)


class _Meter:
    def __init__(self, pipe: Any, key: tuple[int, int, str]) -> None:
        traits = traits_of(pipe)
        self.key, self.skipped = key, traits.skipped or int
        self.items, self.seconds = 0, 0.0
        self.reported = 0, 0.0, self.skipped()
        # Stand-ins and padding are no stages of the user's.
        is_padding = is_stock(pipe) and key[2].startswith("_") and traits.is_one_for_one
        self.is_shown = not (is_padding or isinstance(pipe, Dealt))
        # It only waits for the stages in its thread, which are timed there.
        self.only_waits = traits.syncs or (traits.reads_ahead and not traits.functions)


class _Clock(threading.local):
    # The time that the inputs of the running stage have taken.
    nested = 0.0


class Profile:
    """Times one pass."""

    def __init__(self, pipes: list[Any], section: int) -> None:
        self._meters = {id(pipe): _Meter(pipe, (section, place, stage_name(pipe))) for place, pipe in enumerate(pipes)}
        self._clock = _Clock()

    def timed(self, pipe: Any, items: Iterator[Any]) -> Iterator[Any]:
        meter, clock = self._meters[id(pipe)], self._clock
        while True:
            outer, clock.nested, start = clock.nested, 0.0, perf_counter()
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                took = perf_counter() - start
                meter.seconds += took - clock.nested
                clock.nested = outer + took
            meter.items += 1
            yield item

    def news(self) -> list[Row]:
        """What has been measured since the last call."""
        rows = []
        for meter in self._meters.values():
            now = items, seconds, skipped = meter.items, meter.seconds, meter.skipped()
            if meter.is_shown and any(now):
                old_items, old_seconds, old_skipped = meter.reported
                own = 0.0 if meter.only_waits else seconds - old_seconds
                rows.append((meter.key, items - old_items, own, skipped - old_skipped))
                meter.reported = now
        return rows
