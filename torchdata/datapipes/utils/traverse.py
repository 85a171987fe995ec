"""Finds the graph of a DataPipe without serializing it.

The walk follows the references that pickle would follow, in pickle's order, but writes no bytes and skips whatever
cannot be pickled. Data is first searched in bulk, and is asked for its pickled state only if a pipe may be behind it.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import copyreg
import functools
import gc
import itertools
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Dict, Tuple, Union

from torch.utils.data.datapipes.datapipe import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.combinatorics import ShufflerIterDataPipe
from torch.utils.data.datapipes.map.combinatorics import ShufflerIterDataPipe as IndexShuffler
from torch.utils.data.datapipes.utils.common import StreamWrapper

__all__ = ["DataPipe", "DataPipeGraph", "traverse_dps"]

DataPipe = Union[IterDataPipe, MapDataPipe]
DataPipeGraph = Dict[int, Tuple[DataPipe, "DataPipeGraph"]]

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
# These pickle by name or not at all, except for a stream, which may read its whole file to do so.
_LEAVES = (type, types.ModuleType, types.GeneratorType, types.FrameType, StreamWrapper)
# torch's shufflers put these in their state. Its other pipes leave their buffers out.
_BUFFERS = {ShufflerIterDataPipe: ("_buffer",), IndexShuffler: ("indices", "_shuffled_indices")}
# These methods run pickle or dill, so the attributes that they save are read instead.
_SAVED_ATTRIBUTES = {
    "_DataPipeSerializationWrapper.__getstate__": ("_datapipe",),
    "IterToMapConverterMapDataPipe.__getstate__": ("datapipe", "key_value_fn", "_map"),
    "ParquetDFLoaderIterDataPipe.__getstate__": ("source_dp",),
}
_MIN_CHUNK, _MAX_CHUNK = 64, 1024  # How many values of a list are searched together.
# A bulk search has limits, because it also reads data that an object leaves out of its pickled state.
_SEARCH_DEPTH, _SEARCH_SIZE, _SEARCH_SIZE_PER_VALUE = 16, 4096, 512
_MAX_NESTING = 10_000  # Far deeper than pickle can go.
_cache_by_type: Any = functools.lru_cache(maxsize=1024)


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """Return the graph that ends in `datapipe`, as `{id(pipe): (pipe, graph of its inputs)}`.

    A pipe's inputs are the pipes in its state, directly or at any depth inside a collection, in the order in which
    pickling would meet them. Files, locks and generators are skipped, and a shuffle buffer is never read. An edge that
    would close a cycle is dropped. A pipe that feeds several others is listed under each, with one dict of inputs.

    >>> from torch.utils.data.datapipes.iter import IterableWrapper
    >>> source = IterableWrapper(range(3))
    >>> shuffled = source.shuffle()
    >>> traverse_dps(shuffled) == {id(shuffled): (shuffled, {id(source): (source, {})})}
    True
    """
    if _kind(type(datapipe)) != "pipe":
        raise RuntimeError(f"Expected `IterDataPipe` or `MapDataPipe` as `datapipe`, but got {type(datapipe)}.")
    graph: DataPipeGraph = {}
    inputs_of: dict[int, DataPipeGraph] = {}
    pipeless: dict[int, Any] = {}
    # The path from the output to the pipe being read: for each id, the inputs so far and those still to add.
    path: dict[int, tuple[DataPipeGraph, Iterator[DataPipe]]] = {0: (graph, iter([datapipe]))}
    while path:
        inputs, pending = next(reversed(path.values()))
        pipe = next(pending, None)
        if pipe is None:
            path.popitem()
        elif id(pipe) not in path:
            if id(pipe) not in inputs_of:
                path[id(pipe)] = inputs_of.setdefault(id(pipe), {}), iter(_Scan(pipe, pipeless).run())
            inputs[id(pipe)] = pipe, inputs_of[id(pipe)]
    return graph


class _Scan:
    """Finds the direct inputs of one pipe. Its tables hold the objects themselves, so that no id is reused."""

    def __init__(self, pipe: DataPipe, pipeless: dict[int, Any]) -> None:
        self.pipe = pipe
        self.found: list[DataPipe] = []
        self.seen: dict[int, Any] = {id(pipe): pipe}  # Like pickle's memo.
        self.pipeless = pipeless  # Data that leads to no pipe. The scans of one walk share this table.
        self.hits = 0  # How often a pipe or a seen object was met. Data that adds no hit is pipeless.

    def run(self) -> list[DataPipe]:
        stack = [self.candidates(self.state())]
        entered: dict[int, Iterator[Any]] = {}
        endless: set[type] = set()  # Types whose pickled state makes new objects for ever.
        while stack:
            value = next(stack[-1], None)
            cls = type(value)
            if value is None:
                stack.pop()
            elif _kind(cls) == "pipe":
                self.add(value)
            elif cls in endless or (cls not in _CONTAINERS and len(stack) > _MAX_NESTING):
                endless.add(cls)
            else:
                # At a cycle back to an object that is not in the memo yet, pickle goes on with its next part.
                self.hits += id(value) in entered
                stack.append(entered.setdefault(id(value), self.enter(value)))
        return self.found

    def add(self, pipe: DataPipe) -> None:
        self.found.append(pipe)
        self.seen[id(pipe)] = pipe
        self.hits += 1

    def intercept(self, pipe: DataPipe) -> Any:
        """A pipe that a `__getstate__` pickles or copies is an input too. A stub takes its place."""
        if pipe is self.pipe:
            raise NotImplementedError  # Tells torch to reduce the pipe as usual.
        self.add(pipe)
        return str, ()

    def state(self) -> list[Any]:
        """The values that pickle would save for the pipe, under the filter of the pickling walk."""
        pipe, cls = self.pipe, type(self.pipe)
        for base in _BUFFERS.keys() & cls.__mro__:
            self.pipeless.update((id(buffer), buffer) for buffer in map(vars(pipe).get, _BUFFERS[base]))
        saved = _SAVED_ATTRIBUTES.get(getattr(cls.__getstate__, "__qualname__", ""))
        if saved:
            return [vars(pipe).get(name) for name in saved]
        # A `__getstate__` that needs an attribute which the filter drops gets a second try with all of them.
        for getstate_hook in _filter_state, copy.copy:
            with contextlib.suppress(Exception):
                arguments, contents = self.reduce(pipe, getstate_hook)
                state = contents.pop()
                values = arguments + contents + (_items(state) if type(state) in _CONTAINERS else [state])
                return values if getstate_hook is _filter_state else _filter_state(values)
        return _items(_filter_state(vars(pipe)))

    def enter(self, value: Any) -> Iterator[Any]:
        """The candidates among what pickle would save for `value`: none if it cannot be pickled."""
        hits = self.hits
        try:
            arguments, contents = self.reduce(value, _filter_state)
        except Exception:
            arguments, contents = [], []
        yield from self.candidates(arguments)
        self.seen[id(value)] = value
        yield from self.candidates(contents)
        if hits == self.hits:
            self.pipeless[id(value)] = self.seen.pop(id(value))

    def reduce(self, value: Any, getstate_hook: Any) -> tuple[list[Any], list[Any]]:
        """What pickle saves before it puts `value` in its memo, and what it saves after."""
        if type(value) in _CONTAINERS:
            return (_items(value), []) if type(value) in (tuple, frozenset) else ([], _items(value))
        reduced = _Hook.call(_reduce_ex, value, getstate_hook=getstate_hook, reduce_ex_hook=self.intercept)
        if isinstance(reduced, str):  # Saved by name.
            return [], [None]
        function, arguments, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        try:
            contents = [*(items or ()), *itertools.chain.from_iterable(pairs or ())]
        except (RuntimeError, KeyError):  # Another thread is changing the container.
            contents = gc.get_referents(value)
        return [function, *arguments], [*contents, setter, state]

    def candidates(self, values: list[Any]) -> Iterator[Any]:
        """Those of `values` that are pipes or may lead to one."""
        for start in range(0, len(values), _MAX_CHUNK):
            end = start + _MAX_CHUNK
            if len(values) < _MIN_CHUNK or self.search(values[start:end]):
                for value in values[start:end]:
                    kind = _kind(type(value))
                    if kind == "pipe" or (kind not in ("leaf", "function") and self.search([value])):
                        yield value

    def search(self, level: list[Any]) -> bool:
        """Whether a new pipe may be behind these objects. Reads them level by level and runs none of their code."""
        budget, met_seen = _SEARCH_SIZE + _SEARCH_SIZE_PER_VALUE * len(level), False
        visited: dict[int, Any] = {}
        for _ in range(_SEARCH_DEPTH):
            groups, level = _by_kind(level), []
            for kind, objects in groups.items():
                if kind in _CONTAINERS and len(objects) >= _MIN_CHUNK and _are_small_and_flat(kind, objects):
                    continue  # Such rows are cheaper to read again than to remember.
                fresh = dict(zip(map(id, objects), objects))
                met_seen = met_seen or not fresh.keys().isdisjoint(self.seen.keys())
                for known in visited, self.pipeless, self.seen:
                    for key in fresh.keys() & known.keys():
                        del fresh[key]
                visited.update(fresh)
                objects = list(fresh.values())
                budget -= _size(kind, objects)
                if budget < 0 or (objects and kind in ("pipe", "proxy")):
                    return True
                level += _referents(kind, objects)
            if not level:
                self.hits += met_seen
                (self.seen if met_seen else self.pipeless).update(visited)
                return False
        return True


@_cache_by_type
def _kind(cls: type) -> Any:
    """How to search an instance of `cls`: as one of `_CONTAINERS`, or in the way that a string names."""
    # By the MRO, because the subclass check of a pipe's abstract base asks every pipe class in the process.
    if IterDataPipe in cls.__mro__ or MapDataPipe in cls.__mro__:
        return "pipe"
    if cls in _SCALARS or issubclass(cls, _LEAVES):
        return "leaf"
    numpy = sys.modules.get("numpy")
    kinds = {
        "function": types.FunctionType,
        "reference": weakref.ref,
        "proxy": weakref.ProxyTypes,
        "array": (numpy.ndarray, numpy.void) if numpy else (),
        **{container: container for container in _CONTAINERS},
    }
    return next((kind for kind, bases in kinds.items() if issubclass(cls, bases)), "object")


def _by_kind(objects: list[Any]) -> dict[Any, list[Any]]:
    """The objects that are not leaves, grouped without running Python code for each."""
    classes = list(map(type, objects))
    is_uniform = classes[:1] * len(classes) == classes  # Quicker than making a set, and usual in a table.
    kinds = {cls: _kind(cls) for cls in set(classes[:1] if is_uniform else classes)}
    groups = {}
    for kind in set(kinds.values()) - {"leaf"}:
        wanted = {cls for cls in kinds if kinds[cls] == kind}
        chosen = map(wanted.__contains__, classes)
        groups[kind] = objects if len(wanted) == len(kinds) else list(itertools.compress(objects, chosen))
    return groups


def _are_small_and_flat(kind: type, rows: list[Any]) -> bool:
    return _size(kind, rows) <= 64 * len(rows) and _SCALARS.issuperset(map(type, _referents(kind, rows)))


def _size(kind: Any, objects: list[Any]) -> int:
    if kind == "array":
        return sum(array.size for array in _object_arrays(objects))
    return sum(map(kind.__len__, objects)) if kind in _CONTAINERS else len(objects)


def _referents(kind: Any, objects: list[Any]) -> list[Any]:
    """All that `objects` hold: what the garbage collector sees, and what it does not."""
    if kind == "function":  # Without its globals, which lead everywhere.
        return [function.__closure__ for function in objects]
    referents = gc.get_referents(*objects)
    if kind == "reference":
        referents += map(weakref.ref.__call__, objects)
    elif kind == "array":
        referents += itertools.chain.from_iterable(array.ravel().tolist() for array in _object_arrays(objects))
    elif kind is dict and (3, 13) <= sys.version_info < (3, 14):  # The values of a `__dict__` can be hidden there.
        referents += itertools.chain.from_iterable(map(dict.values, objects))
    return referents


def _object_arrays(arrays: list[Any]) -> list[Any]:
    return [array for array in map(sys.modules["numpy"].asarray, arrays) if array.dtype.hasobject]


def _items(container: Any) -> list[Any]:
    # Copying is one C call, during which no other thread can change the container.
    return list(itertools.chain.from_iterable(container.copy().items()) if type(container) is dict else container)


def _filter_state(state: Any) -> Any:
    """Keep the pipes and collections at the top of a state, as the pickling walk does."""
    if isinstance(state, dict):
        return {name: value for name, value in dict(state).items() if _is_kept(value)}
    if isinstance(state, (list, tuple)):
        return list(filter(_is_kept, state))
    return state if _is_kept(state) else None


def _is_kept(value: Any) -> bool:
    try:
        return _kind(value.__class__) == "pipe" or isinstance(value, Collection)
    except Exception:  # A proxy that has no target.
        return False


def _reduce_ex(value: Any) -> Any:
    cls = type(value)
    if cls in copyreg.dispatch_table:
        return copyreg.dispatch_table[cls](value)
    # torch's own method would report the pipe to any pickling walk that another thread is running.
    if cls.__reduce_ex__ in (IterDataPipe.__reduce_ex__, MapDataPipe.__reduce_ex__):
        return object.__reduce_ex__(value, pickle.DEFAULT_PROTOCOL)
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Hook:
    """Takes the place of a hook on torch's pipe classes, and reads as None except in a thread that is in `call`.

    It stays in place afterwards, because removing it would race with the walks of other threads.
    """

    local = threading.local()

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(self.local, "hooks", {}).get(self.name)

    @staticmethod
    def call(function: Any, value: Any, **hooks: Any) -> Any:
        outer, _Hook.local.hooks = getattr(_Hook.local, "hooks", {}), hooks
        try:
            for cls, name in itertools.product((IterDataPipe, MapDataPipe), hooks):
                if getattr(cls, name) is None:
                    setattr(cls, name, _Hook(name))
            result = function(value)
            cleared = IterDataPipe.getstate_hook is None  # By a pickling walk in another thread.
            return _Hook.call(function, value, **hooks) if cleared else result
        finally:
            _Hook.local.hooks = outer
