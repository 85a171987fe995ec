"""Saves plain data and random generators, and loads stored bytes without running code."""

import ast
import collections
import enum
import io
import itertools
import pathlib
import pickle
import pickletools
import random
import types
import zlib
from typing import Any, NamedTuple

import numpy
import torch

from torchdata.dataloader2.graph.serialization import dumps
from torchdata.dataloader2.random import SeedGenerator

MAX_BYTES = 2**20
# Of a larger array, only a sample is searched for changes.
_MOST_CHECKED_BYTES = 2**26

_CONTAINERS = collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter
_PATHS = pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath
_PLAIN = (
    *(type, types.FunctionType, types.BuiltinFunctionType, *_CONTAINERS),
    *(complex, range, enum.Enum, pathlib.PurePath, numpy.ndarray, numpy.generic, numpy.dtype),
)


class TooLarge(NamedTuple):
    """Stands for plain data over the limit, or for a declared state that could not be had."""

    checksum_of_start: int


# None stands for an object that is not plain.
Encoded = bytes | TooLarge | None


class _Overflow(Exception):
    pass


def _array(stored: bytes, is_scalar: bool = False) -> Any:
    """Stored values name this function, so it must stay here."""
    array = numpy.load(io.BytesIO(stored), allow_pickle=False)
    return array[()] if is_scalar else array


