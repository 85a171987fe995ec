"""An archive in a stream that is read once, from front to back, and whose members outlive the stream's position."""

import itertools
import os
import sys
import tarfile
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tarfile import BLOCKSIZE
from typing import Any

from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.tar.headers import (
    Archive,
    Listing,
    in_member,
    read_listing,
    read_whole,
    scan,
    split_names,
    unreadable,
)
from torchdata.datapipes.iter.tar.member import _TarBytes

_MAX_READ_BYTES = 1 << 20
_MAX_MEMBERS = 256
# How far ahead of the reader a source is told what will be needed. Several shards may share the source's budget.
_ANNOUNCED_BYTES = 32 << 20
# A member up to this size is kept in memory, and a larger one in pages of this size on disk.
PAGE_BYTES = 1 << 20


class SourceFile:
    """A `ByteSource` as a file that is read forwards. Closing it leaves the source open."""

    def __init__(self, source: ByteSource) -> None:
        self.byte_source, self._position = source, 0

    def read(self, size: int) -> bytes:
        self.byte_source.will_need(self._position, _ANNOUNCED_BYTES)
        data = self.byte_source.pread(size, self._position) if size else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        pass


class StreamedArchive:
    """Reads by position, where no read starts before the previous one.

    `read(size)` gives the stream's next bytes, more or fewer than `size`, and none only at its end. It is asked for
    `ahead` bytes more than are needed. With `fills`, it is asked until those have all come.
    """

    def __init__(
        self, path: str, read: Callable[[int], Any], position: int = 0, ahead: int = 0, fills: bool = False
    ) -> None:
        self.path, self.size = path, sys.maxsize
        self._read, self._ahead, self._fills = read, ahead, fills
        self._buffer = b""
        # Where the stream is, which is the end of the buffer.
        self._position = position
        self._failure: BaseException | None = None

    def _refill(self, offset: int, end: int) -> None:
        parts = [self._buffer[offset - self._position :]] if offset < self._position else []
        wanted = end + self._ahead
        try:
            while self._position < min(wanted if self._fills else end, self.size):
                chunk = self._read(min(wanted, self._position + _MAX_READ_BYTES) - self._position)
                if not len(chunk):
                    self.size = self._position
                elif self._position + len(chunk) > offset:
                    parts.append(chunk[max(offset - self._position, 0) :])
                self._position += len(chunk)
        except BaseException as error:
            # Raised once the bytes before it are used up, and ever after: a failed stream may go on to feign its end.
            self._failure = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._buffer = b"".join(parts)

    def pread(self, size: int, offset: int) -> bytes:
        if self._position < min(offset + size, self.size) and self._failure is None:
            self._refill(offset, offset + size)
        if offset < self._position:
            start = len(self._buffer) - (self._position - offset)
            return self._buffer[start : start + size]
        if self._failure is None:
            return b""
        if isinstance(self._failure, ImportError):
            raise self._failure
        if isinstance(self._failure, MemoryError):
            raise MemoryError(
                f"Out of memory in the tar archive {self.path} at offset {self._position}. If it is compressed, its "
                "header may ask for too large a window."
            ) from self._failure
        reason = Redaction().scrub(str(self._failure)).rstrip(".")
        if isinstance(self._failure, tarfile.ReadError) and self.path in reason:
            raise tarfile.ReadError(f"{reason}.") from self._failure
        reason = f"{type(self._failure).__name__}: {reason}. If it is damaged, download or write it again."
        raise unreadable(self.path, self._position, reason) from self._failure

    def listings(self, listing: Listing) -> Iterator[Listing]:
        """The listings after `listing`: of all members in the buffer, with their contents, or else of one member."""
        while (offset := listing.end) is not None:
            ready = None if listing.defaults else self._buffered_listing(offset)
            yield (listing := ready or read_listing(self, self.pread, listing, 1))

    def _buffered_listing(self, offset: int) -> Listing | None:
        buffer, base = self._buffer, self._position - len(self._buffer)
        found: tuple[list[str], list[int], list[int]] = ([], [], [])
        # A larger member belongs in the spill file.
        limit = min(self._position & -BLOCKSIZE, offset + PAGE_BYTES)
        end = scan(None, offset, limit, _MAX_MEMBERS, found, buffer, base)
        names, offsets, sizes = found
        contents = [buffer[at - base : at - base + size] for at, size in zip(offsets, sizes, strict=True)]
        return Listing(end, {}, *split_names(names), offsets, sizes, contents=contents) if names else None


