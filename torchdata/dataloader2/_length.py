"""Counts a loader's items without running its graph, by asking the graph's `len` under each worker's sharding."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2._run.profile import stage_name
from torchdata.dataloader2.graph.partition import dispatched_branch, replicable_branch, substitute
from torchdata.dataloader2.graph.sharding import Dealt, give_share, sharding_points
from torchdata.dataloader2.reading_service.layout import hooks_of, layout_of, ranked_member
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.datapipes._base import Pipe
from torchdata.datapipes._ranks import rank_and_world_size, require_distributed
from torchdata.datapipes._traits import is_stock, traits_of
from torchdata.datapipes.utils.lengths import known_length
from torchdata.datapipes.utils.topology import upstream_of

_RANKS, _WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING


def _unknown(cause: str, remedy: str = "Declare it with `.set_length(n)` at the end of the graph.") -> TypeError:
    return TypeError(f"The length of this DataLoader2 is unknown: {cause}. {remedy}")


def loader_length(datapipe: Any, service: Any) -> int:
    """The number of items in an epoch on this rank. `datapipe` is edited meanwhile, and left as it was."""
    no_remedy = "It may change the graph, so not even `set_length` can tell; give the total to whatever needs it."
    if not is_built_in(service):
        raise _unknown("it has a custom reading service", no_remedy)
    for name in hooks_of(service):
        raise _unknown(f"its reading service has a {name}", no_remedy)
    workers, ranked = layout_of(service).workers, ranked_member(service)
    counter, world_size = _Counter(datapipe), rank_and_world_size()[1]
    tells_workers = workers > 1 and any(getattr(member, "torch_worker_info", False) for member in members(service))
    if tells_workers and not sharding_points(datapipe, _WORKERS) and dispatched_branch(datapipe) is None:
        if (total := traits_of(datapipe).total) is None:
            raise _unknown("with `torch_worker_info`, a pipe may divide the items among the workers unseen")
        return total
    if ranked is None:
        if world_size > 1 and counter.is_synced and traits_of(datapipe).total is None:
            raise _unknown("`fullsync` cuts it to the other ranks' lengths")
        return counter.on_rank(datapipe, workers)
    try:
        require_distributed("`DistributedReadingService`")
    except RuntimeError as error:
        raise _unknown("the number of ranks is not known yet", str(error)) from None
    points, (own, size), lengths = sharding_points(datapipe, _RANKS), ranked.place(), []
    with counter.doubting(datapipe, points if size > 1 else []) as doubted:
        for rank in [own] if ranked.uneven == "keep" else range(size):
            with counter.sharded(points, size, rank, _RANKS):
                lengths.append(counter.on_rank(doubted, workers))
    return {"share": sum(lengths) // size, "pad": max(lengths)}.get(ranked.uneven, min(lengths))


class _Sized(Dealt[Any]):
    """Stands for a branch whose length has been worked out."""

    def __init__(self, length: int = 0) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("its length cannot be had without reading the data")


class _Doubted(Pipe[Any]):
    """Hides the length of a user's stage."""

    def __init__(self, source_datapipe: Any) -> None:
        self.source_datapipe = source_datapipe

    def __len__(self) -> int:
        raise TypeError(f"the `__len__` of {type(self.source_datapipe).__name__} ignores the sharding before it")

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("its length cannot be had without reading the data")


def _is_trusted(pipe: Any) -> bool:
    """Whether the pipe's length is known to follow its input's, or to be a declared total."""
    traits = traits_of(pipe)
    return is_stock(pipe) or traits.count is not None or traits.total is not None


