"""A flat view of a graph."""

import functools
import gc
import types
from collections.abc import Collection
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.datapipes._traits import is_stock, traits_of
from torchdata.datapipes.utils.traverse import DataPipeGraph, traverse_dps

_SCALARS = frozenset({type(None), bool, int, float, str, bytes, range, SHARDING_PRIORITIES})
_WITHOUT_PIPES = _SCALARS | {types.FunctionType}


@functools.lru_cache(maxsize=1024)
def _skipped_by(cls: Any) -> frozenset[str]:
    return frozenset((*getattr(cls, "_run_state", ()), *getattr(cls, "_pipeless", ())))


def _is_flat(container: Any) -> bool:
    """Whether a small container holds only scalars, and small tuples of them."""
    if len(container) > 1024:
        return False
    parts = [part for part in gc.get_referents(container) if type(part) not in _SCALARS]
    return all(type(part) is tuple and len(part) < 9 and _SCALARS.issuperset(map(type, part)) for part in parts)


def _plain_chain(pipe: Any) -> list[tuple[Any, list[Any]]] | None:
    """`upstream_of` for a line of stock pipes that hold only settings, but quicker. None for other graphs."""
    found: list[tuple[Any, list[Any]]] = []
    while len(found) < 1000 and is_stock(pipe) and IterDataPipe in type(pipe).__mro__:
        inputs, skipped = [], _skipped_by(pipe.__class__)
        for name, value in vars(pipe).copy().items():
            if (cls := type(value)) in _WITHOUT_PIPES or name in skipped:
                continue
            if IterDataPipe in cls.__mro__:
                inputs.append(value)
            elif cls in (list, tuple, dict):
                if not _is_flat(value):
                    return None
            elif MapDataPipe in cls.__mro__ or isinstance(value, Collection):
                return None
        found.append((pipe, inputs))
        if len(inputs) != 1:
            return None if inputs else found[::-1]
        (pipe,) = inputs
    return None


def graph_of(pipe: Any) -> DataPipeGraph:
    """What `traverse_dps` returns, but quicker for a plain chain, as the start of each epoch needs it."""
    graph: DataPipeGraph = {}
    for stage, _ in _plain_chain(pipe) or ():
        graph = {id(stage): (stage, graph)}
    return graph or traverse_dps(pipe)


def upstream_of(pipe: Any) -> list[tuple[Any, list[Any]]]:
    """`pipe` and each pipe that feeds it, once, with its direct inputs. A pipe comes after all of its inputs."""
    if chain := _plain_chain(pipe):
        return chain
    found = []
    seen = set()
    stack = [(node, False) for node in traverse_dps(pipe).values()]
    while stack:
        (current, inputs), expanded = stack.pop()
        if expanded:
            found.append((current, [source for source, _ in inputs.values()]))
        elif id(current) not in seen:
            seen.add(id(current))
            stack.append(((current, inputs), True))
            stack.extend((node, False) for node in inputs.values())
    return found


def shares_of(pipe: Any) -> int:
    """Among how many workers and ranks this very pipe has been told to divide its items."""
    if not hasattr(type(pipe), "apply_sharding"):
        return 1
    return (
        pipe.share[0]
        if isinstance(getattr(type(pipe), "share", None), property)
        else vars(pipe).get("num_of_instances", 1)
    )


def reshuffles(pipe: Any) -> bool:
    """Whether this very pipe has another order in each epoch."""
    if hasattr(type(pipe), "is_random"):
        return pipe.is_random
    return hasattr(type(pipe), "_offer_seed") or (
        hasattr(type(pipe), "set_seed") and bool(vars(pipe).get("_enabled", True))
    )


def may_read_ahead(datapipe: Any) -> bool:
    """Whether taking an item from `datapipe` early changes nothing: it runs no user's code and draws no number."""
    if not hasattr(datapipe, "reset"):
        return isinstance(datapipe, (list, tuple))
    pipes = [pipe for pipe, _ in upstream_of(datapipe)]
    traits = list(map(traits_of, pipes))
    if any(each.passes > 1 for each in traits):
        # Reading ahead may start a cycle's next pass, which seeds its shuffles. That is safe only if no other shuffle
        # draws from the generator of those seeds.
        shuffles = [pipe for pipe in pipes if "_seed" in vars(pipe) and vars(pipe).get("_enabled")]
        if any(getattr(vars(pipe).get("reset"), "sharers", None) != len(shuffles) for pipe in shuffles):
            return False
    return all((each.lists or each.opens or not each.looks) and not each.functions for each in traits)
