"""Finds the graph of a DataPipe by reading attributes. Nothing is serialized and no global hook is set.

This file is shared between projects, so it needs only torch 2.0+ and the standard library of Python 3.8+.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Dict, Tuple, TypeVar, Union  # noqa: UP035

import torch
from torch.utils.data.datapipes.datapipe import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.combinatorics import ShufflerIterDataPipe
from torch.utils.data.datapipes.map.combinatorics import ShufflerIterDataPipe as IndexShuffler
from torch.utils.data.datapipes.utils.common import StreamWrapper

__all__ = ["DataPipe", "DataPipeGraph", "traverse_dps"]

DataPipe = Union[IterDataPipe, MapDataPipe]  # noqa: UP007
DataPipeGraph = Dict[int, Tuple[DataPipe, "DataPipeGraph"]]  # noqa: UP006
_T = TypeVar("_T")

# What the walk makes of a type. A holder is any other object: it may have a pipe among its attributes.
_LEAF, _PIPE, _COLLECTION, _ARRAY, _HOLDER = range(5)

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LEAVES = (
    *_SCALARS,
    bytearray,
    memoryview,
    range,
    type,
    types.FunctionType,
    types.ModuleType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    weakref.ref,
    *weakref.ProxyTypes,
    io.IOBase,
    logging.Logger,
    StreamWrapper,
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_CONTAINERS = frozenset({dict, *_SEQUENCES})
_PLAIN = _SCALARS | _CONTAINERS
# torch's shufflers put these attributes in their state. Its other pipes leave their buffers out.
_BUFFERS: dict[type, tuple[str, ...]] = {
    ShufflerIterDataPipe: ("_buffer",),
    IndexShuffler: ("indices", "_shuffled_indices"),
}

# Objects per bulk step: few enough to stay in the processor's cache.
_CHUNK_SIZE = 1024
# Containers with up to this many values and levels are cheaper to read again than to remember.
_ROW_SIZE, _ROW_DEPTH = 32, 4
# A bulk search that finds a pipe is repeated one level down. This bounds how often one object is searched.
_SEARCH_DEPTH = 8


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """Return the graph that ends in `datapipe`, as `{id(pipe): (pipe, graph of its inputs)}`.

    A pipe's inputs are the pipes in its attributes, directly or at any depth inside a collection, in the order in
    which pickling would meet them. Files, locks and generators are passed over, and a shuffle buffer is never read.
    An edge that would close a cycle is dropped. A pipe that feeds several others is listed under each, with one
    shared dict of inputs.

    >>> from torch.utils.data.datapipes.iter import IterableWrapper
    >>> source = IterableWrapper(range(3))
    >>> shuffled = source.shuffle()
    >>> traverse_dps(shuffled) == {id(shuffled): (shuffled, {id(source): (source, {})})}
    True
    """
    if _kind(type(datapipe)) != _PIPE:
        raise RuntimeError(f"Expected `IterDataPipe` or `MapDataPipe` as `datapipe`, but got {type(datapipe)}.")
    # Objects known to lead to no pipe. Like every table of ids here it holds the objects, so that no id is reused.
    barren: dict[int, Any] = {}
    root: DataPipeGraph = {}
    inputs_of = {id(datapipe): root}
    ancestors = {id(datapipe)}
    stack = [(id(datapipe), root, iter(_inputs(datapipe, barren)))]
    while stack:
        pipe_id, inputs, pending = stack[-1]
        for pipe in pending:
            key = id(pipe)
            if key in ancestors:
                continue
            if key in inputs_of:
                inputs[key] = (pipe, inputs_of[key])
                continue
            further = inputs_of.setdefault(key, {})
            inputs[key] = (pipe, further)
            ancestors.add(key)
            stack.append((key, further, iter(_inputs(pipe, barren))))
            break
        else:
            ancestors.remove(pipe_id)
            stack.pop()
    return {id(datapipe): (datapipe, root)}


def _per_type(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(maxsize=1024)(function)


@_per_type
def _kind(cls: type) -> int:
    # By the MRO, because pipes have an abstract base whose subclass check asks every pipe class in the process.
    if IterDataPipe in cls.__mro__ or MapDataPipe in cls.__mro__:
        return _PIPE
    if issubclass(cls, (*_LEAVES, torch.Tensor)):
        return _LEAF
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(cls, (numpy.ndarray, numpy.generic)):
        return _ARRAY if issubclass(cls, numpy.ndarray) else _LEAF
    return _COLLECTION if issubclass(cls, Collection) else _HOLDER


def _inputs(pipe: DataPipe, barren: dict[int, Any]) -> list[DataPipe]:
    """The pipes that `pipe` holds, depth first. One may be listed twice."""
    values, holders_count = _state(pipe)
    found = []
    seen: dict[int, Any] = {}
    for value in values:
        kind = _kind(type(value))
        if kind == _PIPE:
            found.append(value)
        elif kind != _LEAF and (holders_count or kind != _HOLDER):
            if not seen:
                barren.update(_buffers(pipe))
            found.extend(_pipes_inside(value, seen, barren))
    return found


def _state(pipe: Any) -> tuple[list[Any], bool]:
    """The top-level values of a pipe's state, and whether objects other than pipes and collections count there."""
    getstate = type(pipe).__getstate__
    if getstate is IterDataPipe.__getstate__ or getstate is MapDataPipe.__getstate__:
        return list(vars(pipe).values()), False
    if getstate is ShufflerIterDataPipe.__getstate__ or getstate is IndexShuffler.__getstate__:
        # The rest of their state is numbers and buffers.
        return [vars(pipe).get("datapipe")], False
    if getattr(getstate, "__qualname__", "") == "_DataPipeSerializationWrapper.__getstate__":
        # This one pickles the pipe that it wraps.
        return [vars(pipe).get("_datapipe")], False
    try:
        state = pipe.__getstate__()
    except Exception:
        return list(vars(pipe).values()), False
    # torch's and torchdata's methods pass their state through the hook with which torch filters it; others need not.
    if (getattr(getstate, "__module__", None) or "").partition(".")[0] not in ("torch", "torchdata"):
        return [state], True
    if isinstance(state, dict):
        return list(state.values()), False
    return list(state) if isinstance(state, (list, tuple)) else [state], False


