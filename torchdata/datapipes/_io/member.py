"""The stream that the zip, rar and decompressing pipes yield: opened on first read, and naming its file in errors."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, read_up_to

Chunks = Generator[bytes, None, None]

_NOT_DAMAGE = (MemoryError, ImportError, Warning, FileNotFoundError, PermissionError)


@contextmanager
def naming(path: object, source: Any = None, expected: str = "") -> Iterator[None]:
    """Put `path` into the error of a library that reads it. It keeps its type where that takes a message.

    If `source`, a file name or a seekable stream, holds another format than the `expected` one, the error says which.
    """
    try:
        yield
    except _NOT_DAMAGE:
        raise
    except Exception as error:
        opening, found = f"Cannot read {shown(path)}", None
        with suppress(Exception), nullcontext(source) if hasattr(source, "seek") else open(source, "rb") as file:
            file.seek(0)
            found = what_it_is(read_up_to(file, HEAD_BYTES), expected)
        if found:
            raise error_like(error, f"{opening} as {expected}: {found}") from None
        if str(error).startswith((opening, f"Cannot read the tar archive {shown(path)}")):
            raise
        reason = f"{str(error).rstrip('.') or 'it ends early'}. If the file is damaged or incomplete, fetch it again."
        raise error_like(error, f"{opening}: {reason}") from error


def read_and_close(file: Any) -> Chunks:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


class _Unpacked(io.RawIOBase):
    """A file over the chunks that `start()` yields. It seeks by reading, so that checksums always cover the data."""

    mode = "rb"

    def __init__(self, name: str, start: Callable[[], Chunks], size: int | None, restartable: bool) -> None:
        self.name, self.start, self.size, self._restartable = name, start, size, restartable
        self._position = 0
        self._chunks: Chunks | None = None
        self._chunk = b""
        self._chunk_offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._restartable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.size is None:
            self._advance()
        offset += (0, self._position, self.size or 0)[whence]
        if offset < 0:
            raise OSError(f"Cannot seek before the start of {shown(self.name)}")
        self._position = offset
        return offset

    def _stop(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks, self._chunk, self._chunk_offset = None, b"", 0

    def _advance(self) -> bool:
        """Move to the next chunk, if there is one."""
        self._chunk_offset += len(self._chunk)
        self._chunk = b""
        try:
            with naming(self.name):
                self._chunks = self._chunks or self.start()
                self._chunk = next(self._chunks, b"")
        except BaseException:
            # A generator that has raised looks exhausted, which the next read would take for the end of the file.
            self._stop()
            raise
        if not self._chunk:
            self.size = self._chunk_offset
        return bool(self._chunk)

    def _rest_of_chunk(self) -> memoryview:
        if self._position < self._chunk_offset:
            self._stop()
        while self._position >= self._chunk_offset + len(self._chunk) and self._advance():
            pass
        return memoryview(self._chunk)[self._position - self._chunk_offset :]

    def readinto(self, buffer: Any) -> int:
        data = self._rest_of_chunk()[: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        position, whole = self._position, io.BytesIO()
        try:
            while data := self._rest_of_chunk():
                self._position += whole.write(data)
        except BaseException:
            self._position = position
            raise
        return whole.getvalue()

    def close(self) -> None:
        self._stop()
        super().close()


class Member(io.BufferedReader):
    """A binary file with the content that `start()` yields in non-empty chunks.

    It can seek if `start` may be called again (`restartable`). If calls of `start` do not disturb each other, it can
    be pickled (`pickles`), as a copy of its content.
    """

    raw: _Unpacked

    def __init__(
        self,
        name: str,
        start: Callable[[], Chunks],
        *,
        size: int | None = None,
        restartable: bool = True,
        pickles: bool = False,
    ) -> None:
        super().__init__(_Unpacked(name, start, size, restartable))
        self._pickles = pickles

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._pickles:
            raise TypeError(f"Cannot pickle the open stream of {shown(self.name)}. Read or parse it first.")
        copy = io.BytesIO()
        if not self.closed:
            with naming(self.name):
                copy.writelines(self.raw.start())
            copy.seek(self.tell())
        return io.BytesIO, (), copy.__getstate__()  # type: ignore[attr-defined]
