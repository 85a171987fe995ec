"""An archive in a stream that is read once, from front to back."""

import sys
import tarfile
from collections.abc import Callable
from typing import Any

from torchdata.datapipes.iter.tar.source import unreadable

_MAX_READ_BYTES = 1 << 20


class ForwardArchive:
    """Reads by position, where no read starts before the previous one.

    `read(size)` gives the stream's next bytes, more or fewer than `size`, and none only at its end. Each refill
    asks for `ahead` bytes more than are needed.
    """

    def __init__(self, path: str, read: Callable[[int], Any], position: int = 0, ahead: int = 0) -> None:
        self.path = path
        self.size = sys.maxsize
        self._read = read
        self._ahead = ahead
        self._buffer = b""
        # Where the stream is, which is the end of the buffer.
        self._position = position
        self._failure: BaseException | None = None

    def _refill(self, offset: int, end: int) -> None:
        parts = [self._buffer[offset - self._position :]] if offset < self._position else []
        try:
            while self._position < min(end, self.size):
                chunk = self._read(min(end - self._position, _MAX_READ_BYTES))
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
        if offset + size > self._position and self._failure is None:
            self._refill(offset, offset + size + self._ahead)
        if offset < self._position:
            start = len(self._buffer) - (self._position - offset)
            return self._buffer[start : start + size]
        if self._failure is None:
            return b""
        reason = str(self._failure).rstrip(".")
        if isinstance(self._failure, tarfile.ReadError) and self.path in reason:
            raise tarfile.ReadError(f"{reason}.") from self._failure
        reason = f"{type(self._failure).__name__}: {reason}. If it is damaged, download or write it again."
        raise unreadable(self.path, self._position, reason) from self._failure

    def buffered(self, offset: int) -> tuple[bytes, int]:
        """The bytes that have been taken from the stream, and where `offset` is or would be among them."""
        return self._buffer, len(self._buffer) - (self._position - offset)


class ForwardFile:
    """All of a `ForwardArchive` as a file again, with the bytes that were last looked at."""

    def __init__(self, archive: ForwardArchive) -> None:
        self._archive = archive
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._archive.pread(size, self._position)
        self._position += len(data)
        return data