def _buffers(pipe: DataPipe) -> dict[int, Any]:
    """A shuffler's buffers by id, to be passed over wherever a subclass puts them in its state."""
    buffers = [vars(pipe).get(name) for cls in type(pipe).__mro__ for name in _BUFFERS.get(cls, ())]
    return {id(buffer): buffer for buffer in buffers}


def _pipes_inside(value: Any, seen: dict[int, Any], barren: dict[int, Any]) -> Iterator[DataPipe]:
    """The pipes that `value` leads to, in pickle's order, without entering a pipe or anything in `seen`."""
    stack = [(value, 0)]
    while stack:
        value, depth = stack.pop()
        kind = _kind(type(value))
        if kind == _PIPE:
            yield value
        elif kind != _LEAF and id(value) not in seen and id(value) not in barren:
            if depth < _SEARCH_DEPTH and not _may_reach_pipe(value, seen, barren):
                continue
            seen[id(value)] = value
            stack.extend(zip(reversed(_parts(value, kind)), itertools.repeat(depth + 1)))


def _parts(value: Any, kind: int) -> list[Any]:
    """What `value` holds, read without its own methods. Each copy is one C call, which no thread can interrupt."""
    cls = type(value)
    if cls in _SEQUENCES:
        return list(value)
    if cls is dict:
        return _keys_and_values(value)
    if kind == _ARRAY:
        return _array_items(value)
    if cls is types.MethodType or cls is types.BuiltinMethodType:
        return [value.__self__]
    if getattr(cls, "__module__", None) in ("builtins", "itertools", "_collections") and issubclass(cls, Iterator):
        return gc.get_referents(value)
    attributes = _attributes(value)
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords, *attributes]
    if issubclass(cls, collections.defaultdict):
        return [value.default_factory, *_keys_and_values(value), *attributes]
    if issubclass(cls, dict):
        return _keys_and_values(value) + attributes
    for base in _SEQUENCES:
        if issubclass(cls, base):
            return [*base.__iter__(value), *attributes]
    return attributes


