"""Reads and closes the streams in an item."""

import threading
import weakref
from contextlib import suppress
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.streams import can_seek

# Samples that share a stream may be decoded in several threads at once, and the stream has only one position.
_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


def whole_content(stream: Any) -> bytes:
    """All of a stream, wherever it stands. If it can seek, it stays open for other samples that share it."""
    if getattr(stream, "closed", False):
        raise ValueError(
            "its stream has been closed, as `filter` does with the streams of a sample that it drops. If several "
            "samples share a member, read it into bytes first."
        )
    if hasattr(stream, "getvalue"):
        data = stream.getvalue()
    elif can_seek(stream):
        with _locks.setdefault(stream, threading.Lock()):
            stream.seek(0)
            data = stream.read()
            stream.seek(0)
    else:
        with suppress(OSError, AttributeError):
            if stream.tell():
                raise ValueError("its stream has been read from and cannot seek back. Read it into bytes first.")
        data = stream.read()
        # A second reader must get an error, and not an empty value.
        stream.close()
    return data.encode() if isinstance(data, str) else bytes(data)


def janitor(obj: Any) -> None:
    """Close every `StreamWrapper` in `obj`, looking up to ten levels into dicts, lists and tuples.

    >>> import io
    >>> stream = StreamWrapper(io.BytesIO(b"data"))
    >>> janitor({"files": [stream]})
    >>> stream.closed
    True
    """
    StreamWrapper.close_streams(obj)
