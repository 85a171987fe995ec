"""Lets threads read the branches of one `fork` or `demux`, whose common buffer torch does not lock."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torchdata.datapipes._torch import ChildDataPipe
from torchdata.datapipes.utils.topology import upstream_of
from torchdata.datapipes.utils.traverse import DataPipe


def lock_branch_points(datapipe: DataPipe) -> None:
    """Guard each branch point upstream of `datapipe`. The guard is not pickled."""
    for pipe, _ in upstream_of(datapipe):
        if isinstance(pipe, ChildDataPipe) and "get_next_element_by_instance" not in vars(pipe.main_datapipe):
            guard = _Guard(pipe.main_datapipe)
            vars(pipe.main_datapipe).update(get_next_element_by_instance=guard.branch, reset=guard.reset)


class _Guard:
    def __init__(self, container: Any) -> None:
        self._container = weakref.ref(container)
        self._lock = threading.RLock()
        self._passes = 0

    def reset(self) -> None:
        container: Any = self._container()
        with self._lock:
            self._passes += 1
            type(container).reset(container)

    def branch(self, instance_id: int) -> Iterator[Any]:
        container: Any = self._container()
        items = type(container).get_next_element_by_instance(container, instance_id)
        own_pass = self._passes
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
            with self._lock:
                stopped = container._child_stop
                if own_pass != self._passes:
                    # Closing marks the branch as finished, which must not end the pass that has begun since.
                    container._child_stop = [False] * len(stopped)
                items.close()
                container._child_stop = stopped
