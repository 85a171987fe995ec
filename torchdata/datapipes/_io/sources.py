"""What every reader of remote data works with: bytes by position, fetched ahead of need within one budget."""

import os
from typing import Any, Protocol

from torchdata.datapipes._io.streams import unwrapped

READ_AHEAD_VARIABLE = "TORCHDATA_READ_AHEAD_BYTES"
# With many files read at once the allocator adds up to 50 MB to this, and the sum is to stay below 128 MB.
_DEFAULT_READ_AHEAD_BYTES = 64 << 20


class ByteSource(Protocol):
    """One version of one file. A read raises `OSError` rather than give bytes of another version."""

    @property
    def size(self) -> int | None:
        """The length in bytes, or None where the store does not tell it."""

    @property
    def version(self) -> str | None:
        """A value that changes whenever the file does, or None where the store has none."""

    def pread(self, size: int, offset: int) -> bytes:
        """`size` bytes from `offset` on. Fewer come back only at the true end of the file."""

    def will_need(self, offset: int, size: int) -> None:
        """Start fetching this range, as far as the budget allows. It never blocks and never raises."""

    def close(self) -> None:
        """Stop fetching at once, and give the buffers back."""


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
