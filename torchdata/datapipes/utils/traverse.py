"""Finds the graph of a DataPipe without serializing it.

The walk follows the references that pickle would follow, in pickle's order, but writes no bytes and skips whatever
cannot be pickled. Data is first searched in bulk, and is read object by object only on the way to a pipe.
"""

import collections
import contextlib
import copy
import functools
import gc
import io
import itertools
import math
import operator
import pickle
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import cloudpickle
from torch.utils.data.datapipes.datapipe import IterDataPipe, MapDataPipe, _DataPipeSerializationWrapper
from torch.utils.data.datapipes.iter.combinatorics import ShufflerIterDataPipe
from torch.utils.data.datapipes.map.combinatorics import ShufflerIterDataPipe as IndexShuffler
from torch.utils.data.datapipes.utils.common import StreamWrapper

__all__ = ["DataPipe", "DataPipeGraph", "traverse_dps"]

# These public names are the same objects of `typing` as in torchdata 0.9.0.
DataPipe = typing.Union[IterDataPipe, MapDataPipe]  # noqa: UP007
DataPipeGraph = typing.Dict[int, tuple[DataPipe, "DataPipeGraph"]]  # noqa: UP006

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Most of a pipe's attributes have these types, and `isinstance` is slow to say that they are no collections.
_DROPPED = frozenset({type(None), bool, int, float, types.FunctionType})
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
# These pickle by name or not at all, except for files, which may be read whole to do so.
_LEAVES = (types.ModuleType, types.GeneratorType, types.FrameType, io.TextIOWrapper, StreamWrapper)
# copyreg's reducers, and cloudpickle's for dict views, cells and the like.
_REDUCERS = cloudpickle.CloudPickler.dispatch_table
# torch's shufflers put these in their state. Its other pipes leave their buffers out.
_BUFFERS = {ShufflerIterDataPipe: ("_buffer",), IndexShuffler: ("indices", "_shuffled_indices")}
# How many values a search reads behind objects that choose their own state, before it asks them for that state.
_BUDGET, _BUDGET_PER_OBJECT = 4096, 64
_BATCH = 256  # How many objects are read or asked at a time.
_SHALLOW = 16  # The way to a pipe that is nested deeper is searched only once, or time would grow as depth squared.
# The reference count of an object that one container holds, seen through a list that holds it too.
_ONE_OWNER = next(map(sys.getrefcount, gc.get_referents(_owner := [[0]])))
_cache_by_type: Any = functools.lru_cache(maxsize=1024)
_flatten = itertools.chain.from_iterable


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """Return the graph that ends in `datapipe`, as `{id(pipe): (pipe, graph of its inputs)}`.

    A pipe's inputs are the pipes in its state, directly or at any depth inside a collection, in the order in which
    pickling would meet them. Closures and dict views there are followed. Files, locks and generators are skipped, and
    a shuffle buffer is never read. An edge that would close a cycle is dropped. A pipe that feeds several others is
    listed under each, with one dict of inputs.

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
        self.seen: dict[int, Any] = {id(pipe): pipe}  # Like pickle's memo.
        self.pipeless = pipeless  # Data that leads to no pipe. The scans of one walk share this table.
        self.asked: set[type] = set()  # Classes whose instances are searched through their pickled state.
        self.met_seen = False  # Whether the latest search stopped at an object in `seen`.

    def run(self) -> list[DataPipe]:
        found = []
        stack = [self.candidates(self.state(), 0)]
        entered: dict[int, Iterator[Any]] = {}
        while stack:
            value, depth = next(stack[-1], (None, 0))
            if value is None:
                stack.pop()
            elif _kind(type(value)) == "pipe":
                found.append(value)
                self.seen[id(value)] = value
            else:
                # At a cycle back to an object that is not in the memo yet, pickle goes on with its next part.
                stack.append(entered.setdefault(id(value), self.enter(value, depth - 1)))
        return found

    def state(self) -> list[Any]:
        """The values that pickle would save for the pipe, under the filter of torch's walk."""
        pipe, cls = self.pipe, type(self.pipe)
        for base in _BUFFERS.keys() & cls.__mro__:
            self.pipeless.update((id(buffer), buffer) for buffer in map(vars(pipe).get, _BUFFERS[base]))
        if cls.__getstate__ is _DataPipeSerializationWrapper.__getstate__:  # That method runs pickle.
            return [pipe._datapipe]
        # A `__getstate__` that needs an attribute which the filter drops gets a second try with all of them.
        for getstate_hook in _filter_state, copy.copy:
            with contextlib.suppress(Exception):
                pickled, (arguments, contents) = self.hooked(_saved_parts, pipe, getstate_hook)
                state = contents.pop()
                values = pickled + arguments + contents + (_items(state) if type(state) in _CONTAINERS else [state])
                return values if getstate_hook is _filter_state else _filter_state(values)
        return _items(_filter_state(vars(pipe)))

    def hooked(self, function: Callable[[Any], Any], value: Any, getstate_hook: Any) -> tuple[list[Any], Any]:
        """Call `function(value)` under torch's hooks. Returns the pipes that it pickled or copied, and its result."""
        pickled = []

        def stub(pipe: DataPipe) -> Any:
            if pipe is self.pipe:
                raise NotImplementedError  # Tells torch to reduce the pipe as usual.
            pickled.append(pipe)
            return str, ()

        return pickled, _Hook.call(function, value, getstate_hook=getstate_hook, reduce_ex_hook=stub)

    def enter(self, value: Any, depth: int) -> Iterator[tuple[Any, int]]:
        """The `candidates` among what pickle would save for `value`: none if it cannot be pickled."""
        try:
            pickled, (arguments, contents) = self.hooked(_saved_parts, value, _filter_state)
        except Exception:
            pickled, arguments, contents = [], [], []
        yield from self.candidates(pickled + arguments, depth)
        self.seen[id(value)] = value
        yield from self.candidates(contents, depth)

    def candidates(self, values: list[Any], depth: int) -> Iterator[tuple[Any, int]]:
        """Those of `values` that are new pipes or may lead to one, each with the depth of that pipe.

        `depth` is that of a pipe known to be behind one of them. A long list is narrowed down in 16 parts.
        """
        if len(values) < 16:
            values = [value for value in values if type(value) not in _SCALARS]
        step = len(values) // 16 + 1
        for start in range(0, len(values), step):
            part = values[start : start + step]
            if len(part) > 1:
                yield from self.candidates(part, depth) if depth > _SHALLOW or self.search(part) else ()
            elif not self.is_new(part[0]):
                continue
            elif _kind(type(part[0])) == "pipe" or depth > _SHALLOW:
                yield part[0], depth
            elif reached := self.search(part):
                yield part[0], reached

    def is_new(self, value: Any) -> bool:
        if (kind := _kind(type(value))) == "leaf" or id(value) in self.seen or id(value) in self.pipeless:
            return False
        # The state of each pipe names its class. A search would take longer to find that it is saved by name.
        return kind != "definition" or getattr(sys.modules.get(value.__module__), value.__qualname__, None) is not value

    def search(self, values: list[Any]) -> int:
        """The depth at which a new pipe may be behind `values`, or 0 if there is none."""
        mark, self.met_seen = len(self.pipeless), False
        depth = self.read(values, depth=1)
        if depth:
            self.take_back(mark)
        elif self.met_seen:  # They lead only to what this scan has read, but another pipe's scan must read them.
            self.seen.update(self.take_back(mark))
        return depth

    def read(self, level: list[Any], depth: int, budget: float = math.inf) -> int:
        """Read objects level by level, adding them to `pipeless`. Returns 0 if there is no new pipe behind them.

        Otherwise, or if there are over `budget` values to read, returns the depth reached.
        """
        while level:
            groups, level = _by_kind(level), []
            for kind, objects in groups.items():
                objects = self.visit(kind, objects)
                budget -= _size(kind, objects) if budget < math.inf else 0
                if budget < 0 or (objects and kind in ("pipe", "proxy")):
                    return depth
                if isinstance(kind, str) or kind in _CONTAINERS or budget < math.inf:
                    level += _referents(kind, objects)
                elif reached := self.read_selective(kind, objects, depth):
                    return reached
            depth += 1
        return 0

    def read_selective(self, cls: type, objects: list[Any], depth: int) -> int:
        """`read` for instances of a class that chooses its own pickled state.

        Asking for that state may be slow, as it is for an image, so what they hold is read first. But they may hold a
        large index or a pipe, and leave it out of their state. Then only asking can tell.
        """
        if cls not in self.asked:
            mark, budget = len(self.pipeless), _BUDGET + _BUDGET_PER_OBJECT * len(objects)
            if not self.read(_referents(_plain_kind(cls), objects), depth + 1, budget):
                return 0
            self.take_back(mark)
            self.asked.add(cls)
        for start in range(0, len(objects), _BATCH):
            try:
                pickled, saved = self.hooked(_saved_in_bulk, objects[start : start + _BATCH], _filter_state)
            except RecursionError:  # The state never ends, so reading it one by one would not end either.
                raise
            except Exception:  # One of them cannot be pickled, so they must be read one by one.
                return depth
            if reached := self.read(pickled + saved, depth + 1):
                return reached
        return 0

    def visit(self, kind: Any, objects: list[Any]) -> list[Any]:
        """Those of `objects` that are new, once each. They count as pipeless unless `take_back` says otherwise."""
        private = []
        if kind in (dict, list, tuple):
            # A container with one owner is met only through that owner. Remembering it would triple the time.
            if max(map(sys.getrefcount, objects)) <= _ONE_OWNER:
                return objects
            if _size(kind, objects) <= 16 * len(objects) and not _referents(kind, objects):
                return []  # Short rows of scalars are also quicker to read again than to remember.
            counts = list(map(sys.getrefcount, objects))
            private = list(itertools.compress(objects, map(_ONE_OWNER.__ge__, counts)))
            objects = list(itertools.compress(objects, map(_ONE_OWNER.__lt__, counts)))
        fresh = dict(zip(map(id, objects), objects, strict=True))
        seen = fresh.keys() & self.seen.keys()
        self.met_seen |= bool(seen)
        for key in seen | (fresh.keys() & self.pipeless.keys()):
            del fresh[key]
        self.pipeless.update(fresh)
        return [*private, *fresh.values()]

    def take_back(self, mark: int) -> dict[int, Any]:
        """Remove and return what has been added to `pipeless` since it had `mark` entries."""
        return dict(itertools.islice(iter(self.pipeless.popitem, None), len(self.pipeless) - mark))


