"""Counts a loader's items without running its graph, by asking the graph's `len` under each worker's sharding."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2._run.profile import stage_name
from torchdata.dataloader2.graph.partition import dispatched_branch, replicable_branch, substitute
from torchdata.dataloader2.graph.sharding import Dealt, give_share, sharding_points
from torchdata.dataloader2.graph.utils import is_stock, pipes_of
from torchdata.dataloader2.reading_service import DistributedReadingService, MultiProcessingReadingService
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.datapipes._base import Pipe
from torchdata.datapipes._ranks import rank_and_world_size, require_distributed
from torchdata.datapipes.iter import FullSync, LengthSetter
from torchdata.datapipes.utils.lengths import known_length
from torchdata.datapipes.utils.topology import upstream_of

_RANKS, _WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING
_HOOKS = ("worker_init_fn", "worker_reset_fn", "_init_fn", "_reset_fn")


class _Sized(Pipe[Any]):
    """Stands for a branch whose length has been worked out."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("its length cannot be had without reading the data")


class _DealtSized(_Sized, Dealt[Any]):
    pass


def _unknown(cause: str, remedy: str = "Declare it with `.set_length(n)` at the end of the graph.") -> TypeError:
    return TypeError(f"The length of this DataLoader2 is unknown: {cause.rstrip('.')}. {remedy}")


def loader_length(datapipe: Any, service: Any) -> int:
    """The number of items in an epoch on this rank. `datapipe` is edited meanwhile, and left as it was."""
    services = members(service)
    no_remedy = "It may change the graph, so not even `set_length` can tell; give the total to whatever needs it."
    if not is_built_in(service):
        raise _unknown("it has a custom reading service", no_remedy)
    for hook in _HOOKS:
        if any(getattr(member, hook, None) for member in services):
            raise _unknown(f"its reading service has a {hook.lstrip('_')}", no_remedy)
    workers = sum(member.num_workers for member in services if isinstance(member, MultiProcessingReadingService))
    is_distributed = any(isinstance(member, DistributedReadingService) for member in services)
    if is_distributed:
        try:
            require_distributed("`DistributedReadingService`")
        except RuntimeError as error:
            raise _unknown("the number of ranks is not known yet", str(error)) from None
    world_size = rank_and_world_size()[1]
    is_cut = world_size > 1 and any(isinstance(pipe, FullSync) for pipe in pipes_of(datapipe))
    if is_cut and not is_distributed and type(datapipe) is not LengthSetter:
        raise _unknown("`fullsync` cuts it to the other ranks' lengths")
    points = sharding_points(datapipe, _RANKS) if is_distributed else []
    # Of stock sharding points, the last share is never longer than another.
    ranks = range(world_size - 1 if all(map(is_stock, points)) else 0, world_size)
    lengths = []
    for rank in ranks:
        with _sharded(datapipe, points, world_size, rank, _RANKS):
            lengths.append(_rank_length(datapipe, workers))
    return min(lengths)


def _rank_length(datapipe: Any, workers: int) -> int:
    with ExitStack() as edits:
        if workers:
            replicated = replicable_branch(datapipe)
            try:
                total = _workers_length(replicated, workers)
            except TypeError:
                if replicated is datapipe or type(datapipe) is not LengthSetter:
                    raise
                return datapipe.length
            datapipe = edits.enter_context(_replaced(datapipe, replicated, _Sized(total)))
        for pipe, inputs in upstream_of(datapipe):
            # It has no length of its own; the shortest rank's is taken in the end.
            if isinstance(pipe, FullSync) and _has_length(inputs[0]):
                datapipe = edits.enter_context(_replaced(datapipe, pipe, _Sized(known_length(inputs[0]))))
        return _length(datapipe)