def _tensor(raw: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Stored values name this function, so it must stay here."""
    kind = vars(torch)[dtype]
    return torch.frombuffer(bytearray(raw), dtype=kind).reshape(shape) if raw else torch.empty(shape, dtype=kind)


def _is_plain_tensor(value: Any) -> bool:
    """One in shared memory belongs to several processes, and so to no worker's state."""
    return type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_shared()


class _PlainPickler(pickle.Pickler):
    """Runs no user's `__reduce__`, and so stops at the first object of a table that is not plain."""

    def reducer_override(self, value: Any) -> Any:
        is_scalar = isinstance(value, numpy.generic)
        if (is_scalar or type(value) is numpy.ndarray) and not value.dtype.hasobject:
            # numpy's own pickles name functions that can be made to read any memory.
            numpy.save(file := io.BytesIO(), value, allow_pickle=False)
            return _array, (file.getvalue(), is_scalar)
        if _is_plain_tensor(value):
            raw = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            return _tensor, (raw, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if isinstance(value, _PLAIN):
            return NotImplemented
        raise pickle.PicklingError


class _BoundedFile(bytearray):
    def write(self, data: bytes) -> None:
        self.extend(data[: MAX_BYTES + 1])
        if len(self) > MAX_BYTES:
            raise _Overflow


def encode(value: Any) -> Encoded:
    if isinstance(value, numpy.ndarray) and value.nbytes > MAX_BYTES:
        is_read_whole = value.nbytes <= _MOST_CHECKED_BYTES and value.flags.writeable
        checked = value if is_read_whole else value.flat[:: value.size // 4096 + 1]
        return None if value.dtype.hasobject else TooLarge(zlib.crc32(checked.tobytes()))
    if _is_plain_tensor(value) and value.numel() * value.element_size() > MAX_BYTES:
        # torch counts the changes in place.
        return TooLarge(0 if value.is_inference() else value._version)
    file = _BoundedFile()
    try:
        _PlainPickler(file, 4).dump(_tagged(value))
    except _Overflow:
        return TooLarge(zlib.crc32(file))
    except Exception:
        return None
    return bytes(file)


def encode_declared(state: Any) -> bytes:
    """What an object's `state_dict` has returned, whatever its size and contents."""
    try:
        _PlainPickler(file := io.BytesIO(), 4).dump(("declared", state))
    except Exception:
        return dumps(("declared", state))
    return file.getvalue()


def _tagged(value: Any) -> tuple[str, Any]:
    if isinstance(value, random.Random) and type(value).getstate is random.Random.getstate:
        return "random", value.getstate()
    if isinstance(value, numpy.random.RandomState):
        return "numpy.RandomState", value.get_state(legacy=False)
    if isinstance(value, numpy.random.Generator):
        return "numpy.Generator", value.bit_generator.state
    if torch.Generator in type(value).__mro__ and value.device.type == "cpu":
        return "torch", value.get_state().numpy()
    if type(value) is itertools.count:
        # It shows its state only in its repr.
        return "count", ast.literal_eval(f"{repr(value)[len('count') : -1]},)")
    return "data", value


def is_encoded_generator(encoded: bytes) -> bool:
    kind = next(text for _, text, _ in pickletools.genops(encoded) if isinstance(text, str))
    return kind not in ("data", "count", "declared")


def _bit_generator(state: dict[str, Any]) -> Any:
    kinds = {kind.__name__: kind for kind in numpy.random.BitGenerator.__subclasses__()}
    return kinds[state["bit_generator"]]()


def decode(encoded: bytes, old: Any = None) -> Any:
    """The encoded value. If it is a generator and `old` is one of its kind, `old` takes its state and is returned."""
    kind, state = pickle.loads(encoded)
    if kind == "count":
        return itertools.count(*state)
    rng = old if _tagged(old)[0] == kind else None
    if kind == "random":
        rng = rng or random.Random()
        rng.setstate(state)
    elif kind == "numpy.RandomState":
        rng = rng or numpy.random.RandomState(_bit_generator(state))
        rng.set_state(state)
    elif kind == "numpy.Generator":
        rng = rng or numpy.random.Generator(_bit_generator(state))
        rng.bit_generator.state = state
    elif kind == "torch":
        rng = rng or torch.Generator()
        rng.set_state(torch.tensor(state))
    else:
        return state
    return rng


_HARMLESS: dict[tuple[str, str], Any] = {
    (each.__module__.partition(".")[0], each.__name__): each  # type: ignore[attr-defined]
    for each in (*_CONTAINERS, *_PATHS, complex, range, int, float, list, dict, set, SeedGenerator, _array, _tensor)
}


def checked_opcodes(stored: bytes) -> set[str]:
    """The opcodes in a pickle. Raises for a length or an index past its size, for which pickle would make room."""
    names = set()
    for code, argument, _ in pickletools.genops(stored):
        names.add(code.name)
        if code.name.endswith("PUT") and argument > len(stored):  # type: ignore[operator]
            raise pickle.UnpicklingError(f"it has {len(stored)} bytes, and refers to its object number {argument}")
    return names


def load_data(stored: bytes) -> Any:
    """Unpickle, with nothing at hand but types that hold data."""
    sets_state = "BUILD" in checked_opcodes(stored)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = _HARMLESS.get((module.partition(".")[0], name))
            # The opcode that sets an object's state could as well set the attributes of a class.
            if found is None or (found is not SeedGenerator and sets_state):
                raise pickle.UnpicklingError(f"it names {module}.{name}, where only data belongs")
            return found

    return Unpickler(io.BytesIO(stored)).load()


def is_data(encoded: bytes, with_text: bool) -> bool:
    """Whether `decode` runs no code on this. Without `with_text`, a value found by search must hold no text either."""
    try:
        kind, value = load_data(encoded)
    except Exception:
        return False
    stack, seen = [] if with_text or kind != "data" else [value], set()
    while stack:
        value = stack.pop()
        if isinstance(value, (str, bytes, bytearray, pathlib.PurePath)) and value not in ("", b""):
            return False
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "SUV":
            return False
        if isinstance(value, (list, tuple, set, frozenset, collections.deque, dict)) and id(value) not in seen:
            seen.add(id(value))
            # Keys such as "epoch" are the names of variables. Anything else may be a URL or a token.
            is_dict = isinstance(value, dict)
            stack += (part for part in value if not (is_dict and type(part) is str and is_name(part)))
            stack += value.values() if is_dict else ()  # type: ignore[union-attr]
    return True


def is_name(text: str) -> bool:
    return text.isidentifier() and len(text) <= 32
