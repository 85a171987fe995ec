"""Bytes by position: the interface that readers work with, a source over chunks, and a file over such a source."""

import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Protocol

from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import copy_of, unwrapped

# An offset or size that goes on to the end of any file.
NO_END = 1 << 62
READ_AHEAD_VARIABLE = "TORCHDATA_READ_AHEAD_BYTES"
# With many files read at once the allocator adds up to 50 MB to this, and the sum is to stay below 128 MB.
_DEFAULT_READ_AHEAD_BYTES = 64 << 20

Start = Callable[[], Iterator[bytes]]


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


class ChunkedSource(io.RawIOBase):
    """An unbuffered file of the non-empty chunks that `start()` yields. It keeps only the last of them.

    Going forwards reads what is skipped, so that checksums always cover the data. Going back starts again. After a
    failed read, it reads again only after a seek.
    """

    mode = "rb"
    _clean_up: Any = staticmethod(lambda step: step())

    def __init__(self, name: str, start: Start, size: int | None = None, can_seek: bool = False) -> None:
        self.name, self.start, self.size, self.can_seek = name, start, size, can_seek
        self._chunks: Iterator[bytes] | None = None
        self._chunk, self._offset, self._position = b"", 0, 0
        self._failure: Exception | None = None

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

    def pread(self, size: int, offset: int) -> bytes:
        whole = io.BytesIO()
        while (done := whole.tell()) < size and (part := self.view(size - done, offset + done)):
            whole.write(part)
        return whole.getvalue()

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

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.can_seek

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < 0 and whence == io.SEEK_SET:
            raise ValueError(f"Cannot seek to the negative offset {offset} of {shown(self.name)}.")
        if whence == io.SEEK_END and self.size is None:
            self.view(0, NO_END)
        self._position, self._failure = max(offset + (0, self._position, self.size or 0)[whence], 0), None
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        return copy_of(iter(partial(self._next, NO_END), b""), NO_END).read()

    def close(self) -> None:
        super().close()
        self._clean_up(self._start_over)

    def _read(self, size: int, offset: int) -> bytes | memoryview:
        return self.view(size, offset)

    def _next(self, size: int) -> bytes | memoryview:
        # A buffer above loses what it had gathered when a read fails, so going on would leave a hole.
        if self._failure is not None:
            raise error_like(self._failure, f"An earlier read of {shown(self.name)} failed. {self._failure}")
        try:
            piece = self._read(size, self._position)
        except BaseException as error:
            # A copy, since the original's traceback would keep this file from closing when it is dropped.
            self._failure = error_like(error, str(error))
            raise
        self._position += len(piece)
        return piece


class SourceStream(io.BufferedReader):
    """A binary file over `source`, which it owns. If it `pickles`, it does so as a copy, or as its path in fsspec."""

    raw: ChunkedSource

    def __init__(self, source: ChunkedSource, pickles: bool, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> None:
        super().__init__(source, buffer_size)
        self._pickles = pickles

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if not self._pickles:
            raise TypeError(f"Cannot pickle the open stream of {shown(self.name)}. Read or parse it first.")
        if self.closed:
            return io.BytesIO, ()
        if "fs" in vars(self):
            return _reopened, (vars(self)["fs"].open, vars(self)["path"], self.tell())
        return _reopened, (io.BytesIO, self.raw.pread(NO_END, 0), self.tell())


def _reopened(open_file: Callable[[Any], IO[bytes]], argument: Any, position: int) -> IO[bytes]:
    file = open_file(argument)
    file.seek(position)
    return file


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
