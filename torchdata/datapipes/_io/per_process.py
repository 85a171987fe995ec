"""Keeps connections, locks and threads' state from being used on both sides of a fork."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# What the parent process made is kept for good: finalizing it could wait for a lock that no thread will release.
inherited: list[Any] = []


class PerProcess(Generic[T]):
    """Call it to get this process's value, which `make` makes on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        # One for each process, since a fork may copy a lock while it is held.
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.RLock()):
                if pid not in self._values:
                    inherited.extend(self._values.values())
                    self._values = {pid: self._make()}
        return self._values[pid]
