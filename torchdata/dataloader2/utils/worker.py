"""Prepares a worker's graph. Both steps find the pipes without serializing anything."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph import DataPipe, list_dps, set_datapipes_seed, set_graph_random_seed, traverse_dps
from torchdata.dataloader2.graph.sharding import apply_sharding
from torchdata.dataloader2.graph.utils import is_pipe
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes._generators import seed_globals
from torchdata.datapipes.iter import Prefetcher

__all__ = ["WorkerInfo", "process_init_fn", "process_reset_fn"]


@dataclass(frozen=True)
class WorkerInfo:
    """Which worker this is, of how many."""

    num_workers: int
    worker_id: int


InitFn = Callable[[DataPipe, WorkerInfo], DataPipe]
ResetFn = Callable[[DataPipe, WorkerInfo, SeedGenerator], DataPipe]
GraphFn = Callable[[DataPipe], DataPipe]


def call_hook(hook: Callable[..., Any] | None, datapipe: DataPipe, *arguments: Any) -> DataPipe:
    """The pipe that a user's function makes of `datapipe`."""
    if hook is None:
        return datapipe
    result = hook(datapipe, *arguments)
    if not is_pipe(result):
        name = getattr(hook, "__name__", repr(hook))
        raise TypeError(
            f"{name} must return a DataPipe, but returned {type(result).__name__}. End it with `return datapipe`."
        )
    return result


def process_init_fn(
    datapipe: DataPipe,
    worker_info: WorkerInfo,
    custom_init_fn: InitFn | None = None,
    worker_prefetch_cnt: int = 0,
    dispatching_req_queue: None = None,
    dispatching_res_queue: None = None,
) -> DataPipe:
    """Shard the graph for this worker, run `custom_init_fn`, and prefetch if `worker_prefetch_cnt` is positive."""
    if dispatching_req_queue is not None or dispatching_res_queue is not None:
        raise ValueError("The dispatching queues must be None: MultiProcessingReadingService links its own dispatcher.")
    apply_sharding(datapipe, worker_info.num_workers, worker_info.worker_id, SHARDING_PRIORITIES.MULTIPROCESSING)
    datapipe = call_hook(custom_init_fn, datapipe, worker_info)
    return Prefetcher(datapipe, worker_prefetch_cnt) if worker_prefetch_cnt > 0 else datapipe  # type: ignore[arg-type]


def process_reset_fn(
    datapipe: DataPipe,
    worker_info: WorkerInfo,
    seed_generator: SeedGenerator,
    distributed_shared_seed: bool = False,
    iter_reset_fn: GraphFn | None = None,
    custom_reset_fn: ResetFn | None = None,
) -> DataPipe:
    """Start an epoch: seed the global generators and the graph, then run `iter_reset_fn` and `custom_reset_fn`.

    With `distributed_shared_seed`, all seeds come from the shared stream, as a dispatching process needs.
    """
    if distributed_shared_seed:
        seed_globals(seed_generator.generate_shared_seed)
        set_datapipes_seed(list_dps(traverse_dps(datapipe)), seed_generator, distributed_shared=True)
    else:
        seed_globals(seed_generator.generate_seed)
        set_graph_random_seed(datapipe, seed_generator)
    return call_hook(custom_reset_fn, call_hook(iter_reset_fn, datapipe), worker_info, seed_generator)
