"""Keeps connections, locks and threads' state from being used on both sides of a fork."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_inherited: list[Any] = []


def abandon(value: Any) -> None:
    """Keep what the parent process made for good: finalizing it could wait for a lock that no thread will release."""
    _inherited.append(value)


class PerProcess(Generic[T]):
    """Call it to get this process's value, which `make` makes on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            # No lock, which a fork could leave held. If threads race, they all get the first value.
            self._values.setdefault(pid, self._make())
            for other in self._values.copy().keys() - {pid}:
                abandon(self._values.pop(other, None))
        return self._values[pid]
