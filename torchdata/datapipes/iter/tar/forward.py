"""An archive in a stream that is read once, from front to back."""

import sys
import tarfile
from typing import Any

from torchdata.datapipes.iter.tar.source import unreadable

_MAX_READ_BYTES = 1 << 20


class ForwardArchive:
    """Reads by position, where no read starts before the previous one."""

    def __init__(self, path: str, file: Any, position: int = 0) -> None:
        self.path = path
        self.size = sys.maxsize
        self._file = file
        self._last = b""
        # Where the stream is, which is the end of `_last`.
        self._position = position
        self._failure: BaseException | None = None

    def _next(self, size: int) -> bytes:
        if self._position == self.size:
            return b""
        try:
            chunk = self._file.read(min(size, _MAX_READ_BYTES))
            if not len(chunk):
                self.size = self._position
        except Exception as error:
            # Kept until the bytes before it are used up, and for good: a failed stream may go on to feign its end.
            self._failure, self.size = error, self._position
            return b""
        self._position += len(chunk)
        return chunk

    def pread(self, size: int, offset: int) -> bytes:
        if self._failure is None or offset < self._position:
            kept = self._last[len(self._last) - (self._position - offset) :] if offset < self._position else b""
            if len(kept) >= size:
                return kept[:size]
            parts = [kept] if kept else []
            try:
                while self._position < offset and self._next(offset - self._position):
                    pass
                while self._position < offset + size and (chunk := self._next(offset + size - self._position)):
                    parts.append(chunk)
            finally:
                self._last = b"".join(parts)
            if self._last or self._failure is None:
                return self._last
        if isinstance(self._failure, tarfile.ReadError):
            raise tarfile.ReadError(*self._failure.args) from self._failure
        reason = f"{type(self._failure).__name__}: {self._failure}. If it is damaged, download or write it again."
        raise unreadable(self.path, self._position, reason) from self._failure


class ForwardFile:
    """All of a `ForwardArchive` as a file again, with the bytes that were last looked at."""

    def __init__(self, archive: ForwardArchive) -> None:
        self._archive = archive
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._archive.pread(size, self._position)
        self._position += len(data)
        return data
