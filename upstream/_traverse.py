"""Finds the graph of a DataPipe, even while its pipes hold things that cannot be pickled."""

import contextlib
import copyreg
import gc
import pickle
import sys
import types
import weakref
from collections import abc, deque
from typing import Any, Dict, Tuple, Union

from torch.utils.data.datapipes.datapipe import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.combinatorics import ShufflerIterDataPipe

DataPipe = Union[IterDataPipe, MapDataPipe]
DataPipeGraph = Dict[int, Tuple[DataPipe, "DataPipeGraph"]]

_PIPES = (IterDataPipe, MapDataPipe)
_STUB = (str, ())
_NOWHERE: Any = types.SimpleNamespace(write=id)
_PythonPickler: Any = getattr(sys.modules.get("dill"), "Pickler", pickle._Pickler)  # torch imports dill if it can.


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """Return the graph that ends in `datapipe`, as `{id(pipe): (pipe, graph of its inputs)}`."""
    if not isinstance(datapipe, _PIPES):
        raise RuntimeError(f"Expected `IterDataPipe` or `MapDataPipe` as `datapipe`, but got {type(datapipe)}.")
    return _graph([datapipe], path=set())


def _graph(pipes: Any, path: set) -> DataPipeGraph:
    return {id(dp): (dp, _graph(_Finder(dp).inputs(), path | {id(dp)})) for dp in pipes if id(dp) not in path}


def _pipes_and_collections(state: Any) -> Any:
    kept = (*_PIPES, abc.Collection)
    if isinstance(state, dict):
        return {name: value for name, value in state.copy().items() if isinstance(value, kept)}
    return [value for value in (state if isinstance(state, (list, tuple)) else [state]) if isinstance(value, kept)]


class _Finder(pickle.Pickler):
    """Pickles one pipe, discards the bytes, and notes the other pipes that it meets."""

    def __init__(self, pipe: DataPipe) -> None:
        super().__init__(_NOWHERE, 4)
        self.pipe, self.fallback, self.fell_back = pipe, _Fallback(_NOWHERE, 4), False
        self.found: Dict[int, DataPipe] = {}
        self.from_script: list = []
        # A pickler does not look inside what is in its memo, so the shuffle buffer is never read.
        buffer = pipe._buffer if isinstance(pipe, ShufflerIterDataPipe) else None
        self.memo = self.fallback.memo = {id(pipe): (0, pipe), id(buffer): (1, buffer)}

    def inputs(self) -> Any:
        with contextlib.ExitStack() as hooks:
            for cls in _PIPES:
                cls.set_getstate_hook(_pipes_and_collections)
                hooks.callback(cls.set_getstate_hook, None)
                cls.set_reduce_ex_hook(self.note)
                hooks.callback(cls.set_reduce_ex_hook, None)
            # The state of `to_map_datapipe` is its attributes, but asking for it would run dill.
            is_converter = type(self.pipe).__getstate__.__qualname__.startswith("IterToMapConverterMapDataPipe.")
            state = vars(self.pipe) if is_converter else self.pipe.__reduce_ex__(4)
            try:
                self.dump(state)
            except Exception:  # As when another thread changes a container.
                self.fallback.dump(state)
            if self.fell_back:  # dill also looks inside the functions and classes of `__main__`.
                self.fallback.dump(self.from_script)
        return self.found.values()

    def note(self, pipe: DataPipe) -> Any:
        """Takes the place of a pipe's `__reduce_ex__`, whether the reducer, dill or a `__getstate__` calls that."""
        if pipe is self.pipe:
            raise NotImplementedError  # Tells torch to reduce the pipe as usual.
        self.found[id(pipe)] = pipe
        return _STUB

    def reducer_override(self, obj: Any) -> Any:
        try:
            if isinstance(obj, (type, types.FunctionType)):
                pickle.dumps(obj)  # Fails unless it can be imported by name.
                self.from_script += [obj] if obj.__module__ == "__main__" else []
                return NotImplemented
            return NotImplemented if type(obj) in copyreg.dispatch_table else obj.__reduce_ex__(4)
        except Exception:  # An open file or a lock, but also a closure or a dict view, which may hold a pipe.
            self.fell_back = True
            self.fallback.dump(obj)
            return _STUB


class _Fallback(_PythonPickler):
    """A slower pickler, dill's if it is installed, that goes on after any object that it cannot save."""

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        try:
            super().save(obj, *args, **kwargs)
        except RecursionError:
            raise
        except Exception:
            self.memo[id(obj)] = len(self.memo), obj
            self.save(_contents(obj))


def _contents(obj: Any) -> Any:
    """What a changing container, a view or a closure holds. Anything else that cannot be pickled is a leaf."""
    if isinstance(obj, dict):
        return [*dict.keys(obj), *dict.values(obj)]
    if isinstance(obj, (set, deque, abc.MappingView)):
        return list(obj)
    if isinstance(obj, types.FunctionType):
        used = map(obj.__globals__.get, _names(obj.__code__))
        return [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, *used]
    if isinstance(obj, type):
        return [*obj.__bases__, *vars(obj).values()]
    if isinstance(obj, (types.CellType, types.MappingProxyType, staticmethod, classmethod, property)):
        return gc.get_referents(obj)
    return obj() if isinstance(obj, weakref.ref) else None


def _names(code: types.CodeType) -> list:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]
