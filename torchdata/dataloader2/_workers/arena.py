"""Shared memory for the large buffers of one link, reused once the consumer has dropped them.

It is one sparse file without a name, which both ends map once: no descriptor per tensor, nothing to unlink after a
crash, and on Linux no share of a container's small /dev/shm.
"""

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy

from torchdata.dataloader2._workers import linux

# Address space only: pages exist once they are written.
CAPACITY = 16 * 2**30
# Under `ulimit -v`, all of a loader's links together take one part in this many.
_PARTS_OF_LIMIT = 16
# Of each size, this many free blocks keep their pages.
_WARM_BLOCKS = 32
# Python's `mmap` lacks this flag. Linux, macOS and the BSDs agree on it.
_MAP_FIXED = 0x10


class Span(NamedTuple):
    offset: int
    size: int


def create(links: int = 1) -> Connection | None:
    """The file, or None if the system refuses. A Connection, as that is a descriptor which a child can be given."""
    if os.name != "posix":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    capacity = CAPACITY if limit == resource.RLIM_INFINITY else min(CAPACITY, limit // _PARTS_OF_LIMIT // links)
    try:
        if (fd := linux.memfd_create("torchdata")) is None:
            with tempfile.TemporaryFile() as temporary:
                fd = os.dup(temporary.fileno())
        file = Connection(fd)
        os.ftruncate(fd, capacity - capacity % mmap.PAGESIZE)
    except OSError:
        return None
    return file


def _mapped(file: Connection | None) -> mmap.mmap | None:
    try:
        return None if file is None else mmap.mmap(file.fileno(), 0)
    except (OSError, OverflowError, ValueError):
        return None


def _release_pages(memory: mmap.mmap, start: int, end: int) -> None:
    if hasattr(mmap, "MADV_REMOVE") and start < end:
        with suppress(OSError):
            memory.madvise(mmap.MADV_REMOVE, start, end - start)


def _block_size(size: int) -> int:
    return max(1 << (size - 1).bit_length(), mmap.PAGESIZE)


class Writer:
    """The sender's end: hands out blocks whose sizes are powers of two."""

    def __init__(self, file: Connection | None) -> None:
        self._file = file
        self._memory = _mapped(file)
        self._end = 0
        # By size: the free blocks that have their pages, and those that have given them back.
        self._warm: dict[int, list[int]] = defaultdict(list)
        self._cold: dict[int, list[int]] = defaultdict(list)
        self._block_sizes: dict[int, int] = {}
        self._reserved: dict[int, int] = {}

    def write(self, parts: Sequence[Any], size: int) -> Span | None:
        """Copy `size` bytes into one block. None if shared memory is short."""
        if self._memory is None or (offset := self._allocate(size)) is None:
            return None
        position = offset
        for part in parts:
            self._memory[position : position + len(part)] = part
            position += len(part)
        return Span(offset, size)

    def _allocate(self, size: int) -> int | None:
        block = _block_size(size)
        if free := self._warm[block] or self._cold[block]:
            offset = free.pop()
        elif self._end + block <= len(self._memory or ()):
            offset, self._end = self._end, self._end + block
            self._block_sizes[offset] = block
        else:
            return None
        if size > self._reserved.get(offset, 0) and hasattr(os, "posix_fallocate") and self._file is not None:
            try:
                # Writing to a page that the system cannot provide would kill the process with SIGBUS.
                os.posix_fallocate(self._file.fileno(), offset, size)
            except OSError:
                self._cold[block].append(offset)
                return None
            self._reserved[offset] = size
        return offset

    def free(self, offsets: list[int]) -> None:
        for offset in offsets:
            block = self._block_sizes[offset]
            if len(self._warm[block]) < _WARM_BLOCKS:
                self._warm[block].append(offset)
            elif self._memory is not None:
                _release_pages(self._memory, offset, offset + block)
                self._reserved.pop(offset, None)
                self._cold[block].append(offset)


class _Lease(weakref.ref[Any]):
    __slots__ = ("is_private", "span")
    span: Span
    # Whether this process has mapped the block copy-on-write.
    is_private: bool


class Reader:
    """The receiver's end: lends out blocks, and notes when the last reference to one is gone.

    `file` must stay open until `close`.
    """

    def __init__(self, file: Connection | None) -> None:
        self._file = file
        self._memory = _mapped(file)
        self._lent: dict[int, _Lease] = {}
        self._dropped: deque[Any] = deque()
        if self._memory is not None:
            _readers.add(self)

    def __bool__(self) -> bool:
        return self._memory is not None

    def lease(self, span: Span) -> memoryview:
        offset, size = span
        assert self._memory is not None
        owner = numpy.frombuffer(self._memory, numpy.uint8, size, offset)
        # No Python code in the callback, where a KeyboardInterrupt would be swallowed.
        lease = _Lease(owner, self._dropped.append)
        lease.span, lease.is_private = span, False
        self._lent[offset] = lease
        # numpy would link an array that is made from `owner` straight to the map, and let `owner` go.
        return owner.data

    def take_freed(self) -> list[int]:
        freed = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for lease in freed:
            if lease.is_private:
                self._remap(lease.span, mmap.MAP_SHARED)
            del self._lent[lease.span.offset]
        return [lease.span.offset for lease in freed]

    def _remap(self, span: Span, flags: int) -> bool:
        """Map a block anew at its address. That is one step, so another thread may be reading it."""
        # In a forked child, the file is closed.
        if (memory := self._memory) is None or self._file is None or self._file.closed:
            return False
        address = ctypes.c_void_p(numpy.frombuffer(memory, numpy.uint8, 1, span.offset).ctypes.data)
        size, offset = ctypes.c_size_t(span.size), ctypes.c_int64(span.offset)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _system_mmap()(address, size, access, flags | _MAP_FIXED, self._file.fileno(), offset) != address.value:
            raise OSError(ctypes.get_errno(), "Cannot map a block of shared memory anew")
        return True

    def detach(self) -> None:
        """Before a fork: move the blocks in use to private pages, which the child inherits like any other memory."""
        for lease in list(self._lent.values()):
            # Holding the owner keeps another thread from handing the block back meanwhile.
            if (owner := lease()) is None or lease.is_private:
                continue
            lease.is_private = True
            if self._file and self._remap(lease.span, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)):
                # A page follows the file until it has been written to.
                owner[:: mmap.PAGESIZE] |= 0
                with mmap.mmap(self._file.fileno(), lease.span.size, offset=lease.span.offset) as shared:
                    _release_pages(shared, 0, len(shared))

    def close(self) -> None:
        """Once the sender is gone. Blocks still in use stay valid, and the map lasts as long as they do."""
        _readers.discard(self)
        self.take_freed()
        for lease in list(self._lent.values()):
            # Nobody writes to the file any more, so a later fork needs no copy.
            if not lease.is_private:
                with suppress(OSError):
                    self._remap(lease.span, mmap.MAP_PRIVATE)
        memory, self._memory = self._memory, None
        # Workers of other loaders may have inherited the map, so dropping it would not free the pages.
        if memory is not None:
            start = 0
            for offset, size in sorted(lease.span for lease in self._lent.values()):
                _release_pages(memory, start, offset)
                start = offset + _block_size(size)
            _release_pages(memory, start, len(memory))


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


@functools.cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    return function


def _detach_all() -> None:
    for reader in list(_readers):
        reader.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detach_all)
