"""Runs the graph in the training process."""

import operator
from collections.abc import Callable
from typing import Any

from torchdata.dataloader2._run.passes import call_each
from torchdata.dataloader2.graph import DataPipe, set_graph_random_seed
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.interface import ReadingServiceInterface
from torchdata.dataloader2.utils.worker import GraphFn, InitFn, ResetFn, WorkerInfo, call_hook, process_init_fn

_ONLY_WORKER = WorkerInfo(num_workers=1, worker_id=0)


def checked_count(name: str, value: int) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"`{name}` must be 0 or more, but got {value}.")
    return value


def checked_hook(name: str, hook: Any) -> Any:
    if hook is not None and not callable(hook):
        raise TypeError(f"`{name}` must be a function or None, but got {hook!r}.")
    return hook


class InProcessReadingService(ReadingServiceInterface):
    """Seeds the graph at each epoch, and runs it in this process. The global random generators are left alone.

    Args:
        prefetch_cnt: how many items a thread reads ahead.
        init_fn: `init_fn(datapipe, worker_info)` returns the graph to run. Called once.
        reset_fn: `reset_fn(datapipe, worker_info, seed_generator)` does so at each epoch, after the seeding.
    """

    def __init__(self, prefetch_cnt: int = 0, init_fn: InitFn | None = None, reset_fn: ResetFn | None = None) -> None:
        self._prefetch_cnt = checked_count("prefetch_cnt", prefetch_cnt)
        self.init_fn = checked_hook("init_fn", init_fn)
        self.reset_fn = checked_hook("reset_fn", reset_fn)
        self._datapipe: Any = None

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        self._datapipe = process_init_fn(datapipe, _ONLY_WORKER, self.init_fn, self._prefetch_cnt)
        return self._datapipe

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        set_graph_random_seed(self._datapipe, seed_generator)
        if iter_reset_fn is None and self.reset_fn is None:
            return None

        def reset(datapipe: DataPipe) -> DataPipe:
            self._datapipe = call_hook(self.reset_fn, call_hook(iter_reset_fn, datapipe), _ONLY_WORKER, seed_generator)
            return self._datapipe

        return reset

    def _pause(self, pause_fn: GraphFn | None = None) -> GraphFn | None:
        call_each(pipes_of(self._datapipe), "pause")
        return pause_fn

    def _resume(self, resume_fn: GraphFn | None = None) -> GraphFn | None:
        call_each(reversed(pipes_of(self._datapipe)), "resume")
        return resume_fn

    def _limit(self, num_batches: int | None, limit_fn: Callable[..., Any] | None = None) -> Callable[..., Any] | None:
        return limit_fn
