"""Guards the buffer that the branches of a `fork` or `demux` share.

torch does not lock it against threads, and lets an iterator of an earlier pass end the current one as it is dropped.
"""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._torch import ChildDataPipe


def guard_branch_points(pipes: Iterable[Any]) -> None:
    """Guard the buffer of each branch among `pipes`. The guard is not pickled."""
    for pipe in pipes:
        if ChildDataPipe in type(pipe).__mro__ and "get_next_element_by_instance" not in vars(pipe.main_datapipe):
            guard = _Guard(pipe.main_datapipe)
            vars(pipe.main_datapipe).update(get_next_element_by_instance=guard.branch, reset=guard.reset)


class _Guard:
    def __init__(self, container: Any) -> None:
        self._container = weakref.ref(container)
        self._lock = threading.RLock()
        self._passes = 0
        self._clean_up = CleanUp()
        # torch's generators, held here so that the garbage collector does not close them without the lock.
        self._open: set[Generator[Any, None, None]] = set()

    def reset(self) -> None:
        container: Any = self._container()
        with self._lock:
            self._passes += 1
            type(container).reset(container)

    def branch(self, instance_id: int) -> Iterator[Any]:
        container: Any = self._container()
        items = type(container).get_next_element_by_instance(container, instance_id)
        own_pass = self._passes
        self._open.add(items)
        try:
            while True:
                with self._lock:
                    if own_pass != self._passes:
                        raise RuntimeError("This iterator has been invalidated, because another branch has restarted.")
                    try:
                        item = next(items)
                    except StopIteration:
                        return
                yield item
        finally:
            self._clean_up(lambda: self._close(container, items, own_pass))

    def _close(self, container: Any, items: Generator[Any, None, None], own_pass: int) -> None:
        with self._lock:
            self._open.discard(items)
            stopped = container._child_stop
            if own_pass != self._passes:
                # Closing marks the branch as finished, which must not end the pass that has begun since.
                container._child_stop = [False] * len(stopped)
            items.close()
            container._child_stop = stopped
