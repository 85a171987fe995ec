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


class _Reader:
    """Reads one generator's state, which takes up to 60 µs, only if its memory has changed since the last time."""

    _last: tuple[Any, Any] = (None, None)

    def fingerprint(self) -> Any:
        """A value that is quick to have, and that changes whenever the state does."""
        raise NotImplementedError

    def _read(self) -> Any:
        raise NotImplementedError

    def state(self, fingerprint: Any) -> Any:
        last, state = self._last
        if fingerprint != last:
            self._last = fingerprint, (state := self._read())
        return state


class _PythonReader(_Reader):
    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._fields = _fields_of(self._generator, random.Random.__mro__[1])

    def fingerprint(self) -> Any:
        return self._read() if self._fields is None else (self._fields.raw, self._generator.gauss_next)

    def _read(self) -> Any:
        return random.getstate()


class _NumpyReader(_Reader):
    def __init__(self) -> None:
        self._generator: Any = numpy.random.rand.__self__  # type: ignore[attr-defined]
        # These hold the spare normal value, and the bit generator holds the rest.
        self._fields = _fields_of(self._generator, numpy.random.RandomState)
        self._watched: tuple[Any, Any] = None, None

    def fingerprint(self) -> Any:
        bits, (watched, view) = self._generator._bit_generator, self._watched
        if type(bits) is not numpy.random.MT19937 or self._fields is None:
            return pickle.dumps(self._read())
        if bits is not watched:
            self._watched = bits, (view := _memory(bits.ctypes.state_address, _MT19937_BYTES))
        return view.raw, self._fields.raw

    def _read(self) -> Any:
        state = numpy.random.get_state(legacy=False)
        if "key" in state["state"]:
            state["state"]["key"] = state["state"]["key"].tolist()
        return state


class _TorchReader(_Reader):
    def fingerprint(self) -> Any:
        return torch.default_generator.get_state().numpy().tobytes()

    def state(self, fingerprint: Any) -> Any:
        return fingerprint


_READERS = {"random": _PythonReader(), "numpy": _NumpyReader(), "torch": _TorchReader()}


def capture() -> GlobalState:
    return {name: reader.state(reader.fingerprint()) for name, reader in _READERS.items()}


def watch() -> Callable[[], GlobalState]:
    """A function that gives the state of those generators that have changed since this call."""
    first = [(name, reader, reader.fingerprint()) for name, reader in _READERS.items()]
    return lambda: {name: reader.state(now) for name, reader, then in first if (now := reader.fingerprint()) != then}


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
    """`items`, made under global generators of their own. That is slow, and ends if the first item draws nothing."""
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
