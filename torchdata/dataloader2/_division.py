"""Makes sure that workers and ranks do not yield the same samples, and that zipped pipes stay in step."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import MapDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph.partition import dispatched_branch, replicable_branch
from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import is_pipe
from torchdata.dataloader2.reading_service.layout import hooks_of, layout_of, worker_members
from torchdata.dataloader2.reading_service.sequential import is_built_in
from torchdata.datapipes._chain import Chain
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.iter import IterableWrapper, IterKeyZipper, Zipper, ZipperLongest
from torchdata.datapipes.iter.seeking.mix import _Cycler
from torchdata.datapipes.iter.seeking.source import SeekableSource
from torchdata.datapipes.utils.lengths import known_length
from torchdata.datapipes.utils.topology import shares_of, upstream_of

_RANKS, _WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING
_REMEDY = "Add `.sharding_filter()` after it, as in `FileLister(root).shuffle().sharding_filter()`"


def _is_up_to_us(datapipe: Any, service: Any) -> bool:
    """A custom service, a hook, or a pipe that asks torch which worker it is in may divide the data unseen."""
    tells_workers = any(member.torch_worker_info for member in worker_members(service))
    return is_pipe(datapipe) and is_built_in(service) and not hooks_of(service) and not tells_workers


def _group_of(pipe: Any) -> Any:
    return vars(pipe).get("sharding_group_filter") if is_sharding_point(pipe) else False


def limit_workers(datapipe: Any, service: Any) -> str | None:
    """Leave `service` one worker if several would repeat samples. Returns what to tell the user of that."""
    workers = layout_of(service).workers
    if workers < 2 or not _is_up_to_us(datapipe, service):
        return None
    try:
        in_workers = replicable_branch(datapipe)
    except RuntimeError:
        return None  # The service raises this as it starts.
    dispatched = dispatched_branch(in_workers)
    source = _undivided(in_workers, lambda pipe: pipe is dispatched or _group_of(pipe) in (None, _WORKERS))
    if source is None:
        return None
    for member in worker_members(service):
        member.num_workers = 1
    return (
        f"The items of {pipe_name(source)} pass no sharding point, so the graph runs in one worker and not in "
        f"{workers}, which is slow. {_REMEDY}. If each worker is to yield all of them, pass `allow_unsharded=True`."
    )


def check_ranks(datapipe: Any, service: Any) -> None:
    """Raise if the ranks of this job would yield the same samples."""
    layout = layout_of(service)
    ranks = layout.ranks if layout.is_distributed else layout.world_size
    if ranks == 1 or not _is_up_to_us(datapipe, service):
        return

    def divides(pipe: Any) -> bool:
        # A sharding point for the workers alone declares that the ranks' data is the user's business.
        is_ours = layout.is_distributed and _group_of(pipe) in (None, _RANKS)
        return is_ours or _group_of(pipe) is _WORKERS or shares_of(pipe) > 1

    if (source := _undivided(datapipe, divides)) is not None:
        service_remedy = (
            "Make the loader with `num_workers=...` and no reading service, or add DistributedReadingService"
        )
        raise ValueError(
            f"This job has {ranks} ranks, and nothing divides the items of {pipe_name(source)} among them, so each "
            f"rank would yield all of them. {_REMEDY if layout.is_distributed else service_remedy}. If each rank has "
            f"its own data, or is to read all, pass `allow_unsharded=True`."
        )


def _undivided(datapipe: Any, divides: Callable[[Any], bool]) -> Any:
    """A source whose items reach the output without passing a pipe that `divides`, or None."""
    found: dict[int, Any] = {}
    for pipe, inputs in upstream_of(datapipe):
        sources = [found[id(each)] for each in _sample_inputs(pipe, inputs, found)] if inputs else [pipe]
        found[id(pipe)] = None if divides(pipe) else next((each for each in sources if each is not None), None)
    return found[id(datapipe)]


def _sample_inputs(pipe: Any, inputs: list[Any], undivided: dict[int, Any]) -> list[Any]:
    """The inputs whose items are samples, as opposed to a constant or a table in which each worker looks things up."""
    name = "source_datapipe" if isinstance(pipe, IterKeyZipper) else traits_of(pipe).input
    if main := [each for each in inputs if each is vars(pipe).get(name or "")]:
        return main
    inputs = [each for each in inputs if not isinstance(each, MapDataPipe)] or inputs
    if isinstance(pipe, Zipper) and (divided := [each for each in inputs if undivided[id(each)] is None]):
        return [each for each in inputs if any(_is_column_of(each, other) for other in divided)]
    return inputs


def _is_column_of(pipe: Any, other: Any) -> bool:
    """Whether the pipe has one item for each of the other's, and so must be divided in the same way."""
    items = pipe.iterable if isinstance(pipe, IterableWrapper) else None
    if isinstance(items, (list, tuple)) and all(item is items[0] for item in items):
        return False
    lengths = _length(pipe), _length(other)
    if None not in lengths:
        return lengths[0] == lengths[1]
    return not any(_is_endless(each) for each, _ in upstream_of(pipe))


def _is_endless(pipe: Any) -> bool:
    items = pipe.iterable if isinstance(pipe, IterableWrapper) else None
    return traits_of(pipe).passes == math.inf or isinstance(items, (itertools.repeat, itertools.cycle, itertools.count))


def _length(pipe: Any) -> int | None:
    with suppress(Exception):
        return known_length(pipe)
    return None


def _uncycled(pipe: Any) -> Any:
    return pipe.sources()[0] if isinstance(pipe, _Cycler) else pipe


def check_pairs(datapipe: Any) -> None:
    """Raise if a `zip` pairs a sharded source with a pipe of the same length that has another order."""
    for pipe, inputs in upstream_of(datapipe) if is_pipe(datapipe) else ():
        chains = [Chain.of(each) for each in inputs] if isinstance(pipe, (Zipper, ZipperLongest)) else []
        # A stage that holds items, such as `shuffle`, says that the pairs are meant to be random.
        lines = [(_uncycled(head.pipe), steps) for head, steps in chains if not any(s.traits.holds for s in steps)]
        for source, _ in lines:
            for other, steps in lines if isinstance(source, SeekableSource) else ():
                is_divided_otherwise = any(is_sharding_point(stage) for stage, _ in steps)
                is_column = other is not source and _length(other) == _length(source) and _is_column_of(other, source)
                if is_column and (source.is_random or is_divided_otherwise):
                    raise ValueError(
                        f"`zip` would pair each sample of {pipe_name(source)} with a random one of {pipe_name(other)}, "
                        f"since the two are shuffled or sharded in different ways. To pair samples by key, use "
                        f"`source.join(other)`. If random pairs are meant, add `.shuffle()` after one of the two."
                    )
