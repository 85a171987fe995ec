"""Reads a local file into the page cache ahead of its reader, in large, ordered, concurrent requests.

Members of a local shard are read in shuffled order, a few kilobytes at a time. That is quick in the page cache, and
waits for the device each time anywhere else. Nothing here affects what is read: errors are left for the reader to meet.
"""

import errno
import mmap
import os
import time
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torchdata.datapipes._io.sources import read_ahead_bytes

# On a mount, the kernel sizes its requests by our reads, and the latency of each is what counts.
_READ_BYTES = 1 << 20
# On a disk, CPU time counts. Sending to the null device takes a third of that of reading, and less in longer pieces.
_SEND_BYTES = 4 << 20
_THREADS = 8
# While a file seems to be cached, one byte in this many is checked.
_PROBE_EVERY_BYTES = 2 << 20
# Where the system cannot say whether a read would wait, a read that takes longer than this has waited.
_CACHED_READ_SECONDS = 50e-6


def is_cached(number: int, offset: int) -> bool | None:
    """Whether the byte at `offset` can be read without waiting, or None if the file system does not tell.

    Asking starts a read, which now and then ends in time. A wrong "yes" only delays read-ahead until the next probe.
    """
    try:
        os.preadv(number, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (OSError, AttributeError, NotImplementedError):
        return None
    return True


def _reads_at_once(number: int, offset: int) -> bool:
    start = time.perf_counter()
    with suppress(OSError):
        os.pread(number, 1, offset)
    return time.perf_counter() - start < _CACHED_READ_SECONDS


def bypasses_cache(number: int) -> bool:
    """Whether every read of this file goes to its store, as on a FUSE mount with `direct_io`."""
    if is_cached(number, 0) is not None:
        return False
    try:
        mmap.mmap(number, 1, access=mmap.ACCESS_READ).close()
    except (OSError, ValueError) as error:
        # A shared mapping needs the page cache.
        return getattr(error, "errno", None) == errno.ENODEV
    return False


class _Pool(ThreadPoolExecutor):
    """The threads of one process. They end once no file refers to the pool."""

    def __init__(self) -> None:
        super().__init__(_THREADS, "torchdata-page-cache")
        self.pid = os.getpid()
        # All threads read into this, and nothing looks at it. A mapping takes no memory until it is written to.
        self.scratch = memoryview(mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE))
        self.files: set[int] = set()


_pools: "weakref.WeakValueDictionary[int, _Pool]" = weakref.WeakValueDictionary()


def _fetch(descriptor: Any, start: int, end: int, scratch: memoryview) -> None:
    if end - start > _READ_BYTES:
        with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:
            start += os.sendfile(null.fileno(), descriptor.number, start, end - start)
    with suppress(OSError):
        for offset in range(start, end, _READ_BYTES):
            os.preadv(descriptor.number, [scratch[: end - offset]], offset)


class ReadAhead:
    """Keeps the bytes in front of a reader in the page cache, up to the offset `stop`.

    It only probes the file until it finds a part that is not cached. From there on it reads everything. `descriptor`
    has the `number` of a file that stays open for as long as it is referred to.
    """

    def __init__(self, descriptor: Any, stop: int) -> None:
        # None until the file has turned out not to be cached.
        self._pool: _Pool | None = None
        self._requests: deque[tuple[int, int, Future[None]]] = deque()
        self._descriptor, self._stop = descriptor, stop
        self._budget = read_ahead_bytes() if hasattr(os, "preadv") else 0
        # All before this offset has been probed, requested or passed over.
        self._covered = 0
        self._step = _READ_BYTES

    def will_need(self, offset: int, size: int) -> None:
        """Note that the reader is at `offset`, and will read `size` bytes from there."""
        self._covered = max(self._covered, offset)
        while self._pool is None or not self._budget:
            if not self._budget or self._covered >= min(offset + size, self._stop):
                return
            end = min(self._covered + _PROBE_EVERY_BYTES, self._stop)
            answer = is_cached(self._descriptor.number, end - 1)
            if answer is False or (answer is None and not _reads_at_once(self._descriptor.number, end - 1)):
                # The file systems that answer are those of disks.
                self._step = _READ_BYTES if answer is None else _SEND_BYTES
                break
            self._covered = end
        if self._pool is None or self._pool.pid != os.getpid():
            # After a fork, the threads that had these requests are gone.
            self._pool, self._requests = _pools.setdefault(os.getpid(), _Pool()), deque()
            self._pool.files.add(id(self))
        # Half of the budget at most, so that the next file can start before this one ends.
        share = max(self._budget // max(len(self._pool.files), 2), min(size, self._budget // 2))
        step = self._step if share >= 4 * self._step else _READ_BYTES
        # Aligned, so that no two requests share a page.
        while (start := self._covered) < (end := min(start - start % step + step, self._stop)) <= offset + share:
            try:
                future = self._pool.submit(_fetch, self._descriptor, start, end, self._pool.scratch)
            except RuntimeError:
                # The system has no more threads, or the interpreter is ending.
                return self.close()
            self._requests.append((start, end, future))
            self._covered = end

    def wait_for(self, offset: int, size: int) -> None:
        """As `will_need`, and return once these bytes are cached, as far as the budget reaches."""
        self.will_need(offset, size)
        while self._pool is not None and self._requests and self._requests[0][0] < offset + size:
            start, end, future = self._requests.popleft()
            if future.cancel():
                _fetch(self._descriptor, start, end, self._pool.scratch)
            else:
                future.result()

    def close(self) -> None:
        """Cancel the requests that have not begun, and wait for none."""
        pool, self._pool, self._descriptor, self._budget = self._pool, None, None, 0
        if pool is not None and pool.pid == os.getpid():
            pool.files.discard(id(self))
            for *_, future in self._requests:
                future.cancel()

    __del__ = close
