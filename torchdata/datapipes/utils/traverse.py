"""Finds the graph of a DataPipe by reading attributes. Nothing is serialized and no global hook is set.

This file is also copied into other projects, so it needs only torch 2.0+ and the standard library of Python 3.8+.
"""

from __future__ import annotations

import collections
import functools
import gc
import io
import itertools
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Dict, Tuple, Union  # noqa: UP035

import torch
from torch.utils.data.datapipes.datapipe import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.combinatorics import ShufflerIterDataPipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

__all__ = ["DataPipe", "DataPipeGraph", "traverse_dps"]

DataPipe = Union[IterDataPipe, MapDataPipe]  # noqa: UP007
DataPipeGraph = Dict[int, Tuple[DataPipe, "DataPipeGraph"]]  # noqa: UP006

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
    StreamWrapper,
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_ITERATORS = (type(iter([])), type(iter(())), type(reversed([])), reversed)
# From this size on, it pays to ask in bulk whether a collection holds any pipe before reading it item by item.
_BULK_SIZE = 32
# Objects per bulk step: few enough to stay in the processor's cache.
_CHUNK_SIZE = 1024


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """Return the graph that ends in `datapipe`, as `{id(pipe): (pipe, graph of its inputs)}`.

    A pipe's inputs are the pipes in its attributes, directly or at any depth inside a collection, in the order in
    which pickling would meet them. Files, locks, generators and the items in a shuffle buffer are never inputs.
    An edge that would close a cycle is dropped. A pipe that feeds several others is listed under each, with one
    shared dict of inputs.
    """
    if not isinstance(datapipe, (IterDataPipe, MapDataPipe)):
        raise RuntimeError(f"traverse_dps needs an `IterDataPipe` or a `MapDataPipe`, but got {type(datapipe)}.")
    root: DataPipeGraph = {}
    inputs_of = {id(datapipe): root}
    ancestors = {id(datapipe)}
    stack = [(id(datapipe), root, iter(_inputs(datapipe)))]
    while stack:
        pipe_id, inputs, pending = stack[-1]
        for pipe in pending:
            key = id(pipe)
            if key in ancestors:
                continue
            if key in inputs_of:
                inputs[key] = (pipe, inputs_of[key])
                continue
            inputs_of[key] = further = {}
            inputs[key] = (pipe, further)
            ancestors.add(key)
            stack.append((key, further, iter(_inputs(pipe))))
            break
        else:
            ancestors.remove(pipe_id)
            stack.pop()
    return {id(datapipe): (datapipe, root)}


@functools.lru_cache(maxsize=1024)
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


def _inputs(pipe: DataPipe) -> list[DataPipe]:
    """The pipes that `pipe` holds, depth first. One may be listed twice."""
    values, filtered = _state(pipe)
    found = []
    # Holds the objects too, so that no id is used again meanwhile.
    seen: dict[int, Any] = {}
    for value in values:
        if type(value) in _SCALARS:
            continue
        kind = _kind(type(value))  # type: ignore[arg-type]
        if kind == _PIPE:
            found.append(value)
        elif kind != _LEAF and not (filtered and kind == _HOLDER):
            found.extend(_pipes_inside(value, seen))
    return found


def _state(pipe: Any) -> tuple[Iterable[Any], bool]:
    """The top-level values of a pipe's state, and whether only pipes and collections count among them."""
    getstate = type(pipe).__getstate__
    if getstate is IterDataPipe.__getstate__ or getstate is MapDataPipe.__getstate__:
        return list(vars(pipe).values()), True
    if getstate is ShufflerIterDataPipe.__getstate__:
        # The rest of its state is numbers and the buffer, which holds items.
        return [pipe.datapipe], True
    if getattr(getstate, "__qualname__", "") == "_DataPipeSerializationWrapper.__getstate__":
        # This one pickles the pipe that it wraps.
        return [pipe._datapipe], True
    try:
        state = pipe.__getstate__()
    except Exception:
        return list(vars(pipe).values()), True
    if isinstance(state, dict):
        values = list(state.values())
    else:
        values = list(state) if isinstance(state, (list, tuple)) else [state]
    # A subclass that passes its Shuffler's state on must not bring the buffer back.
    if isinstance(pipe, ShufflerIterDataPipe):
        buffer = vars(pipe).get("_buffer")
        values = [value for value in values if value is not buffer]
    return values, (getattr(getstate, "__module__", None) or "").partition(".")[0] in ("torch", "torchdata")


