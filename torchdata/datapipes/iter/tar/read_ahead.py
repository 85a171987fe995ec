"""Reads a local file into the page cache ahead of its reader, in large, ordered, concurrent requests.

Members of a local shard are read in shuffled order, a few kilobytes at a time. That is quick in the page cache, and
waits for the device each time anywhere else. Nothing here affects what is read: errors are left for the reader to meet.
"""

import errno
import mmap
import os
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

from torchdata.datapipes._io.sources import read_ahead_bytes

# On a mount, the kernel sizes its requests by our reads, and the latency of each is what counts.
_READ_BYTES = 1 << 20
# On a disk, CPU time counts. Sending to the null device takes a third of that of reading, and less in longer pieces.
_SEND_BYTES = 4 << 20
_THREADS = 8
# How long a thread waits for work while a file is being read ahead, and while none is.
_BUSY_IDLE_SECONDS = 2.0
_IDLE_SECONDS = 0.05
# While a file seems to be cached, one byte in this many is checked.
_PROBE_EVERY_BYTES = 2 << 20
# Where the system cannot say whether a read would wait, a read that takes longer than this has waited.
_CACHED_READ_SECONDS = 50e-6


class Descriptor(Protocol):
    """An open file that stays open for as long as it is referred to."""

    number: int


def _is_cached(number: int, offset: int) -> bool | None:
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
    if _is_cached(number, 0) is not None:
        return False
    try:
        mmap.mmap(number, 1, access=mmap.ACCESS_READ).close()
    except (OSError, ValueError) as error:
        # A shared mapping needs the page cache.
        return getattr(error, "errno", None) == errno.ENODEV
    return False


class _Request:
    """One read, made by whichever thread comes to it first."""

    def __init__(self, descriptor: Descriptor, offset: int, size: int) -> None:
        # None once it is done or cancelled.
        self.descriptor: Descriptor | None = descriptor
        self.offset, self._end = offset, offset + size
        self._lock = threading.Lock()

    def complete(self, scratch: memoryview) -> None:
        with self._lock:
            if (descriptor := self.descriptor) is None:
                return
            at = self.offset
            if self._end - at > _READ_BYTES:
                with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:
                    at += os.sendfile(null.fileno(), descriptor.number, at, self._end - at)
            with suppress(OSError):
                for offset in range(at, self._end, _READ_BYTES):
                    os.preadv(descriptor.number, [scratch[: self._end - offset]], offset)
            self.descriptor = None


class _Pool:
    """This process's threads and budget. A thread ends when it has had no work for a while."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        # All threads read into this, and nothing looks at it. A mapping takes no memory until it is written to.
        self.scratch = memoryview(mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE))
        # For each file that is being read ahead, how many bytes its requests are in front of its reader.
        self.leads: dict[int, int] = {}
        # A thread holds one of these for as long as it runs. Taking and returning one needs no lock.
        self._free = list(range(_THREADS))

    def start_thread(self) -> None:
        """Start a thread if requests are waiting. Starting blocks for a while, so each thread starts the next."""
        if self.requests.empty():
            return
        try:
            ticket = self._free.pop()
        except IndexError:
            return
        try:
            # A daemon, so that a mount that hangs never delays the exit.
            threading.Thread(target=self._work, args=(ticket,), name="torchdata-page-cache", daemon=True).start()
        except RuntimeError:
            # The system has no more threads, so the reader makes each request itself.
            self._free.append(ticket)

    def _work(self, ticket: int) -> None:
        try:
            self.start_thread()
            with suppress(queue.Empty):
                while True:
                    if request := self.requests.get(timeout=_BUSY_IDLE_SECONDS if self.leads else _IDLE_SECONDS):
                        request.complete(self.scratch)
        finally:
            self._free.append(ticket)

    def forget(self, key: int) -> None:
        """Give a file's share of the budget back. After the last one, the threads are woken so that they end soon."""
        self.leads.pop(key, None)
        if not self.leads:
            for _ in range(_THREADS - len(self._free)):
                self.requests.put(None)


_pool: _Pool | None = None


def _own_pool() -> _Pool:
    global _pool
    if _pool is None or _pool.pid != os.getpid():
        _pool = _Pool()
    return _pool


class ReadAhead:
    """Keeps the bytes in front of a reader in the page cache, up to the offset `stop`.

    It only probes the file until it finds a part that is not cached. From there on it reads everything.
    """

    def __init__(self, descriptor: Descriptor, stop: int) -> None:
        # None until the file has turned out not to be cached.
        self._pool: _Pool | None = None
        self._requests: deque[_Request] = deque()
        self._descriptor: Descriptor | None = descriptor
        self._stop = stop
        self._budget = read_ahead_bytes() if hasattr(os, "preadv") else 0
        # All before this offset has been probed, requested or passed over.
        self._covered = 0
        self._step = _READ_BYTES

    def will_need(self, offset: int, size: int, *, at_once: bool = False) -> None:
        """Note that the reader is at `offset`, and will read `size` bytes from there: later, or `at_once`."""
        if (descriptor := self._descriptor) is None or not self._budget:
            return
        self._covered = max(self._covered, offset)
        while self._pool is None:
            if self._covered >= min(offset + size, self._stop):
                return
            end = min(self._covered + _PROBE_EVERY_BYTES, self._stop)
            answer = _is_cached(descriptor.number, end - 1)
            if answer is False or (answer is None and not _reads_at_once(descriptor.number, end - 1)):
                # The file systems that answer are those of disks.
                self._step = _READ_BYTES if answer is None else _SEND_BYTES
                break
            self._covered = end
        if self._pool is not (pool := _own_pool()):
            # After a fork, the threads that had these requests are gone.
            self._pool, self._requests = pool, deque()
        # Passes that stand still may hold the whole budget, and must not leave this one to read in crumbs.
        self._request(pool, descriptor, offset, min(size, self._budget // 2) if at_once else 0)

    def _request(self, pool: _Pool, descriptor: Descriptor, offset: int, least: int) -> None:
        pool.leads[id(self)] = 0
        leads = list(pool.leads.values())
        # Half of the budget at most, so that the next file can start before this one ends.
        share = max(min(self._budget // max(len(leads), 2), self._budget - sum(leads)), least)
        step = self._step if share >= 4 * self._step else _READ_BYTES
        while self._covered < self._stop:
            # Aligned, so that no two requests share a page.
            size = min(step - self._covered % step, self._stop - self._covered)
            if self._covered + size > offset + share and self._covered >= offset + least:
                break
            self._requests.append(request := _Request(descriptor, self._covered, size))
            pool.requests.put(request)
            self._covered += size
        pool.leads[id(self)] = self._covered - offset
        pool.start_thread()

    def wait_for(self, offset: int, size: int) -> None:
        """As `will_need`, and return once these bytes are cached, as far as the budget reaches."""
        self.will_need(offset, size, at_once=True)
        while self._pool is not None and self._requests and self._requests[0].offset < offset + size:
            self._requests[0].complete(self._pool.scratch)
            self._requests.popleft()

    def close(self) -> None:
        """Cancel the requests that have not begun. It takes no lock, since the garbage collector may call it."""
        requests, self._requests, self._descriptor = self._requests, deque(), None
        for request in requests:
            request.descriptor = None
        if self._pool is not None:
            self._pool.forget(id(self))
            self._pool = None

    __del__ = close
