"""The global generators of `random`, numpy and torch."""

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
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


def _fields_of(value: Any, cls: type) -> Any:
    """The memory of an object's fields in C. In CPython an id is an address, and they follow the object's header."""
    start = object.__basicsize__
    return _memory(id(value) + start, cls.__basicsize__ - start) if sys.implementation.name == "cpython" else None


_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY: Any = numpy.random.rand.__self__  # type: ignore[attr-defined]
_PYTHON_FIELDS = _fields_of(_PYTHON, random.Random.__mro__[1])
# These hold numpy's spare normal value. Its bit generator holds the rest of the state.
_NUMPY_FIELDS = _fields_of(_NUMPY, numpy.random.RandomState)


@functools.lru_cache(maxsize=1)
def _mt19937_memory(bit_generator: Any) -> Any:
    return _memory(bit_generator.ctypes.state_address, _MT19937_BYTES)


def _numpy_state() -> Any:
    state = numpy.random.get_state(legacy=False)
    if "key" in state["state"]:
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _fingerprints() -> dict[str, Any]:
    """For each generator, a value that is quick to have, and that changes whenever its state does."""
    bits = _NUMPY._bit_generator
    is_viewable = type(bits) is numpy.random.MT19937 and _NUMPY_FIELDS is not None
    return {
        "random": random.getstate() if _PYTHON_FIELDS is None else (_PYTHON_FIELDS.raw, _PYTHON.gauss_next),
        "numpy": (_mt19937_memory(bits).raw, _NUMPY_FIELDS.raw) if is_viewable else pickle.dumps(_numpy_state()),
        "torch": torch.default_generator.get_state().numpy().tobytes(),
    }


_last_read: dict[str, tuple[Any, Any]] = {}


def _state(name: str, fingerprint: Any) -> Any:
    """A generator's state. Reading it takes up to 60 µs, so the last one is kept with its fingerprint."""
    if name == "torch":
        return fingerprint
    last, state = _last_read.get(name, (None, None))
    if fingerprint != last:
        state = random.getstate() if name == "random" else _numpy_state()
        _last_read[name] = fingerprint, state
    return state


def capture() -> GlobalState:
    return {name: _state(name, fingerprint) for name, fingerprint in _fingerprints().items()}


def watch() -> Callable[[], GlobalState]:
    """A function that gives the state of those generators that have changed since this call."""
    first = _fingerprints()
    return lambda: {name: _state(name, now) for name, now in _fingerprints().items() if now != first[name]}


def changed(state: GlobalState, since: GlobalState) -> GlobalState:
    """The part of `state` that differs from `since`."""
    return {name: value for name, value in state.items() if value is not since[name] and value != since[name]}


def restore(state: GlobalState) -> None:
    if "random" in state:
        random.setstate(state["random"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))


def under_seed(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """Yield `items`, making each with the global generators in a state of their own, which begins at `seed`.

    Swapping the states is slow, so it stops after the first item if making that one has drawn no random number.
    """
    items, own = iter(items), None
    while True:
        callers = capture()
        try:
            seed_cpu(seed) if own is None else restore(own)
            drawn, item = watch(), next(items, callers)
            own = capture() if own is not None or drawn() else None
        finally:
            restore(callers)
        if item is callers:
            return
        yield item
        if own is None:
            yield from items
            return
