"""Memory for the bytes of shards. It is used again, since fresh pages cost several times as much as a read."""

import mmap
import threading
import weakref
from collections import deque

import numpy as np

# numpy asks for huge pages for an array of this size, which speeds up direct reads and access in random order.
_SLAB_BYTES = 8 << 20
_MOST_IDLE_SLABS = 16
_HUGE_PAGE_BYTES = 2 << 20


def _aligned(size: int) -> np.ndarray:
    array = np.empty(size + _HUGE_PAGE_BYTES, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE_BYTES :][:size]


class Buffers:
    """Cuts page-aligned buffers from slabs, for any thread. A slab is used again once no view of it is left."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE_SLABS)
        self._rest = memoryview(b"")
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        if size > _SLAB_BYTES // 2:
            return _aligned(size).data
        with self._lock:
            if len(self._rest) < size:
                slab = self._idle.pop() if self._idle else _aligned(_SLAB_BYTES)
                # Each view keeps this second array alive, however it is sliced.
                lent = slab[:]
                weakref.finalize(lent, self._idle.append, slab)
                self._rest = lent.data
            view, self._rest = self._rest[:size], self._rest[size + -size % mmap.PAGESIZE :]
        return view
