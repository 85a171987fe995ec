"""Queries and edits on the graph that `traverse_dps` returns."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from torchdata.dataloader2.graph.references import replace_input
from torchdata.datapipes.iter import MapToIterConverter
from torchdata.datapipes.utils.traverse import DataPipe, DataPipeGraph, traverse_dps

__all__ = ["DataPipe", "DataPipeGraph", "find_dps", "list_dps", "remove_dp", "replace_dp", "traverse_dps"]

Node = tuple[DataPipe, DataPipeGraph]


def is_pipe(value: object) -> bool:
    return isinstance(value, (IterDataPipe, MapDataPipe))


def as_iterable(datapipe: Any) -> Any:
    return MapToIterConverter(datapipe) if isinstance(datapipe, MapDataPipe) else datapipe


def has_method(pipe: object, name: str) -> bool:
    # Pipes answer a missing attribute with a slow `__getattr__`.
    return (hasattr(type(pipe), name) or name in vars(pipe)) and inspect.ismethod(getattr(pipe, name))


def pipes_of(datapipe: Any) -> list[DataPipe]:
    """All pipes up to `datapipe`, breadth first. A reading service may return any iterable, which has none."""
    return list_dps(traverse_dps(datapipe)) if is_pipe(datapipe) else []


def depth_first(graph: DataPipeGraph) -> Iterator[Node]:
    """Each pipe once, with its inputs, and before them."""
    seen = set()
    stack = list(reversed(graph.values()))
    while stack:
        pipe, inputs = stack.pop()
        if id(pipe) not in seen:
            seen.add(id(pipe))
            yield pipe, inputs
            stack.extend(reversed(inputs.values()))


def breadth_first(graph: DataPipeGraph, seen: set[int]) -> list[DataPipe]:
    """The pipes whose ids are not in `seen`, to which they are added."""
    found = []
    queue = deque(graph.values())
    while queue:
        pipe, inputs = queue.popleft()
        if id(pipe) not in seen:
            seen.add(id(pipe))
            found.append(pipe)
            queue.extend(inputs.values())
    return found


def find_dps(graph: DataPipeGraph, dp_type: type[DataPipe]) -> list[DataPipe]:
    """The pipes of exactly this type, depth first."""
    return [pipe for pipe, _ in depth_first(graph) if type(pipe) is dp_type]


def list_dps(graph: DataPipeGraph, exclude_dps: DataPipe | list[DataPipe] | None = None) -> list[DataPipe]:
    """Each pipe once, breadth first, without `exclude_dps` and everything upstream of them."""
    seen: set[int] = set()
    if exclude_dps is not None:
        excluded: Any = [exclude_dps] if is_pipe(exclude_dps) else exclude_dps
        for pipe in excluded:
            if id(pipe) not in seen:
                breadth_first(traverse_dps(pipe), seen)
    return breadth_first(graph, seen)


def replace_dp(graph: DataPipeGraph, old_datapipe: DataPipe, new_datapipe: DataPipe) -> DataPipeGraph:
    """Make every pipe that reads `old_datapipe` read `new_datapipe`. Edits the pipes, and returns the new graph."""
    ((output, _),) = graph.values()
    if output is old_datapipe:
        return traverse_dps(new_datapipe)
    for pipe, inputs in depth_first(graph):
        if id(old_datapipe) in inputs and pipe is not new_datapipe:
            replace_input(pipe, old_datapipe, new_datapipe)
    return traverse_dps(output)


def remove_dp(graph: DataPipeGraph, datapipe: DataPipe) -> DataPipeGraph:
    """Connect the readers of `datapipe` to its one input. Edits the pipes, and returns the new graph."""
    inputs = next((inputs for pipe, inputs in depth_first(graph) if pipe is datapipe), None)
    if inputs is None:
        return traverse_dps(next(iter(graph.values()))[0])
    name = type(datapipe).__name__
    if not inputs:
        raise RuntimeError(f"Cannot remove the source DataPipe {name}: nothing would feed its readers. Use replace_dp.")
    if len(inputs) > 1:
        raise RuntimeError(f"Cannot remove the receiving DataPipe {name}: it has {len(inputs)} inputs. Use replace_dp.")
    ((source, _),) = inputs.values()
    return replace_dp(graph, datapipe, source)
