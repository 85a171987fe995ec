"""Bytes by position: the interface that readers work with, a source over chunks, and a file over such a source."""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import unwrapped

# An offset or size that goes on to the end of any file.
NO_END = 1 << 62
READ_AHEAD_VARIABLE = "TORCHDATA_READ_AHEAD_BYTES"
# With many files read at once the allocator adds up to 50 MB to this, and the sum is to stay below 128 MB.
_DEFAULT_READ_AHEAD_BYTES = 64 << 20


class ByteSource(Protocol):
    """One version of one file. A read raises `OSError` rather than give bytes of another version."""

    # The length in bytes, and a value that changes whenever the file does. Each is None where the store has none.
    size: int | None
    version: str | None

    def pread(self, size: int, offset: int) -> bytes:
        """`size` bytes from `offset` on. Fewer come back only at the true end of the file."""

    def will_need(self, offset: int, size: int) -> None:
        """Start fetching this range, as far as the budget allows. It never blocks and never raises."""

    def close(self) -> None:
        """Stop fetching at once, and give the buffers back."""


class ChunkedSource:
    """Reads by position in the non-empty chunks that `start()` yields, and keeps only the last of them.

    Going forwards reads what is skipped, so that checksums always cover the data. Going back starts again.
    """

    def __init__(self, name: str, start: Callable[[], Iterator[bytes]], size: int | None = None) -> None:
        self.name, self.start, self.size = name, start, size
        self._chunks: Iterator[bytes] | None = None
        self._chunk, self._offset = b"", 0

    def view(self, size: int, offset: int, wanted: int = 0) -> memoryview:
        """Up to `size` bytes without a copy, and none only at the end. The reader may want `wanted` from `offset`."""
        if offset < 0:
            raise ValueError(f"Cannot read {shown(self.name)} at the negative offset {offset}.")
        if offset < self._offset:
            self._start_over()
        try:
            while offset >= self._offset + len(self._chunk) and self._advance(offset, max(size, wanted)):
                pass
        except BaseException:
            # A generator that has raised looks exhausted, which the next read would take for the end of the file.
            self._start_over()
            raise
        return memoryview(self._chunk)[offset - self._offset :][:size]

    def close(self) -> None:
        self._start_over()

    def _start_over(self) -> None:
        self._chunks, self._chunk, self._offset = None, b"", 0

    def _advance(self, offset: int, wanted: int) -> bool:
        """Move to a later chunk on the way to `offset`, if there is one."""
        self._chunks = self._chunks or self.start()
        self._offset += len(self._chunk)
        self._chunk = next(self._chunks, b"")
        if not self._chunk:
            self.size = self._offset
        return bool(self._chunk)


class RawStream(io.RawIOBase):
    """An unbuffered file over `source`, which it owns. After a failed read, it reads again only after a seek."""

    mode = "rb"

    def __init__(self, source: ChunkedSource, seekable: bool) -> None:
        self.name, self.source, self._seekable = source.name, source, seekable
        self._position = 0
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < 0 and whence == io.SEEK_SET:
            raise ValueError(f"Cannot seek to the negative offset {offset} of {shown(self.name)}.")
        if whence == io.SEEK_END and self.source.size is None:
            self.source.view(0, NO_END)
        self._position, self._failure = max(offset + (0, self._position, self.source.size or 0)[whence], 0), None
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while piece := self._next(NO_END):
            whole.write(piece)
        return whole.getvalue()

    def close(self) -> None:
        self.source.close()
        super().close()

    def view(self, size: int, offset: int) -> bytes | memoryview:
        return self.source.view(size, offset)

    def _next(self, size: int) -> bytes | memoryview:
        # A buffer above loses what it had gathered when a read fails, so going on would leave a hole.
        if self._failure is not None:
            raise error_like(self._failure, f"An earlier read of {shown(self.name)} failed. {self._failure}")
        try:
            piece = self.view(size, self._position)
        except BaseException as error:
            # A copy, since the original's traceback would keep this file from closing when it is dropped.
            self._failure = error_like(error, str(error))
            raise
        self._position += len(piece)
        return piece


def source_of(stream: Any) -> ByteSource | None:
    """The source behind a stream that one of our openers yielded, or None for any other stream."""
    # Not `getattr`: a wrapper that changes the bytes, as by decrypting them, may forward attributes to our stream.
    return getattr(unwrapped(stream), "__dict__", {}).get("byte_source")


def read_ahead_bytes() -> int:
    """How many bytes this process may fetch ahead of need, over all its files. 0 turns read-ahead off."""
    text = os.environ.get(READ_AHEAD_VARIABLE, "").strip()
    if not text:
        return _DEFAULT_READ_AHEAD_BYTES
    if not text.isdecimal():
        raise ValueError(
            f"{READ_AHEAD_VARIABLE} must be a whole number of bytes, or 0 for no read-ahead, but it is {text!r}."
        )
    return int(text)
