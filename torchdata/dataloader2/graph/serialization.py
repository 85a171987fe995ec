"""Copies graphs, within a process and between processes. Lambdas and local classes work in both."""

import io
import pickle
import pkgutil
import sys
import threading
import types
from typing import Any

import cloudpickle

from torchdata.dataloader2.graph.utils import is_pipe
from torchdata.datapipes._torch import SerializationWrapper
from torchdata.datapipes.utils.topology import upstream_of

_PROTOCOL = 5
# Each copy of a graph gets locks of its own, as it does from torchdata 0.9.0 with dill.
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_GLOBAL_GENERATORS = {
    id(pkgutil.resolve_name(name)): name
    for name in ("random:random.__self__", "numpy.random:rand.__self__", "torch:default_generator")
}


def unwrap(datapipe: Any) -> Any:
    """The pipe inside torch's serialization wrapper."""
    while isinstance(datapipe, SerializationWrapper):
        datapipe = vars(datapipe)["_datapipe"]
    return datapipe


def _has_name(value: Any) -> bool:
    """Whether plain pickle can refer to this function or class."""
    found: Any = sys.modules.get(getattr(value, "__module__", ""))
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _is_nameless(value: Any) -> bool:
    return isinstance(value, (types.FunctionType, type)) and not _has_name(value)


class _SharingPickler(pickle.Pickler):
    """Leaves out what pickle has no name for, so that a copy in this process can share it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if _is_nameless(value) or isinstance(value, types.ModuleType):
            self.shared.append(value)
            return _shared_value, (len(self.shared) - 1,)
        return NotImplemented


def _shared_value(index: int) -> Any:
    raise NotImplementedError("`Snapshot.copy` stands in for this function.")


class _PortablePickler(cloudpickle.Pickler):
    """Sends code by value only where the receiver could not import it, so that module globals stay shared."""

    def __init__(self, file: Any, by_value: tuple[str, ...], is_graph: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self._by_value, self._is_graph = by_value, is_graph

    def reducer_override(self, value: Any) -> Any:
        if self._is_graph and type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        # A lambda that uses `from random import uniform` must draw from the receiver's generator, not from a copy.
        if id(value) in _GLOBAL_GENERATORS:
            return pkgutil.resolve_name, (_GLOBAL_GENERATORS[id(value)],)
        is_code = isinstance(value, (types.FunctionType, type))
        if is_code and value.__module__ not in self._by_value and _has_name(value):
            return NotImplemented
        return super().reducer_override(value)


def dumps(value: Any, *, is_graph: bool = False, for_new_interpreter: bool = False) -> bytes:
    """Bytes that `pickle.loads` opens in another process."""
    main = sys.modules["__main__"]
    # A new interpreter runs the main script again, but it cannot rerun a notebook or `python -c`.
    by_value = ("__main__",) if for_new_interpreter and not hasattr(main, "__file__") else ()
    file = io.BytesIO()
    _PortablePickler(file, by_value, is_graph).dump(value)
    return file.getvalue()


class Snapshot:
    """A value as it is now, from which to make copies."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        pickler = _SharingPickler(file)
        try:
            pickler.dump(value)
        except Exception as error:
            _blame(value, error)
            raise
        self._shared = pickler.shared
        self._pickled = file.getvalue()

    def copy(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                is_stand_in = (module, name) == (__name__, _shared_value.__name__)
                return shared.__getitem__ if is_stand_in else super().find_class(module, name)

        return Unpickler(io.BytesIO(self._pickled)).load()

    def portable(self) -> bytes:
        """The bytes for another process. Closures are read now, not when the snapshot was taken."""
        return dumps(self.copy(), is_graph=True) if self._shared else self._pickled


def _blame(value: Any, error: Exception) -> None:
    """Raise an error that names the first stage that cannot be pickled, and its attribute."""
    if isinstance(error, RecursionError) or not is_pipe(value):
        return
    # Inputs come first, so the first pipe that fails is itself at fault.
    for pipe, _ in upstream_of(value):
        if not _can_copy(pipe):
            names = [name for name, part in vars(pipe).items() if not _can_copy(part)]
            raise TypeError(
                f"DataLoader2 copies its graph by pickling, and cannot pickle {type(pipe).__name__}"
                f"{''.join(f'.{name}' for name in names[:1])}: {error}. Create such objects in `__iter__`, or leave "
                f"them out in `__getstate__`."
            ) from error


def _can_copy(value: Any) -> bool:
    try:
        _SharingPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
