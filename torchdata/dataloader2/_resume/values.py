"""Saves plain data and random generators, and refuses everything else."""

import ast
import collections
import enum
import itertools
import pickle
import random
import types
import zlib
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy
import torch

MAX_BYTES = 2**20

_PLAIN = (
    *(type, types.FunctionType, types.BuiltinFunctionType),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(complex, range, enum.Enum, PurePath, numpy.ndarray, numpy.generic, numpy.dtype),
)


class TooLarge(NamedTuple):
    """Stands for plain data over the limit."""

    checksum_of_start: int


# None stands for an object that is not plain.
Encoded = bytes | TooLarge | None


class _Overflow(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """Runs no user's `__reduce__`, and so stops at the first object of a table that is not plain."""

    def reducer_override(self, value: Any) -> Any:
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
        return None if value.dtype.hasobject else TooLarge(zlib.crc32(value.flat[:4096].tobytes()))
    file = _BoundedFile()
    try:
        _PlainPickler(file, 4).dump(_tagged(value))
    except _Overflow:
        return TooLarge(zlib.crc32(file))
    except Exception:
        return None
    return bytes(file)


def _tagged(value: Any) -> tuple[str, Any]:
    if type(value) is random.Random:
        return "random", value.getstate()
    if type(value) is numpy.random.RandomState:
        return "numpy.RandomState", value.get_state(legacy=False)
    if type(value) is numpy.random.Generator:
        return "numpy.Generator", value.bit_generator.state
    if type(value) is torch.Generator and value.device.type == "cpu":
        return "torch", value.get_state().numpy()
    if type(value) is itertools.count:
        # It shows its state only in its repr.
        return "count", ast.literal_eval(f"{repr(value)[len('count') : -1]},)")
    return "data", value


def decode(encoded: bytes, old: Any) -> Any:
    """The encoded value. If it is a generator and `old` is one of its kind, `old` takes its state and is returned."""
    kind, state = pickle.loads(encoded)
    if kind == "count":
        return itertools.count(*state)
    rng = old if _tagged(old)[0] == kind else None
    if kind == "random":
        rng = rng or random.Random()
        rng.setstate(state)
    elif kind == "numpy.RandomState":
        rng = rng or numpy.random.RandomState(getattr(numpy.random, state["bit_generator"])())
        rng.set_state(state)
    elif kind == "numpy.Generator":
        rng = rng or numpy.random.Generator(getattr(numpy.random, state["bit_generator"])())
        rng.bit_generator.state = state
    elif kind == "torch":
        rng = rng or torch.Generator()
        rng.set_state(torch.tensor(state))
    else:
        return state
    return rng
