"""Memory for the bytes of local shards that is used again. Fresh pages cost several times as much as filling them."""

import mmap
import weakref
from collections import defaultdict

_SIZES = range(1 << 16, (8 << 20) + 1)
_MOST_IDLE_BYTES = 192 << 20


class Buffers:
    """Lends memory to any thread."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def lend(self, size: int) -> memoryview | None:
        """A view of `size` bytes, or None where a plain read is as good. It is lent until this very view is dropped."""
        if size not in _SIZES:
            return None
        room = 1 << (size - 1).bit_length()
        try:
            buffer = self._idle[room].pop()
        except IndexError:
            # A slice of a map is `bytes`, so a member is copied only once. A forked process gets its own pages.
            buffer = mmap.mmap(-1, room, access=mmap.ACCESS_COPY)
        view = memoryview(buffer)[:size]
        weakref.finalize(view, self._take_back, buffer).atexit = False
        return view

    def _take_back(self, buffer: mmap.mmap) -> None:
        if sum(room * len(idle) for room, idle in self._idle.copy().items()) < _MOST_IDLE_BYTES:
            self._idle[len(buffer)].append(buffer)