def _after(datapipe: Any, dividers: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each pipe downstream of one of `dividers`, with those of its inputs that are, or that divide."""
    divided = set(map(id, dividers))
    for pipe, inputs in upstream_of(datapipe) if dividers else ():
        if fed_by := [source for source in inputs if id(source) in divided]:
            divided.add(id(pipe))
            yield pipe, fed_by


class _Counter:
    def __init__(self, datapipe: Any) -> None:
        nodes = upstream_of(datapipe)
        self.is_synced = any(traits_of(pipe).syncs for pipe, _ in nodes)
        # A stage that has not declared its `count` may remember the first length that it is asked for.
        self._remembering = [pipe for pipe, inputs in nodes if inputs and not _is_trusted(pipe)]

    def _ask(self, pipe: Any) -> int | Exception:
        with _unchanged(self._remembering):
            try:
                return known_length(pipe)
            except Exception as error:
                # Whatever it is: `list(loader)` puts up with nothing but a TypeError.
                return error.with_traceback(None)

    def _has_length(self, pipe: Any) -> bool:
        return isinstance(self._ask(pipe), int)

    def _length(self, datapipe: Any) -> int:
        if isinstance(length := self._ask(datapipe), int):
            return length
        first = next(pipe for pipe, _ in upstream_of(datapipe) if not self._has_length(pipe))
        raise _unknown(str(length) if isinstance(first, _Doubted) else f"{stage_name(first)} has none ({length})")

    @contextmanager
    def sharded(self, points: list[Any], count: int, index: int, group: SHARDING_PRIORITIES) -> Iterator[None]:
        with _unchanged(points):
            for point in points:
                whole = None if is_stock(point) else self._ask(point)
                if "groups" in vars(point):
                    # ShardingFilter edits it in place.
                    point.groups = copy.copy(point.groups)
                give_share([point], count, index, group)
                if count > 1 and isinstance(whole, int) and whole > 1 and self._ask(point) == whole:
                    raise _unknown(f"the `__len__` of {type(point).__name__} ignores its `apply_sharding`")
            yield

    @contextmanager
    def doubting(self, datapipe: Any, dividers: list[Any]) -> Iterator[Any]:
        """Hide each length that a user's stage would give even with empty shares: it may be a share or the total."""
        with ExitStack() as edits:
            for pipe, fed_by in list(_after(datapipe, dividers)) if self._remembering else ():
                if not _is_trusted(pipe) and (length := self._ask(pipe)):
                    with ExitStack() as emptied:
                        for source in fed_by:
                            emptied.enter_context(_replaced(pipe, source, _Sized(0)))
                        is_fixed = self._ask(pipe) == length
                    if is_fixed:
                        datapipe = edits.enter_context(_replaced(datapipe, pipe, _Doubted(pipe)))
            yield datapipe

    def on_rank(self, datapipe: Any, workers: int) -> int:
        replicated = replicable_branch(datapipe) if workers else None
        if replicated is datapipe:
            return self._in_workers(datapipe, workers)
        if traits_of(datapipe).total is not None:
            return self._length(datapipe)
        with ExitStack() as edits:
            if replicated is not None:
                total = self._in_workers(replicated, workers)
                datapipe = edits.enter_context(_replaced(datapipe, replicated, _Sized(total)))
            for pipe, _ in upstream_of(datapipe) if self.is_synced else ():
                # It has no length of its own; the shortest rank's is taken in the end.
                if traits_of(pipe).syncs and isinstance(length := self._ask(pipe.datapipe), int):
                    datapipe = edits.enter_context(_replaced(datapipe, pipe, _Sized(length)))
            return self._length(datapipe)

    def _in_workers(self, datapipe: Any, workers: int) -> int:
        dispatched, share = dispatched_branch(datapipe), _Sized()
        dealt = None if dispatched is None else self._ask(dispatched)
        dividers = [*sharding_points(datapipe, _WORKERS), dispatched] if workers > 1 else []
        with ExitStack() as edits:
            datapipe = edits.enter_context(self.doubting(datapipe, dividers))
            totals = self._declared_totals(datapipe, dividers)
            stand_ins = [(_Sized(), self._length(pipe)) for pipe in totals]
            for pipe, (stand_in, _) in zip(totals, stand_ins, strict=True):
                datapipe = edits.enter_context(_replaced(datapipe, pipe, stand_in))
            if isinstance(dealt, int):
                datapipe = edits.enter_context(_replaced(datapipe, dispatched, share))
            points, total = sharding_points(datapipe, _WORKERS), 0
            for worker in range(workers):
                share.length = len(range(worker, dealt, workers)) if isinstance(dealt, int) else 0
                with self.sharded(points, workers, worker, _WORKERS):
                    total += self._length(datapipe)
            return total + sum(self._yield_of(datapipe, *entry) for entry in stand_ins)

    def _declared_totals(self, datapipe: Any, dividers: list[Any]) -> list[Any]:
        """The last pipes after a sharding point that were given a `length`, which counts all workers' items."""
        found: dict[int, Any] = {}
        for pipe, _ in _after(datapipe, dividers):
            if traits_of(pipe).total is not None:
                for earlier, _ in upstream_of(pipe):
                    found.pop(id(earlier), None)
                found[id(pipe)] = pipe
        return list(found.values())

    def _yield_of(self, datapipe: Any, stand_in: _Sized, total: int) -> int:
        """What a declared total adds to the output. How the workers divide it is unknown, so that must not matter."""
        lengths = []
        for length in (1, total, 0):
            stand_in.length = length
            lengths.append(self._length(datapipe))
        one, whole, none = lengths
        if whole - none != total * (one - none):
            raise _unknown(
                "a length is declared for all workers together, and a later stage such as `batch` counts in each",
                "Move `set_length` to the end of the graph, with the number of items that the loader yields.",
            )
        return whole - none


@contextmanager
def _replaced(datapipe: Any, old: Any, new: Any) -> Iterator[Any]:
    try:
        output = substitute(datapipe, old, new)
    except RuntimeError as error:
        substitute(datapipe, new, old)
        # `list(loader)` puts up with nothing but a TypeError.
        raise _unknown("an input cannot be swapped for a stand-in", str(error)) from None
    try:
        yield output
    finally:
        substitute(output, new, old)


@contextmanager
def _unchanged(pipes: list[Any]) -> Iterator[None]:
    """Undo the block's assignments to the pipes' attributes."""
    saved = [dict(vars(pipe)) for pipe in pipes]
    try:
        yield
    finally:
        for pipe, state in zip(pipes, saved, strict=True):
            vars(pipe).clear()
            vars(pipe).update(state)
