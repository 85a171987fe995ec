"""Keeps the members of a forward-only archive readable after the stream has moved on."""

import os
import tempfile
import threading
import weakref
from typing import Any

from torchdata.datapipes.iter.tar.source import Archive, read_whole, unreadable

# A member up to this size is kept in memory, and a larger one in pages of this size on disk.
PAGE_BYTES = 1 << 20

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class _TarBytes:
    """A member in memory."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _TarBytes, (self._data,)

    def read_exactly(self, size: int, offset: int) -> bytes:
        return self._data[offset : offset + size]


class SpillFile:
    """One nameless temporary file for all the large members of a pass. It grows only to the most held at once."""

    def __init__(self) -> None:
        self._file: Any = None
        self._pages = 0
        self._free: list[int] = []
        self._lock = threading.Lock()

    def store(self, data: bytes) -> int:
        """Write one page, and return its offset."""
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if not self._free:
                self._free.append(self._pages * PAGE_BYTES)
                self._pages += 1
            page = self._free.pop()
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], page + done)
        return page

    def load(self, size: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def release(self, pages: list[int], forks: int) -> None:
        # After a fork another process may still read these pages.
        if forks == _forks:
            self._free.extend(pages)


class LazyContent:
    """A large member. It takes from the stream only as much as is read, and keeps that so that it can seek back."""

    def __init__(self, archive: Archive, offset: int, size: int, name: str, spill: SpillFile) -> None:
        self._archive: Archive | None = archive
        self._offset, self._size, self._name, self._spill = offset, size, name, spill
        self._pages: list[int] = []
        self._pid = os.getpid()
        self._lock = threading.Lock()
        weakref.finalize(self, spill.release, self._pages, _forks)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TarBytes, (self.read_exactly(self._size, 0),)

    def _fetch(self, end: int) -> None:
        archive = self._archive
        if archive is None or end <= len(self._pages) * PAGE_BYTES:
            return
        if os.getpid() != self._pid:
            reason = f"the rest of {self._name!r} is in a stream of the parent process. Read it before forking."
            raise unreadable(archive.path, self._offset, reason)
        with self._lock:
            while (done := len(self._pages) * PAGE_BYTES) < end:
                size = min(PAGE_BYTES, self._size - done)
                data = read_whole(archive, size, self._offset + done, f"the member {self._name!r}")
                try:
                    self._pages.append(self._spill.store(data))
                except OSError as error:
                    advice = f"Cannot keep {self._name!r} of {archive.path} in a temporary file: {error.strerror}."
                    raise OSError(error.errno, f"{advice} Set TMPDIR to a folder with room.") from error

    def detach(self) -> None:
        """Take the rest, so that the stream can move on."""
        self._fetch(self._size)
        self._archive = None

    def read_exactly(self, size: int, offset: int) -> bytes:
        end = offset + size
        self._fetch(end)
        parts = []
        while offset < end:
            page, within = divmod(offset, PAGE_BYTES)
            length = min(end - offset, PAGE_BYTES - within)
            parts.append(self._spill.load(length, self._pages[page] + within))
            offset += length
        return b"".join(parts)


def content_of(archive: Archive, offset: int, size: int, name: str, spill: SpillFile) -> _TarBytes | LazyContent:
    if size > PAGE_BYTES and hasattr(os, "pread"):
        return LazyContent(archive, offset, size, name, spill)
    return _TarBytes(read_whole(archive, size, offset, f"the member {name!r}"))
