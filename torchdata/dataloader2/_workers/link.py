"""A socket and a stretch of shared memory between two processes, which no third one keeps open."""

import os
import socket
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torchdata.dataloader2._workers import arena


class End(NamedTuple):
    """One end of a link, in a form that a child can be given."""

    socket: socket.socket
    memory: Connection | None = None

    def handles(self) -> list[Any]:
        return [self.socket] if self.memory is None else [self.socket, self.memory]

    def close(self) -> None:
        for handle in self.handles():
            handle.close()


class _Registry:
    """A death shows as the end of a socket only if no fork holds a copy. So each fork closes those not meant for it."""

    def __init__(self) -> None:
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lock = threading.RLock()
        self.kept = threading.local()
        self._is_hooked = False

    def add(self, handles: Iterable[Any]) -> None:
        with self.lock:
            self.handles.update(handles)
            if not self._is_hooked and hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)
                self._is_hooked = True

    def _after_fork(self) -> None:
        kept, self.kept.handles = getattr(self.kept, "handles", ()), ()
        self.lock = threading.RLock()
        for handle in list(self.handles):
            if handle not in kept:
                handle.close()


_registry = _Registry()


def pair(links: int = 0) -> tuple[End, End]:
    """`links` is how many links with shared memory the loader has, or 0 for a link without."""
    with _registry.lock:
        first, second = socket.socketpair()
        file = arena.create(links) if links else None
        ends = End(first, file), End(second, None if file is None else Connection(os.dup(file.fileno())))
        for end in ends:
            # `socket.setdefaulttimeout` may have been called.
            end.socket.setblocking(True)
            _registry.add(end.handles())
    return ends


@contextmanager
def giving(ends: list[End]) -> Iterator[None]:
    """Start a child in this block, and it alone holds `ends` afterwards."""
    # One child at a time, or it would inherit the pipes that multiprocessing is making for another.
    with _registry.lock:
        _registry.kept.handles = [handle for end in ends for handle in end.handles()]
        try:
            yield
        finally:
            _registry.kept.handles = ()
            for end in ends:
                end.close()


def receive(ends: list[End]) -> None:
    """In the child: keep `ends` from the processes that it starts in turn."""
    for end in ends:
        end.socket.setblocking(True)
        end.socket.set_inheritable(False)
        if end.memory is not None:
            os.set_inheritable(end.memory.fileno(), False)
        _registry.add(end.handles())