def _keys_and_values(mapping: Any) -> list[Any]:
    keys, values = list(dict.keys(mapping)), list(dict.values(mapping))
    if issubclass(type(mapping), collections.OrderedDict):
        # Reading this order hashes the keys, which lets another thread change them.
        with contextlib.suppress(RuntimeError, KeyError):
            keys, values = list(collections.OrderedDict.keys(mapping)), list(collections.OrderedDict.values(mapping))
    return list(itertools.chain.from_iterable(itertools.zip_longest(keys, values)))


def _array_items(array: Any) -> list[Any]:
    plain = sys.modules["numpy"].asarray(array)
    return plain.ravel().tolist() if plain.dtype.hasobject else []


def _attributes(value: Any) -> list[Any]:
    parts = []
    # A proxy's `__dict__` is a property, which may raise anything.
    with contextlib.suppress(Exception):
        parts += object.__getattribute__(value, "__dict__").values()
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            parts.append(slot.__get__(value))
    return parts


@_per_type
def _slots(cls: type) -> list[Any]:
    slots = []
    for base in cls.__mro__:
        declared = vars(base).get("__slots__", ())
        for name in [declared] if isinstance(declared, str) else declared:
            if name.startswith("__") and not name.endswith("__"):
                name = f"_{base.__name__.lstrip('_')}{name}"
            if isinstance(vars(base).get(name), types.MemberDescriptorType):
                slots.append(vars(base)[name])
    return slots


def _may_reach_pipe(value: Any, seen: dict[int, Any], barren: dict[int, Any]) -> bool:
    """Search `value` in bulk and in any order. If it leads to no pipe, add it and what it holds to `barren`."""
    visited: dict[int, Any] = {}
    pending = [[value]]
    while pending:
        level = pending.pop()
        for start in range(0, len(level), _CHUNK_SIZE):
            end = start + _CHUNK_SIZE
            chunk = level[start:end]
            classes = set(map(type, chunk))
            kinds = {cls: _kind(cls) for cls in classes - _SCALARS if _kind(cls) != _LEAF}
            if _PIPE in kinds.values():
                return True
            if not kinds:
                continue
            if len(kinds) < len(classes):
                chunk = _of_types(chunk, kinds)
            if _CONTAINERS.issuperset(kinds) and _are_plain_rows(chunk):
                continue
            fresh = dict(zip(map(id, chunk), chunk))  # noqa: B905
            for key in (fresh.keys() & visited.keys()) | (fresh.keys() & barren.keys()):
                del fresh[key]
            # The caller enters only what may lead to a pipe.
            if not fresh.keys().isdisjoint(seen.keys()):
                return True
            visited.update(fresh)
            pending.append(_referents(list(fresh.values())))
            if _ARRAY in kinds.values():
                # The collector does not see into arrays.
                pending.extend(_array_items(part) for part in fresh.values() if kinds.get(type(part)) == _ARRAY)
    barren.update(visited)
    return False


def _are_plain_rows(containers: list[Any]) -> bool:
    """Whether these built-in containers are small and hold only scalars and more of their like, as table rows do."""
    # `gc.is_tracked` would be quicker, but it is false for a dict or tuple that holds an array of pipes.
    budget = _ROW_SIZE * len(containers)
    for _ in range(_ROW_DEPTH):
        budget -= sum(map(len, containers))
        if budget < 0:
            break
        values = _referents(containers)
        if _SCALARS.issuperset(map(type, values)):
            return True
        if not _PLAIN.issuperset(map(type, values)):
            break
        containers = _of_types(values, _CONTAINERS)
    return False


class _Probe:
    def __init__(self) -> None:
        self.attribute = _Probe


# Early releases of Python 3.13 do not show the collector the values in an instance's `__dict__`.
_PROBE = _Probe()
_HIDES_ATTRIBUTES = _Probe not in gc.get_referents(vars(_PROBE))


def _referents(objects: list[Any]) -> list[Any]:
    if not _HIDES_ATTRIBUTES:
        return gc.get_referents(*objects)
    others = _of_types(objects, set(map(type, objects)) - {dict})
    return gc.get_referents(*others, *map(dict.copy, _of_types(objects, {dict})))


def _of_types(objects: list[Any], classes: Collection[type]) -> list[Any]:
    return list(itertools.compress(objects, map(classes.__contains__, map(type, objects))))
