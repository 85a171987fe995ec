"""Reads, copies and closes streams of any kind."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

CHUNK_BYTES = 1 << 16


def unwrapped(stream: Any) -> Any:
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream


def is_text(stream: Any) -> bool:
    # Reading from a text file, even nothing, would fix its encoding.
    return isinstance(unwrapped(stream), io.TextIOBase) or isinstance(stream.read(0), str)


def read_up_to(stream: Any, size: int) -> bytes:
    """`size` bytes, or fewer at the end of `stream`, even if it gives short reads."""
    parts = []
    # In steps, so that a false size costs no more memory than the stream holds.
    while size and (part := stream.read(min(size, 1 << 20))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def copy_of(chunks: Iterable[Any], most_in_memory: int) -> IO[bytes]:
    """A file of these chunks, at its start. SpooledTemporaryFile is not a whole file object before Python 3.11."""
    copy: IO[bytes] = io.BytesIO()
    for chunk in chunks:
        if isinstance(head := copy, io.BytesIO) and head.tell() + len(chunk) > most_in_memory:
            (copy := tempfile.TemporaryFile()).write(head.getbuffer())  # noqa: SIM115
        copy.write(chunk)
    copy.seek(0)
    return copy


def can_seek(stream: Any) -> bool:
    try:
        return bool(stream.seekable())
    except AttributeError:
        return False


@contextmanager
def parent_of_members(stream: Any) -> Iterator[StreamWrapper]:
    """`stream` as a parent, which closes once the block has ended and its last member is closed or dropped."""
    # A wrapper that was copied or unpickled has lost the attributes that count its members.
    counts = isinstance(stream, StreamWrapper) and "child_counter" in vars(stream)
    parent = stream if counts else StreamWrapper(stream)
    try:
        yield parent
    finally:
        parent.autoclose()
