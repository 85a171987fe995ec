"""Runs the graph in worker processes."""

import math
import multiprocessing
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2._run.passes import call_each
from torchdata.dataloader2._workers.inbox import Inbox
from torchdata.dataloader2._workers.protocol import Setup
from torchdata.dataloader2._workers.source import WorkerSource
from torchdata.dataloader2.graph import DataPipe, set_graph_random_seed
from torchdata.dataloader2.graph.partition import dispatched_branch, replicable_branch, substitute
from torchdata.dataloader2.graph.sharding import sharding_points
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.in_process import InProcessReadingService, checked_count, checked_hook
from torchdata.dataloader2.reading_service.interface import ReadingServiceInterface
from torchdata.dataloader2.utils.worker import GraphFn, InitFn, ResetFn, WorkerInfo


class MultiProcessingReadingService(ReadingServiceInterface):
    """Runs a copy of the graph in each of `num_workers` processes, and reads them in strict rotation.

    Args:
        num_workers: with 0, the graph runs in this process.
        multiprocessing_context: "fork", "spawn" or "forkserver". By default, multiprocessing's own.
        worker_prefetch_cnt: how many messages each worker may send ahead. A message is one item, or several small ones.
        main_prefetch_cnt: how many more the workers may send ahead between them. With both 0, nothing is read ahead.
        worker_init_fn: `worker_init_fn(datapipe, worker_info)` returns a worker's graph. Called once, after sharding.
        worker_reset_fn: `worker_reset_fn(datapipe, worker_info, seed_generator)` does so at each epoch, after seeding.
        timeout: seconds to wait for a worker's item, before a TimeoutError that shows the worker's stack.
        max_restarts: how often, in the loader's life, a worker that has died or timed out is replaced.
        torch_worker_info: whether `torch.utils.data.get_worker_info()` answers in the workers.
    """

    # For a subclass that does not call `__init__`.
    max_restarts, torch_worker_info = 0, False
    runner: WorkerSource | None = None

    def __init__(
        self,
        num_workers: int = 0,
        multiprocessing_context: str | None = None,
        worker_prefetch_cnt: int = 10,
        main_prefetch_cnt: int = 10,
        worker_init_fn: InitFn | None = None,
        worker_reset_fn: ResetFn | None = None,
        timeout: float | None = None,
        *,
        max_restarts: int = 0,
        torch_worker_info: bool = False,
    ) -> None:
        methods = multiprocessing.get_all_start_methods()
        if multiprocessing_context is not None and multiprocessing_context not in methods:
            # The type that torchdata 0.9.0 raises.
            raise AssertionError(
                f"`multiprocessing_context` must be one of {methods}, but got {multiprocessing_context!r}."
            )
        if timeout is not None and not timeout > 0:
            raise ValueError(
                f"`timeout` must be a positive number of seconds, or None for no limit, but got {timeout}."
            )
        self.num_workers = checked_count("num_workers", num_workers)
        self.multiprocessing_context = multiprocessing_context
        self.worker_prefetch_cnt = checked_count("worker_prefetch_cnt", worker_prefetch_cnt)
        self.main_prefetch_cnt = checked_count("main_prefetch_cnt", main_prefetch_cnt)
        self.worker_init_fn = checked_hook("worker_init_fn", worker_init_fn)
        self.worker_reset_fn = checked_hook("worker_reset_fn", worker_reset_fn)
        self.timeout = timeout
        self.max_restarts = checked_count("max_restarts", max_restarts)
        self.torch_worker_info = torch_worker_info
        # Does the work while there are no workers.
        self._in_process = InProcessReadingService()
        self._datapipe: Any = None
        if num_workers == 0:
            warnings.warn(
                "With num_workers=0 the graph runs in this process. Use `InProcessReadingService`.", stacklevel=2
            )

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        if self.num_workers == 0:
            self._in_process = InProcessReadingService(0, self.worker_init_fn, self.worker_reset_fn)
            return self._in_process.initialize(datapipe)
        replicated = replicable_branch(datapipe)
        dispatched = dispatched_branch(replicated)
        if dispatched is not None and self.max_restarts:
            raise ValueError(
                "`max_restarts` cannot replace a worker that gets its items from `sharding_round_robin_dispatch`, "
                "which does not keep them. Use `sharding_filter`, or leave `max_restarts` at 0."
            )
        inbox = None if dispatched is None else Inbox()
        in_worker = replicated if dispatched is None or inbox is None else substitute(replicated, dispatched, inbox)
        window = self.worker_prefetch_cnt + math.ceil(self.main_prefetch_cnt / self.num_workers)
        info = WorkerInfo(self.num_workers, 0)
        setup = Setup(
            info,
            in_worker,
            inbox,
            self.worker_init_fn,
            self.worker_reset_fn,
            not window,
            self.timeout,
            self.torch_worker_info,
        )
        # This raises for two sharding points in a row, here and not in each worker.
        sharding_points(in_worker, SHARDING_PRIORITIES.MULTIPROCESSING)
        self.runner = WorkerSource(setup, dispatched, self.multiprocessing_context, window, self.max_restarts)
        self._datapipe = substitute(datapipe, replicated, self.runner)
        return self._datapipe

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        if self.runner is None:
            return self._in_process.initialize_iteration(seed_generator, iter_reset_fn)
        seed_generator._move_on()
        set_graph_random_seed(self._datapipe, seed_generator)
        self.runner.prepare(seed_generator, iter_reset_fn)
        seed_generator._is_spent = True
        return None

    def finalize(self) -> None:
        if self.runner is not None:
            self.runner.shutdown()

    def _pause(self, pause_fn: GraphFn | None = None) -> GraphFn | None:
        if self.runner is None:
            return self._in_process._pause(pause_fn)
        call_each(pipes_of(self._datapipe), "pause")
        self.runner.call("pause", pause_fn)
        return None

    def _resume(self, resume_fn: GraphFn | None = None) -> GraphFn | None:
        if self.runner is None:
            return self._in_process._resume(resume_fn)
        self.runner.call("resume", resume_fn)
        call_each(reversed(pipes_of(self._datapipe)), "resume")
        return None

    def _limit(self, num_batches: int | None, limit_fn: Callable[..., Any] | None = None) -> Callable[..., Any] | None:
        if self.runner is not None and limit_fn is not None:
            self.runner.call("limit", limit_fn, num_batches)
        return limit_fn


class PrototypeMultiProcessingReadingService(ReadingServiceInterface):
    """The former name of `MultiProcessingReadingService`. Calling it warns, and returns one of those."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"`{cls.__name__}` is deprecated. Use `MultiProcessingReadingService`.", stacklevel=2)
        return MultiProcessingReadingService(*args, **kwargs)
