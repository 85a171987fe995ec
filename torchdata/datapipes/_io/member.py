"""What the pipes that unpack files share: their streams, which open on first read, and errors that name the file."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.sources import ChunkedSource, SourceStream, Start
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek, copy_of, parent_of_members, read_up_to, unwrapped

Chunks = Generator[bytes, None, None]

_NOT_DAMAGE = (MemoryError, ImportError, Warning, FileNotFoundError, PermissionError)
_COPY_IN_MEMORY_BYTES = 1 << 24
# Modules whose files seek backwards by unpacking again from the start.
_SLOW_TO_SEEK = (__name__, "zipfile", "gzip", "bz2", "lzma")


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
    with closing(file):
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _named(name: str, start: Start) -> Chunks:
    with naming(name):
        yield from start()


class Member(SourceStream):
    """A binary file with the content that `start()` yields in non-empty chunks. It can seek by calling that again."""

    def __init__(
        self, name: str, start: Start, *, size: int | None = None, can_seek: bool = True, pickles: bool = False
    ) -> None:
        super().__init__(ChunkedSource(name, partial(_named, name, start), size, can_seek), pickles)


def random_access(stream: Any) -> AbstractContextManager[StreamWrapper]:
    """As `parent_of_members`, for formats whose index is at the end. A stream that cannot seek cheaply is copied."""
    if not can_seek(stream) or type(unwrapped(stream)).__module__ in _SLOW_TO_SEEK:
        stream = copy_of(read_and_close(stream), _COPY_IN_MEMORY_BYTES)
    return parent_of_members(stream)
