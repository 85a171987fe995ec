"""The stream that the zip, rar and decompressing pipes yield: opened on first read, and naming its file in errors."""

import io
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, read_up_to

Chunks = Generator[bytes, None, None]

_NOT_DAMAGE = (MemoryError, ImportError, Warning, FileNotFoundError, PermissionError)
_JOIN_BYTES = 1 << 24


def _raise_named(path: object, error: BaseException) -> NoReturn:
    """Put `path` into the error of a library that reads it. It keeps its type where that takes a message."""
    openings = (f"Cannot read {shown(path)}", f"Cannot read the tar archive {shown(path)}")
    if not isinstance(error, Exception) or isinstance(error, _NOT_DAMAGE) or str(error).startswith(openings):
        raise error
    reason = str(error).rstrip(".") or "it ends early"
    raise error_like(
        error, f"{openings[0]}: {reason}. If the file is damaged or incomplete, fetch it again."
    ) from error


@contextmanager
def naming(path: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _raise_named(path, error)


def _head_of(source: Any) -> bytes:
    if isinstance(source, (str, os.PathLike)):
        with open(source, "rb") as file:
            return file.read(HEAD_BYTES)
    source.seek(0)
    return read_up_to(source, HEAD_BYTES)


@contextmanager
def naming_format(path: object, source: Any, *expected: str) -> Iterator[None]:
    """If opening `source`, a file name or a seekable stream, fails because it is another kind of file, say which."""
    try:
        yield
    except _NOT_DAMAGE:
        raise
    except Exception as error:
        reason = None
        with suppress(Exception):
            reason = what_it_is(_head_of(source), *expected)
        if reason is None:
            raise
        raise error_like(error, f"Cannot read {shown(path)} as {expected[0]}: {reason}") from None


def read_and_close(file: Any) -> Chunks:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


class _Unpacked(io.RawIOBase):
    """A file over the chunks that `start()` yields. It seeks by reading, so that checksums always cover the data."""

    mode = "rb"

    def __init__(self, name: str, start: Callable[[], Chunks], size: int | None, restartable: bool) -> None:
        self.name = name
        self.start = start
        self.size = size
        self._restartable = restartable
        self._position = 0
        # Unlike `size`, which an archive merely claims.
        self._verified_end: int | None = None
        self._chunks: Chunks | None = None
        self._chunk = b""
        self._chunk_offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._restartable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            while self.size is None:
                self._advance()
            offset += self.size
        elif whence == io.SEEK_CUR:
            offset += self._position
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
            if self._chunks is None:
                self._chunks = self.start()
            self._chunk = next(self._chunks, b"")
        except BaseException as error:
            # A generator that has raised looks exhausted, which the next read would take for the end of the file.
            self._stop()
            _raise_named(self.name, error)
        if not self._chunk:
            self.size = self._verified_end = self._chunk_offset
        return bool(self._chunk)

    def _rest_of_chunk(self) -> memoryview:
        if self._position == self._verified_end:
            return memoryview(b"")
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
        # The usual use of a member. A join is fastest, but briefly needs twice the memory.
        if self._position == 0 and self._chunks is None and self.size is not None and self.size <= _JOIN_BYTES:
            try:
                content = b"".join(self.start())
            except Exception as error:
                _raise_named(self.name, error)
            self._position = self._verified_end = len(content)
            return content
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
