"""What a loader can know about its reading service without starting it."""

from collections.abc import Callable
from typing import Any

from torchdata.dataloader2._resume.records import Layout
from torchdata.dataloader2._workers.source import WorkerSource
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.reading_service.distributed import DistributedReadingService
from torchdata.dataloader2.reading_service.in_process import InProcessReadingService
from torchdata.dataloader2.reading_service.multiprocess import MultiProcessingReadingService
from torchdata.dataloader2.reading_service.sequential import SequentialReadingService, is_built_in, members
from torchdata.datapipes._ranks import is_initialized, rank_and_world_size


def default_service(num_workers: int) -> Any:
    """The service that `DataLoader2(num_workers=...)` stands for at this moment."""
    if not num_workers:
        return DistributedReadingService() if is_initialized() else InProcessReadingService()
    workers = MultiProcessingReadingService(num_workers)
    return SequentialReadingService(DistributedReadingService(), workers) if is_initialized() else workers


def ranked_member(service: Any) -> DistributedReadingService | None:
    return next((member for member in members(service) if isinstance(member, DistributedReadingService)), None)


def worker_members(service: Any) -> list[MultiProcessingReadingService]:
    return [member for member in members(service) if isinstance(member, MultiProcessingReadingService)]


def layout_of(service: Any) -> Layout:
    workers, ranked = sum(member.num_workers for member in worker_members(service)), ranked_member(service)
    place, is_in_step = ((0, 1), True) if ranked is None else (ranked.place(), ranked.uneven != "keep")
    return Layout(workers, ranked is not None, *place, is_in_step, *rank_and_world_size())


def runner_of(service: Any, datapipe: Any) -> WorkerSource | None:
    """What runs the workers of a service that has been initialized, and has made `datapipe`."""
    runners: list[Any] = [member.runner for member in worker_members(service)]
    if not is_built_in(service):
        # A custom service may have handed the graph to one of ours.
        runners += [pipe for pipe in pipes_of(datapipe) if isinstance(pipe, WorkerSource)]
    return next((runner for runner in runners if runner is not None), None)


def hooks_of(service: Any) -> dict[str, Callable[..., Any]]:
    """The user's functions that may change the graph, by argument name."""
    hooks: dict[str, Any] = {}
    for member in members(service):
        if isinstance(member, MultiProcessingReadingService):
            hooks.update(worker_init_fn=member.worker_init_fn, worker_reset_fn=member.worker_reset_fn)
        elif isinstance(member, InProcessReadingService):
            hooks.update(init_fn=member.init_fn, reset_fn=member.reset_fn)
    return {name: hook for name, hook in hooks.items() if hook is not None}
