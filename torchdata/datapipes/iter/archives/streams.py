"""Takes in `(path, stream)` items, for the pipes that unpack or parse them."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes.iter.storage.redaction import public_name

CHUNK_BYTES = 1 << 16
_SPOOL_IN_MEMORY_BYTES = 1 << 24


def shown(path: object) -> str:
    """`path` for a message, without credentials. In a member's path, a URL's "://" has been normalized to ":/"."""
    return public_name(re.sub(r"^(\w[\w+.-]+):/(?!/)", r"\1://", str(path)))


def unwrapped(stream: Any) -> Any:
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream


def is_text(stream: Any) -> bool:
    # Reading from a text file, even nothing, would fix its encoding.
    return isinstance(unwrapped(stream), io.TextIOBase) or isinstance(stream.read(0), str)


def type_names(item: Any) -> str:
    if isinstance(item, (tuple, list)):
        return f"({', '.join(type(part).__name__ for part in item[:5])}{', ...' if len(item) > 5 else ''})"
    return type(item).__name__


def open_streams(stage: object, items: Iterable[Any], *, binary: bool = False) -> Iterator[tuple[Any, Any]]:
    """`items`, each checked to be a path and an open stream."""
    name = type(stage).__name__
    for item in items:
        if not (isinstance(item, (tuple, list)) and len(item) == 2 and hasattr(item[1], "read")):
            raise TypeError(
                f"{name} takes (path, stream) pairs, such as `open_files` yields, but got {type_names(item)}. "
                "Open paths first, and wrap data that is already read in io.BytesIO."
            )
        path, stream = item
        if getattr(unwrapped(stream), "closed", False):
            raise ValueError(f"{name} got {shown(path)} already closed. Open it anew for each pass.")
        if binary and is_text(stream):
            raise TypeError(f"{name} needs bytes, but {shown(path)} is open as text. Use `open_files('b')`.")
        yield path, stream


def read_up_to(stream: Any, size: int) -> bytes:
    """`size` bytes, or fewer at the end of `stream`, even if it gives short reads."""
    parts = []
    # In steps, so that a false size costs no more memory than the stream holds.
    while size and (part := stream.read(min(size, 1 << 20))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def can_seek(stream: Any) -> bool:
    try:
        return bool(stream.seekable())
    except AttributeError:
        return False


def spooled(stream: Any) -> StreamWrapper:
    """A seekable copy of the rest of `stream`, in memory while it is small."""
    # SpooledTemporaryFile is not a whole file object before Python 3.11.
    head = read_up_to(stream, _SPOOL_IN_MEMORY_BYTES)
    if len(head) < _SPOOL_IN_MEMORY_BYTES:
        return StreamWrapper(io.BytesIO(head))
    copy = StreamWrapper(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(head)
    shutil.copyfileobj(stream, copy, CHUNK_BYTES)
    copy.seek(0)
    return copy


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