@_cache_by_type
def _kind(cls: type) -> Any:
    """`_plain_kind(cls)`, or `cls` itself if Python code chooses the pickled state of its instances."""
    kind = _plain_kind(cls)
    methods = [getattr(cls, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")]
    is_selective = cls in _REDUCERS or types.FunctionType in map(type, methods)
    return cls if is_selective and kind in ("object", *_CONTAINERS) else kind


def _plain_kind(cls: type) -> Any:
    """How to read what an instance of `cls` holds: as one of `_CONTAINERS`, or in the way that a string names."""
    # By the MRO, because the subclass check of a pipe's abstract base asks every pipe class in the process.
    if IterDataPipe in cls.__mro__ or MapDataPipe in cls.__mro__:
        return "pipe"
    if cls in _SCALARS or issubclass(cls, _LEAVES):
        return "leaf"
    numpy = sys.modules.get("numpy")
    kinds = {
        "definition": (types.FunctionType, type),
        "reference": weakref.ref,
        "proxy": weakref.ProxyTypes,
        "array": (numpy.ndarray, numpy.void) if numpy else (),
        **{container: container for container in _CONTAINERS},
    }
    return next((kind for kind, bases in kinds.items() if issubclass(cls, bases)), "object")


def _by_kind(objects: list[Any]) -> dict[Any, list[Any]]:
    """The objects that are not leaves, grouped without running Python code for each. Pipes come first."""
    classes = list(map(type, objects))
    is_uniform = classes.count(classes[0]) == len(classes)  # Quicker than making a set, and usual in a table.
    kinds = {cls: _kind(cls) for cls in set(classes[:1] if is_uniform else classes)}
    groups = {}
    for kind in sorted(set(kinds.values()) - {"leaf"}, key=lambda kind: kind != "pipe"):
        wanted = {cls for cls in kinds if kinds[cls] == kind}
        chosen = map(wanted.__contains__, classes)
        groups[kind] = objects if len(wanted) == len(kinds) else list(itertools.compress(objects, chosen))
    return groups


def _size(kind: Any, objects: list[Any]) -> int:
    if kind == "array":
        return sum(array.size for array in _object_arrays(objects))
    return sum(map(kind.__len__, objects)) if kind in _CONTAINERS else len(objects)


def _referents(kind: Any, objects: list[Any]) -> list[Any]:
    """What `objects` hold, also where the garbage collector does not see it. Scalars may be left out."""
    if kind == "definition":
        return list(map(_reduce_definition, objects))
    referents = []
    for start in range(0, len(objects), _BATCH):
        batch = objects[start : start + _BATCH]
        held = gc.get_referents(*batch)
        if kind == "reference":
            held += map(weakref.ref.__call__, batch)
        elif kind == "array":
            held += _flatten(array.ravel().tolist() for array in _object_arrays(batch))
        elif kind is dict and (3, 13) <= sys.version_info < (3, 14):  # The values of a `__dict__` can be hidden there.
            held += _flatten(map(dict.values, batch))
        if not _SCALARS.issuperset(map(type, held)):
            referents += held
    return referents


def _object_arrays(arrays: list[Any]) -> list[Any]:
    return [array for array in map(sys.modules["numpy"].asarray, arrays) if array.dtype.hasobject]


def _reduce_definition(definition: Any) -> Any:
    """For a lambda, a local function or a local class, a reduce value with all that it refers to. Otherwise a name."""
    name = definition.__qualname__
    # cloudpickle would also save by value what a script defines at its top level, which pickle saves by name.
    if definition.__module__ == "__main__" and "<" not in name and name.split(".")[0] in vars(sys.modules["__main__"]):
        return name
    try:
        reduced = cloudpickle.CloudPickler(io.BytesIO()).reducer_override(definition)
    except Exception:  # It cannot be pickled, so it is a leaf.
        return name
    return name if reduced is NotImplemented else reduced


def _saved_parts(value: Any) -> tuple[list[Any], list[Any]]:
    """What pickle saves before it puts `value` in its memo, and what it saves after."""
    cls = type(value)
    if cls in _CONTAINERS:
        return (_items(value), []) if cls in (tuple, frozenset) else ([], _items(value))
    reduced = _reducer(cls)(value)
    if isinstance(reduced, str):  # Saved by name.
        return [], [None]
    function, arguments, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
    try:
        contents = [*(items or ()), *_flatten(pairs or ())]
    except (RuntimeError, KeyError):  # Another thread is changing the container.
        contents = gc.get_referents(value)
    return [function, *arguments], [*contents, setter, state]


def _saved_in_bulk(objects: list[Any]) -> list[Any]:
    """All the `_saved_parts` of these instances of one class, in no order."""
    columns = [*itertools.zip_longest(*map(_reducer(type(objects[0])), objects)), (), (), (), (), (), ()]
    functions, arguments, states, items, pairs, setters = columns[:6]
    return [*functions, *states, *setters, *_flatten(filter(None, arguments + items + pairs))]


def _reducer(cls: type) -> Callable[[Any], Any]:
    if _kind(cls) == "definition":
        return _reduce_definition
    if cls in _REDUCERS:
        return _REDUCERS[cls]
    # torch's own method would report the pipe to any pickling walk that another thread is running.
    if cls.__reduce_ex__ in (IterDataPipe.__reduce_ex__, MapDataPipe.__reduce_ex__):
        return lambda pipe: object.__reduce_ex__(pipe, pickle.DEFAULT_PROTOCOL)
    return operator.methodcaller("__reduce_ex__", pickle.DEFAULT_PROTOCOL)


def _items(container: Any) -> list[Any]:
    # Copying is one C call, during which no other thread can change the container.
    return list(_flatten(container.copy().items()) if type(container) is dict else container)


def _filter_state(state: Any) -> Any:
    """Keep the pipes and collections at the top of a state, as torch's walk does."""
    if isinstance(state, dict):
        return {name: value for name, value in dict(state).items() if type(value) not in _DROPPED and _is_kept(value)}
    if isinstance(state, (list, tuple)):
        return list(filter(_is_kept, state))
    return state if _is_kept(state) else None


def _is_kept(value: Any) -> bool:
    try:
        return _kind(value.__class__) == "pipe" or isinstance(value, Collection)
    except Exception:  # A proxy that has no target.
        return False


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
