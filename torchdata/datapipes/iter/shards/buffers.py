"""Memory for the bytes of shards. It is used again, since fresh pages cost several times as much as a read."""

import mmap
import os
import threading
import weakref
from collections import defaultdict, deque

import numpy as np

_SLAB_BYTES = 8 << 20
_MOST_IDLE_SLABS = 16
_HUGE_PAGE_BYTES = 2 << 20


def _small_pages(size: int) -> np.ndarray:
    # A private mapping, so that a forked process does not write into its parent's.
    flags = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)} if os.name == "posix" else {}
    return np.frombuffer(mmap.mmap(-1, size, **flags), np.uint8)


def _huge_pages(size: int) -> np.ndarray:
    # numpy asks for them for any large array.
    array = np.empty(size + _HUGE_PAGE_BYTES, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE_BYTES :][:size]


class Buffers:
    """Cuts page-aligned buffers from slabs, for any thread. A slab is used again once no view of it is left.

    A disk writes into huge pages three times as quickly. But a virtual machine may be slow to provide them.
    """

    def __init__(self, huge_pages: bool = False) -> None:
        self._new = _huge_pages if huge_pages else _small_pages
        # By their size.
        self._idle: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=_MOST_IDLE_SLABS))
        self._rest = memoryview(bytearray())
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        if size > _SLAB_BYTES // 2:
            return self._new(size).data
        with self._lock:
            if len(self._rest) < size:
                # Each source of a large blend reads small blocks, and must not take much more memory than those.
                idle = self._idle[slab_bytes := min(1 << (8 * size).bit_length(), _SLAB_BYTES)]
                slab = idle.pop() if idle else self._new(slab_bytes)
                # Each view keeps this second array alive, however it is sliced.
                lent = slab[:]
                weakref.finalize(lent, idle.append, slab)
                self._rest = lent.data
            view, self._rest = self._rest[:size], self._rest[size + -size % mmap.PAGESIZE :]
        return view
