"""Measures each stage's own time."""

import functools
import threading
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.dataloader2.graph.references import replace_input
from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.dataloader2.graph.utils import is_pipe, is_stock
from torchdata.datapipes._base import Pipe
from torchdata.datapipes._torch import ChildDataPipe
from torchdata.datapipes.iter.flow.relay import Relay
from torchdata.datapipes.utils.spacing import _Spacer
from torchdata.datapipes.utils.topology import upstream_of

# A stage, by its place in the graph and its name, with its items, seconds and skipped samples.
Row = tuple[tuple[int, int, str], int, float, int]

# Sections of a graph, in the order in which items pass them.
DISPATCHER, WORKER, MAIN = range(3)


def stage_name(pipe: Any) -> str:
    """The pipe's class and the user's function, as in "Mapper(decode)"."""
    if isinstance(pipe, ChildDataPipe):
        return f"{stage_name(pipe.main_datapipe).lstrip('_')}[{pipe.instance_id}]"
    name = type(pipe).__name__.replace("IterDataPipe", "")
    for attribute, fn in getattr(pipe, "__dict__", {}).items():
        if attribute.endswith("fn") and attribute != "copy_fn" and callable(fn) and not is_pipe(fn):
            while isinstance(fn, functools.partial):
                fn = fn.func
            return f"{name}({getattr(fn, '__name__', type(fn).__name__)})"
    return name


class _Meter:
    def __init__(self, pipe: Any, key: tuple[int, int, str]) -> None:
        self.pipe, self.key = pipe, key
        self.items, self.seconds, self.skipped = 0, 0.0, self.skipped_so_far()

    def skipped_so_far(self) -> int:
        return getattr(self.pipe, "_skipped", 0) if is_stock(self.pipe) else 0


class _Clock(threading.local):
    # The time that the inputs of the running stage have taken.
    nested = 0.0


class Profile:
    """Times one pass. Stages that the caller does not run itself are timed by pipes put on their edges."""

    def __init__(self, datapipe: Any, section: int) -> None:
        pipes = [pipe for pipe, _ in upstream_of(datapipe)] if is_pipe(datapipe) else [datapipe]
        self._meters = {id(pipe): _Meter(pipe, (section, place, stage_name(pipe))) for place, pipe in enumerate(pipes)}
        self._reported: dict[int, tuple[int, float]] = {}
        self._clock = _Clock()
        self._edges: list[tuple[Any, _Timed]] = []

    def attach(self, datapipe: Any) -> None:
        """Time all that is upstream of `datapipe`."""
        for pipe, inputs in upstream_of(datapipe) if is_pipe(datapipe) else ():
            # A branch calls into its container rather than iterate it.
            for source in () if isinstance(pipe, ChildDataPipe) else inputs:
                if isinstance(source, IterDataPipe):
                    timed = _Timed(source, self)
                    self._edges.append((pipe, timed))
                    replace_input(pipe, source, timed)

    def detach(self) -> None:
        while self._edges:
            pipe, timed = self._edges.pop()
            replace_input(pipe, timed, timed.source_datapipe)

    def timed(self, pipe: Any, items: Iterable[Any]) -> Iterator[Any]:
        meter, clock, iterator = self._meters[id(pipe)], self._clock, iter(items)
        while True:
            outer, clock.nested, start = clock.nested, 0.0, perf_counter()
            try:
                item = next(iterator)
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
        for key, meter in self._meters.items():
            items, seconds, skipped = meter.items, meter.seconds, meter.skipped_so_far()
            if isinstance(meter.pipe, (Dealt, _Spacer)) or not (items or seconds or skipped):
                continue
            old_items, old_seconds = self._reported.get(key, (0, 0.0))
            # A relay only waits for the stages in its thread, which are timed there.
            own = 0.0 if isinstance(meter.pipe, Relay) else seconds - old_seconds
            rows.append((meter.key, items - old_items, own, skipped - meter.skipped))
            self._reported[key], meter.skipped = (items, seconds), skipped
        return rows


class _Timed(Pipe[Any]):
    def __init__(self, source_datapipe: Any, profile: Profile) -> None:
        self.source_datapipe = source_datapipe
        self._profile = profile

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: `iter` on a branch of a fork restarts it at once, and its reader may count on that.
        return self._profile.timed(self.source_datapipe, iter(self.source_datapipe))

    def __len__(self) -> int:
        return len(self.source_datapipe)

    def __getattr__(self, name: str) -> Any:
        # A user's pipe may read its input's attributes.
        if "source_datapipe" not in vars(self) or name in IterDataPipe.functions or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.source_datapipe, name)
