"""Threads for requests whose results may turn out not to be wanted."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from torchdata.datapipes._io.retries import unwanted

T = TypeVar("T")

_EXIT_SECONDS = 2.0
_pools: "weakref.WeakSet[RequestPool]" = weakref.WeakSet()


class RequestPool:
    """Runs calls in order. Unlike a `ThreadPoolExecutor`, it lets Python exit while a request stalls."""

    def __init__(self, size: int) -> None:
        self._size, self._closed = size, threading.Event()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        _pools.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *arguments)))
        if len(self.threads) < self._size:
            self.threads.append(threading.Thread(target=self._work, name="torchdata-read", daemon=True))
            self.threads[-1].start()
        return future

    def close(self) -> None:
        """Cancel the calls that wait, and end the retries of those that run."""
        self._closed.set()
        for _ in self.threads:
            self._calls.put(None)

    def _work(self) -> None:
        unwanted.set(self._closed)
        while self._run(self._calls.get()):
            pass

    def _run(self, call: "tuple[Future[Any], Callable[[], Any]] | None") -> bool:
        # A method of its own, so that an idle thread holds on to no result.
        if call is not None:
            future, function = call
            try:
                if self._closed.is_set():
                    raise ConnectionAbortedError("Reading has stopped.")
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        return call is not None


@atexit.register
def _let_threads_finish() -> None:
    """Python ends daemon threads wherever they are. Inside a C++ library, such as pyarrow, that aborts the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    # A forked process has the pools of its parent, with locks that may be held, but not their threads.
    pools = [pool for pool in _pools if any(thread.is_alive() for thread in pool.threads)]
    for pool in pools:
        pool.close()
    for thread in (thread for pool in pools for thread in pool.threads):
        thread.join(max(deadline - time.monotonic(), 0))
