"""A thread that reads an iterable, a bounded way ahead of its consumer."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

_ITEM, _ERROR, _END = range(3)


class ReadAhead:
    """Reads `items` while fewer than `capacity` wait, or the consumer does. With 0, it reads only on demand.

    The thread calls `set_up` before it reads.
    """

    def __init__(self, items: Iterable[Any], capacity: int, name: str, set_up: Callable[[], None]) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        # Tagged, so that an item which is an exception stays an item.
        self._entries: deque[tuple[int, Any]] = deque()
        self._wanted = self._paused = self._reading = self._stopped = False
        self._pid = os.getpid()
        # A Thread holds its arguments until it ends. `_fill` takes `items` out of this list, so it is freed sooner.
        self._thread = threading.Thread(target=self._fill, args=([items], set_up), name=name, daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until `take` can answer. False if `timeout` seconds pass first."""
        with self._changed:
            if not self._entries:
                self._wanted = True
                self._changed.notify_all()
            return self._changed.wait_for(lambda: bool(self._entries) or self._stopped, timeout)

    def take(self) -> tuple[Any] | None:
        """The next item in a tuple, or None at the end. Raises what reading raised."""
        with self._changed:
            self.wait()
            if self._stopped:
                raise RuntimeError(
                    f"This iterator has been invalidated: its {self._thread.name} was reset or shut down."
                )
            tag, value = self._entries.popleft()
            self._changed.notify_all()
        if tag == _ERROR:
            try:
                raise value
            finally:
                del value  # The traceback holds this frame.
        return (value,) if tag == _ITEM else None

    def pause(self, timeout: float) -> None:
        """Read only on demand from now on. Waits up to `timeout` seconds for the read under way."""
        with self._changed:
            self._paused = True
            self._changed.wait_for(lambda: not self._reading, timeout)

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify_all()

    def close(self, timeout: float | None) -> None:
        """Stop reading, and wait up to `timeout` seconds for the read under way."""
        if os.getpid() != self._pid:
            return  # A fork copies the lock but not the thread that may hold it.
        with self._changed:
            self._stopped = True
            self._entries.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _may_read(self) -> bool:
        return self._stopped or self._wanted or (not self._paused and len(self._entries) < self._capacity)

    def _permit(self) -> bool:
        with self._changed:
            self._changed.wait_for(self._may_read)
            self._reading = not self._stopped
            return self._reading

    def _put(self, tag: int, value: Any) -> None:
        with self._changed:
            if not self._stopped:
                self._entries.append((tag, value))
            self._wanted = self._reading = False
            self._changed.notify_all()

    def _fill(self, holder: list[Iterable[Any]], set_up: Callable[[], None]) -> None:
        try:
            if not self._permit():
                return
            set_up()
            for item in holder.pop():
                self._put(_ITEM, item)
                del item
                if not self._permit():
                    return
        except BaseException as error:
            self._put(_ERROR, error)
        else:
            self._put(_END, None)
