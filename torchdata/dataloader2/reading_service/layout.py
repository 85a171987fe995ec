"""What a loader can know about its reading service without starting it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata.dataloader2.reading_service.distributed import DistributedReadingService
from torchdata.dataloader2.reading_service.in_process import InProcessReadingService
from torchdata.dataloader2.reading_service.multiprocess import MultiProcessingReadingService
from torchdata.dataloader2.reading_service.sequential import members


class Layout(NamedTuple):
    workers: int
    is_distributed: bool


def layout_of(service: Any) -> Layout:
    return Layout(
        sum(member.num_workers for member in members(service) if isinstance(member, MultiProcessingReadingService)),
        any(isinstance(member, DistributedReadingService) for member in members(service)),
    )


def hooks_of(service: Any) -> dict[str, Callable[..., Any]]:
    """The user's functions that may change the graph, by argument name."""
    hooks: dict[str, Any] = {}
    for member in members(service):
        if isinstance(member, MultiProcessingReadingService):
            hooks.update(worker_init_fn=member.worker_init_fn, worker_reset_fn=member.worker_reset_fn)
        elif isinstance(member, InProcessReadingService):
            hooks.update(init_fn=member._init_fn, reset_fn=member._reset_fn)
    return {name: hook for name, hook in hooks.items() if hook is not None}