def _pipes_inside(value: Any, seen: dict[int, Any]) -> Iterator[DataPipe]:
    stack = [value]
    # After a bulk check has found a pipe, nested checks could go over the same objects once per level.
    checks_left = 8
    while stack:
        value = stack.pop()
        kind = _kind(type(value))  # type: ignore[arg-type]
        if kind == _PIPE:
            yield value
        elif kind != _LEAF and id(value) not in seen:
            seen[id(value)] = value
            parts = _parts(value, kind)
            if len(parts) >= _BULK_SIZE and checks_left:
                if not _may_reach_pipe(parts):
                    continue
                checks_left -= 1
            stack.extend(reversed(parts))


def _parts(value: Any, kind: int) -> list[Any]:
    """A copy of what `value` holds, read without running any of its own code."""
    cls = type(value)
    if cls in _SEQUENCES:
        return list(value)
    if cls is dict:
        return _keys_and_values(dict.copy(value).items())
    if kind == _ARRAY:
        return _array_items(value)
    if cls is types.MethodType or cls is types.BuiltinMethodType:
        return [value.__self__]
    if cls in _ITERATORS:
        return gc.get_referents(value)
    parts = _attributes(value)
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords, *parts]
    if issubclass(cls, dict):
        base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
        return _keys_and_values(list(base.items(value))) + parts
    for base in _SEQUENCES:
        if issubclass(cls, base):
            return [*base.__iter__(value), *parts]
    return parts


def _keys_and_values(items: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(items))


def _array_items(array: Any) -> list[Any]:
    plain = sys.modules["numpy"].asarray(array)
    return plain.ravel().tolist() if plain.dtype.hasobject else []


def _attributes(value: Any) -> list[Any]:
    try:
        parts = list(object.__getattribute__(value, "__dict__").values())
    except (AttributeError, TypeError):
        parts = []
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        try:
            parts.append(slot.__get__(value))
        except AttributeError:
            continue
    return parts


@functools.lru_cache(maxsize=1024)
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


def _may_reach_pipe(objects: list[Any]) -> bool:
    """False if no pipe can be reached from `objects`. Works a level at a time, with no Python code per object."""
    seen: set[int] = set()
    pending = [objects]
    # An id in `seen` stays valid only while its object lives.
    alive = []
    while pending:
        level = pending.pop()
        for start in range(0, len(level), _CHUNK_SIZE):
            chunk = level[start : start + _CHUNK_SIZE]
            classes = set(map(type, chunk))
            kinds = {cls: _kind(cls) for cls in classes - _SCALARS if _kind(cls) != _LEAF}
            if not kinds:
                continue
            if _PIPE in kinds.values():
                return True
            if len(kinds) < len(classes):
                chunk = list(itertools.compress(chunk, map(kinds.__contains__, map(type, chunk))))
            ids = set(map(id, chunk))
            if len(ids) < len(chunk) or not seen.isdisjoint(ids):
                chunk = list({id(part): part for part in chunk if id(part) not in seen}.values())
            seen |= ids
            alive.append(chunk)
            inner = gc.get_referents(*chunk)
            if _ARRAY in kinds.values():
                # The collector does not see into arrays.
                for part in chunk:
                    if kinds[type(part)] == _ARRAY:
                        inner += _array_items(part)
            if not _SCALARS.issuperset(map(type, inner)):
                pending.append(inner)
    return False
