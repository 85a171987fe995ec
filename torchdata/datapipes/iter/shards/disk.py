"""Reads ranges of local shards: from the page cache if they are there, or else past it while the disk keeps up.

Scattered blocks enter the page cache a page at a time, which takes several times as long as having the disk write them
straight into our buffer. The cache repays that only if training waits for the disk, and a later epoch finds them there.
"""

import os
from contextlib import suppress
from time import perf_counter

from torchdata.datapipes._io.retries import unwanted
from torchdata.datapipes.iter.shards.buffers import Buffers
from torchdata.datapipes.iter.tar.read_ahead import is_cached

# Direct reads begin and end at a multiple of the disk's block size, which is at most this.
_ALIGNMENT = 4096
# The disk keeps up while the waits for it are below this part of all time, plus these seconds for starting.
_PART_WAITED, _SECONDS_WAITED = 0.1, 0.25
# The page cache is of little use for data that is this many times as large as the memory.
_TIMES_MEMORY = 4


class Disk:
    """One process's reads of a data set with so many bytes. Threads may share it."""

    def __init__(self, buffers: Buffers, data_bytes: float) -> None:
        self._buffers, self._direct_buffers = buffers, Buffers(huge_pages=True)
        self._is_direct = hasattr(os, "O_DIRECT")
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if self._is_direct else 0
        self._may_fit = data_bytes < _TIMES_MEMORY * memory
        self._waited, self._since = 0.0, perf_counter()

    def note_wait(self, seconds: float) -> None:
        """The reader of the samples has waited so long for a read."""
        self._waited += seconds
        if self._may_fit and self._waited > _SECONDS_WAITED + _PART_WAITED * (perf_counter() - self._since):
            self._is_direct = False

    def read(self, path: str, start: int, stop: int) -> memoryview | None:
        """The bytes from `start` to `stop`, or None if one call does not bring them all."""
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        try:
            # Only the waits for threads that read ahead are known, so other reads fill the cache. So does a file system
            # that does not answer, such as FUSE, which spares its server.
            if self._is_direct and unwanted.get() and is_cached(descriptor, (start + stop) // 2) is False:
                size = stop - start + (skipped := start % _ALIGNMENT)
                view = self._direct_buffers.take(size + -size % _ALIGNMENT)
                with suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
                    return view[skipped:size] if os.preadv(descriptor, [view], start - skipped) >= size else None
                self._is_direct = False
                return None
            view = self._buffers.take(stop - start)
            return view if os.preadv(descriptor, [view], start) == len(view) else None
        finally:
            os.close(descriptor)
