"""What a loader can know about its reading service without starting it."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph.sharding import Dealt, sharding_points
from torchdata.dataloader2.graph.utils import is_pipe, pipes_of
from torchdata.dataloader2.reading_service.distributed import DistributedReadingService
from torchdata.dataloader2.reading_service.in_process import InProcessReadingService
from torchdata.dataloader2.reading_service.interface import Runner
from torchdata.dataloader2.reading_service.multiprocess import MultiProcessingReadingService
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.datapipes._ranks import rank_and_world_size
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.utils.topology import upstream_of


class Layout(NamedTuple):
    workers: int
    is_distributed: bool


def layout_of(service: Any) -> Layout:
    return Layout(
        sum(member.num_workers for member in members(service) if isinstance(member, MultiProcessingReadingService)),
        bool(ranked_members(service)),
    )


def ranked_members(service: Any) -> list[DistributedReadingService]:
    return [member for member in members(service) if isinstance(member, DistributedReadingService)]


def place_of(service: Any) -> tuple[int, int]:
    """This rank's number among those that divide the data, and how many they are."""
    return next((member._place() for member in ranked_members(service)), (0, 1))


def runner_of(service: Any, datapipe: Any) -> Runner | None:
    """The runner of a service that has been initialized, which has made `datapipe`."""
    runners = [getattr(member, "_runner", None) for member in members(service)]
    if not is_built_in(service):
        # A custom service may have handed the graph to one of ours.
        runners += [pipe for pipe in pipes_of(datapipe) if isinstance(pipe, Dealt)]
    return next((runner for runner in runners if runner is not None), None)


def hooks_of(service: Any) -> dict[str, Callable[..., Any]]:
    """The user's functions that may change the graph, by argument name."""
    hooks: dict[str, Any] = {}
    for member in members(service):
        if isinstance(member, MultiProcessingReadingService):
            hooks.update(worker_init_fn=member.worker_init_fn, worker_reset_fn=member.worker_reset_fn)
        elif isinstance(member, InProcessReadingService):
            hooks.update(init_fn=member._init_fn, reset_fn=member._reset_fn)
    return {name: hook for name, hook in hooks.items() if hook is not None}


def warn_of_unsharded_ranks(datapipe: Any, service: Any, is_seeded: bool) -> None:
    """The ways in which a job of several ranks can read the wrong data without any error."""
    world_size, ranked = rank_and_world_size()[1], ranked_members(service)
    if world_size == 1 or not is_pipe(datapipe) or not is_built_in(service):
        return
    pipes = [pipe for pipe, _ in upstream_of(datapipe)]
    if ranked and ranked[0]._place()[1] < world_size and not is_seeded:
        warnings.warn(
            "Each `process_group` of DistributedReadingService draws a seed of its own, so ranks of different groups "
            "that work on one batch get different data. Call `loader.seed(n)` with the same number on all ranks.",
            stacklevel=1,
        )
    if ranked:
        is_sharded = ranked[0]._place()[1] == 1 or bool(sharding_points(datapipe, SHARDING_PRIORITIES.DISTRIBUTED))
        remedy = "Add `.sharding_filter()` after the source"
    else:
        is_sharded = any(traits_of(pipe).syncs or _has_share(pipe) for pipe in pipes)
        remedy = "Use `SequentialReadingService(DistributedReadingService(), ...)` as the reading service"
    if not is_sharded and not hooks_of(service):
        warnings.warn(
            f"This job has {world_size} ranks, and nothing divides this loader's data among them, so each rank yields "
            f"all of it. {remedy}, unless you have given each rank its own data.",
            stacklevel=1,
        )


def _has_share(pipe: Any) -> bool:
    """Whether the user has called `apply_sharding` on it."""
    return vars(pipe).get("num_of_instances", 1) > 1 or (traits_of(pipe).seeks and pipe._layout()[0] > 1)
