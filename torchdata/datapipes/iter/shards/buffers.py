"""Memory for the bytes of local shards. It is used again, since fresh pages cost several times as much as a read."""

import threading
import weakref
from collections import deque

import numpy as np

# numpy asks for huge pages for an array of this size, which makes reading its bytes in random order quicker.
_SLAB_BYTES = 16 << 20
_MOST_IDLE_SLABS = 8


class Buffers:
    """Cuts buffers from slabs, for any thread. A slab is used again once no view of it is left."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE_SLABS)
        self._rest = memoryview(b"")
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        if size > _SLAB_BYTES // 4:
            return np.empty(size, np.uint8).data
        with self._lock:
            if len(self._rest) < size:
                slab = self._idle.pop() if self._idle else np.empty(_SLAB_BYTES, np.uint8)
                # Each view keeps this second array alive, however it is sliced.
                lent = slab[:]
                weakref.finalize(lent, self._idle.append, slab)
                self._rest = lent.data
            view, self._rest = self._rest[:size], self._rest[size:]
        return view
