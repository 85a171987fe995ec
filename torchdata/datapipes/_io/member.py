"""The stream that the zip, rar and decompressing pipes yield: opened on first read, and naming its file in errors."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.sources import ChunkedSource, RawStream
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


def _named(name: str, start: Callable[[], Chunks]) -> Chunks:
    with naming(name):
        yield from start()


class Member(io.BufferedReader):
    """A binary file with the content that `start()` yields in non-empty chunks.

    It can seek if `start` may be called again (`restartable`). If calls of `start` do not disturb each other, it can
    be pickled (`pickles`), as a copy of its content.
    """

    raw: RawStream

    def __init__(
        self,
        name: str,
        start: Callable[[], Chunks],
        *,
        size: int | None = None,
        restartable: bool = True,
        pickles: bool = False,
    ) -> None:
        super().__init__(RawStream(ChunkedSource(name, partial(_named, name, start), size), restartable))
        self._pickles = pickles

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._pickles:
            raise TypeError(f"Cannot pickle the open stream of {shown(self.name)}. Read or parse it first.")
        copy = io.BytesIO()
        if not self.closed:
            copy.writelines(self.raw.source.start())
            copy.seek(self.tell())
        return io.BytesIO, (), copy.__getstate__()  # type: ignore[attr-defined]
