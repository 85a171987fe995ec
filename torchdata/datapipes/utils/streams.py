"""Closes the streams in an item."""

from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper


def janitor(obj: Any) -> None:
    """Close every `StreamWrapper` in `obj`, looking up to ten levels into dicts, lists and tuples.

    >>> import io
    >>> stream = StreamWrapper(io.BytesIO(b"data"))
    >>> janitor({"files": [stream]})
    >>> stream.closed
    True
    """
    StreamWrapper.close_streams(obj)