@contextmanager
def _keeping(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = f"Cannot keep {what} in a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
        raise OSError(error.errno, advice) from error


class CopiedArchive:
    """A streamed archive that can be read in any order, because what has passed is kept in a temporary file."""

    def __init__(self, archive: StreamedArchive) -> None:
        self._archive, self.path, self.size = archive, archive.path, archive.size
        with _keeping(self.path):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def pread(self, size: int, offset: int) -> bytes:
        with _keeping(self.path):
            end = self._file.seek(0, os.SEEK_END)
            while end < offset + size and (data := self._archive.pread(_MAX_READ_BYTES, end)):
                end += self._file.write(data)
            self.size = self._archive.size
            self._file.seek(min(offset, end))
            return self._file.read(size)


class _SpillFile:
    """One nameless temporary file for all the large members that are alive. It grows only to the most held at once."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.free: deque[int] = deque()
        self._unused = itertools.count(0, PAGE_BYTES)

    def store(self, data: bytes) -> int:
        """Write one page, and return its offset."""
        try:
            page = self.free.pop()
        except IndexError:
            page = next(self._unused)
        done = 0
        while done < len(data):
            done += os.pwrite(self.file.fileno(), data[done:], page + done)
        return page

    def release(self, pages: list[int]) -> None:
        self.free.extend(pages)


# The file for new members, under the key None. Only members keep it alive.
_spill_files: "weakref.WeakValueDictionary[None, _SpillFile]" = weakref.WeakValueDictionary()


def _retire_spill_file() -> None:
    """After a fork both processes may read its pages, so none of them is ever used again."""
    if spill := _spill_files.pop(None, None):
        spill.free = deque(maxlen=0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_spill_file)


class LazyContent:
    """A large member. It takes from the stream only as much as is read, and keeps that so that it can seek back."""

    def __init__(self, archive: Archive, offset: int, size: int, name: str) -> None:
        self._archive: Archive | None = archive
        self._offset, self._size, self._name = offset, size, name
        self._spill: Any = None
        self._pages: list[int] = []
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _TarBytes, (self.read_exactly(self._size, 0),)

    def _fetch(self, end: int) -> None:
        archive = self._archive
        if archive is None or end <= len(self._pages) * PAGE_BYTES:
            return
        if os.getpid() != self._pid:
            reason = f"the rest of {self._name!r} is in a stream of the parent process. Read it before forking."
            raise unreadable(archive.path, self._offset, reason)
        with self._lock, _keeping(f"{self._name!r} of {archive.path}"):
            if self._spill is None:
                self._spill = _spill_files[None] = _spill_files.get(None) or _SpillFile()
                weakref.finalize(self, self._spill.release, self._pages)
            while (done := len(self._pages) * PAGE_BYTES) < end:
                size = min(PAGE_BYTES, self._size - done)
                data = read_whole(archive, size, self._offset + done, f"the member {self._name!r}")
                self._pages.append(self._spill.store(data))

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
            parts.append(os.pread(self._spill.file.fileno(), length, self._pages[page] + within))
            offset += length
        return b"".join(parts)


def content_of(archive: Archive, listing: Listing, *, eager: bool) -> _TarBytes | LazyContent:
    """The bytes of a listing's only member. Unless it is `eager`, those of a large one are left in the archive."""
    (offset,), (size,), name = listing.offsets, listing.sizes, listing.name
    try:
        if size <= PAGE_BYTES or not hasattr(os, "pread"):
            return _TarBytes(read_whole(archive, size, offset, f"the member {name!r}"))
        content = LazyContent(archive, offset, size, name)
        if eager:
            content.detach()
        return content
    except tarfile.ReadError as error:
        in_member(error, name)
        raise
