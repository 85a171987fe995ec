"""The global generators of `random`, numpy and torch."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy.random
import torch

# The state of some of the three generators, by name, as plain data. Checkpoints store it.
GlobalState = dict[str, Any]

# MT19937 keeps 624 words and a position.
_MT19937_BYTES = 625 * 4


def seed_globals(draw: Callable[[], int]) -> None:
    random.seed(draw())
    if _has_no_accelerator():
        # 200 times quicker than `torch.manual_seed`, which records a stack trace for each kind of device.
        torch.default_generator.manual_seed(draw())
    else:
        torch.manual_seed(draw())
    numpy.random.seed(draw() >> 32)


def seed_cpu(seed: int) -> None:
    """Seed the three generators from a number of any size, quickly enough to do it for each item."""
    random.seed(seed)
    torch.default_generator.manual_seed(random.getrandbits(64))
    numpy.random.seed(random.getrandbits(32))


@functools.cache
def _has_no_accelerator() -> bool:
    try:
        return torch.accelerator.current_accelerator() is None
    except (AttributeError, RuntimeError):
        return False


def _memory(address: int, size: int) -> Any:
    """A live view, whose `raw` is a copy of what the memory holds now."""
    return (ctypes.c_char * size).from_address(address)


class _PythonReader:
    """Reads the state of `random`, a tuple of 625 new numbers, only if the generator's memory has changed."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        # In CPython an id is an address, and the fields of a type written in C follow the object's header.
        start, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        is_visible = sys.implementation.name == "cpython" and end - start >= _MT19937_BYTES
        self._view = _memory(id(self._generator) + start, end - start) if is_visible else None
        self._last: tuple[Any, Any] = None, None

    def __call__(self) -> Any:
        if self._view is None:
            return random.getstate()
        memory, (last_memory, state) = (self._view.raw, self._generator.gauss_next), self._last
        if memory != last_memory:
            self._last = memory, (state := random.getstate())
        return state


class _NumpyReader:
    """Reads numpy's state, which takes 50 µs, only if the generator's memory has changed."""

    _last: tuple[bytes | None, Any] = (None, None)
    # The bit generator, which this keeps alive, and a view of its memory.
    _watched: tuple[Any, Any] = (None, None)

    def __call__(self) -> Any:
        generator = numpy.random.get_bit_generator() if hasattr(numpy.random, "get_bit_generator") else None
        watched, view = self._watched
        if generator is not watched:
            is_default = type(generator) is numpy.random.MT19937
            view = _memory(generator.ctypes.state_address, _MT19937_BYTES) if generator and is_default else None
            self._watched = generator, view
        memory, (last_memory, state) = None if view is None else view.raw, self._last
        # A spare normal value is kept outside that memory.
        if memory is None or memory != last_memory or state["has_gauss"]:
            state = numpy.random.get_state(legacy=False)
            if "key" in state["state"]:
                state["state"]["key"] = state["state"]["key"].tolist()
            self._last = memory, state
        return state


_read_python, _read_numpy = _PythonReader(), _NumpyReader()


def capture() -> GlobalState:
    torch_state = torch.default_generator.get_state().numpy().tobytes()
    return {"random": _read_python(), "numpy": _read_numpy(), "torch": torch_state}


def changed(state: GlobalState, since: GlobalState) -> GlobalState:
    """The part of `state` that differs from `since`."""
    return {name: value for name, value in state.items() if value is not since[name] and value != since[name]}


def restore(state: GlobalState) -> None:
    if "random" in state:
        random.setstate(state["random"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
        _read_numpy._last = None, None
    if "torch" in state:
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