def _workers_length(datapipe: Any, workers: int) -> int:
    with ExitStack() as edits:
        dispatched, share = dispatched_branch(datapipe), _DealtSized(0)
        dealt = known_length(dispatched) if dispatched is not None and _has_length(dispatched) else None
        totals = _declared_totals(datapipe, dispatched) if workers > 1 else []
        stand_ins = [_DealtSized(0) for _ in totals]
        lengths = [known_length(pipe) for pipe in totals]
        for pipe, stand_in in zip(totals, stand_ins, strict=True):
            datapipe = edits.enter_context(_replaced(datapipe, pipe, stand_in))
        if dispatched is not None and dealt is not None:
            datapipe = edits.enter_context(_replaced(datapipe, dispatched, share))
        points = sharding_points(datapipe, _WORKERS)
        total = 0
        for worker in range(workers):
            share.length = len(range(worker, dealt or 0, workers))
            with _sharded(datapipe, points, workers, worker, _WORKERS):
                total += _length(datapipe)
        return total + sum(_yield_of(datapipe, *entry) for entry in zip(stand_ins, lengths, strict=True))


def _declared_totals(datapipe: Any, dispatched: Any) -> list[Any]:
    """The last pipes after a sharding point whose length does not follow from their inputs': totals for all workers."""
    divided = {id(point) for point in [*sharding_points(datapipe, _WORKERS), dispatched]}
    found: dict[int, Any] = {}
    for pipe, inputs in upstream_of(datapipe):
        fed_by = [source for source in inputs if id(source) in divided]
        if not fed_by:
            continue
        divided.add(id(pipe))
        if _has_length(pipe) and (_declares_length(pipe) or not any(map(_has_length, fed_by))):
            for earlier, _ in upstream_of(pipe):
                found.pop(id(earlier), None)
            found[id(pipe)] = pipe
    return list(found.values())


def _declares_length(pipe: Any) -> bool:
    return is_stock(pipe) and isinstance(vars(pipe).get("length"), int)


def _yield_of(datapipe: Any, stand_in: _Sized, total: int) -> int:
    """What a declared total adds to the output. Its division among the workers is unknown, so it must not matter."""
    lengths = []
    for stand_in.length in (1, total, 0):
        lengths.append(_length(datapipe))
    one, whole, none = lengths
    if whole - none != total * (one - none):
        raise _unknown(
            "a length is declared for all workers together, and a later stage such as `batch` counts in each by itself",
            "Move `set_length` to the end of the graph, with the number of items that the loader yields.",
        )
    return whole - none


def _has_length(pipe: Any) -> bool:
    try:
        known_length(pipe)
    except Exception:
        return False
    return True


def _length(datapipe: Any) -> int:
    try:
        return known_length(datapipe)
    # Whatever a user's `__len__` raises: `list(loader)` puts up with nothing but a TypeError.
    except Exception as error:
        first = next(pipe for pipe, _ in upstream_of(datapipe) if not _has_length(pipe))
        raise _unknown(f"{stage_name(first)} has none ({error})") from None


@contextmanager
def _replaced(datapipe: Any, old: Any, new: Any) -> Iterator[Any]:
    output = substitute(datapipe, old, new)
    try:
        yield output
    finally:
        substitute(output, new, old)


@contextmanager
def _sharded(datapipe: Any, points: list[Any], count: int, index: int, group: SHARDING_PRIORITIES) -> Iterator[None]:
    # A user's stage may remember the first length that it is asked for.
    touched = [*points, *(pipe for pipe, inputs in upstream_of(datapipe) if inputs and not is_stock(pipe))]
    saved = [dict(vars(pipe)) for pipe in touched]
    try:
        for point in points:
            whole = known_length(point) if not is_stock(point) and _has_length(point) else 0
            # ShardingFilter edits a dict of its groups in place.
            vars(point).update({name: copy.copy(value) for name, value in vars(point).items() if name == "groups"})
            give_share([point], count, index, group)
            if count > 1 and whole > 1 and _length(point) == whole:
                raise _unknown(f"the `__len__` of {type(point).__name__} ignores its `apply_sharding`")
        yield
    finally:
        for pipe, state in zip(touched, saved, strict=True):
            vars(pipe).clear()
            vars(pipe).update(state)
