"""The global generators of `random`, numpy and torch."""

import ctypes
import functools
import random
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


class _NumpyReader:
    """Reads numpy's state, which takes 50 µs, only if the generator's memory has changed since the last time."""

    _last: tuple[bytes | None, Any] = (None, None)

    def __call__(self) -> Any:
        generator = numpy.random.get_bit_generator() if hasattr(numpy.random, "get_bit_generator") else None
        is_default = type(generator) is numpy.random.MT19937
        memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES) if generator and is_default else None
        last_memory, state = self._last
        # A spare normal value is kept outside that memory.
        if memory is None or memory != last_memory or state["has_gauss"]:
            state = numpy.random.get_state(legacy=False)
            if "key" in state["state"]:
                state["state"]["key"] = state["state"]["key"].tolist()
            self._last = memory, state
        return state


_read_numpy = _NumpyReader()


def capture() -> GlobalState:
    return {"random": random.getstate(), "numpy": _read_numpy(), "torch": torch.get_rng_state().numpy().tobytes()}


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
