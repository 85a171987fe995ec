"""Streams of gzip, bz2 and xz data."""

import gzip
import io
from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.member import Chunks, Member
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek

Codec = Callable[[Any], Chunks]


def _concatenated(source: Any, new_decompressor: Callable[[], Any]) -> Chunks:
    # BZ2File and LZMAFile stop without a word at padding, or at damage near the start of any stream but the first.
    decompressor = new_decompressor()
    while True:
        data = b""
        if decompressor.eof:
            data = decompressor.unused_data
            while not (data := data.lstrip(b"\0")):
                if not (data := source.read(CHUNK_BYTES)):
                    return
            decompressor = new_decompressor()
        elif decompressor.needs_input and not (data := source.read(CHUNK_BYTES)):
            raise EOFError("the compressed data ends early")
        if chunk := decompressor.decompress(data, CHUNK_BYTES):
            yield chunk


def unpack_bz2(source: Any) -> Chunks:
    import bz2  # Python can be built without it.

    return _concatenated(source, bz2.BZ2Decompressor)


def unpack_xz(source: Any) -> Chunks:
    import lzma  # Python can be built without it.

    return _concatenated(source, lzma.LZMADecompressor)


def unpack_gzip(source: Any) -> Chunks:
    with gzip.GzipFile(fileobj=source, mode="rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
        # Set by each header. GzipFile takes a file without one for empty data.
        if file.mtime is None:
            raise EOFError("it is empty")


def decompressed(path: str, source: StreamWrapper, codec: Codec) -> Member:
    """The rest of `source`, unpacked as it is read. It can seek if `source` can."""
    origin = source.tell() if can_seek(source) else None
    started = False

    def start() -> Chunks:
        nonlocal started
        if origin is not None:
            source.seek(origin)
        elif started:
            raise io.UnsupportedOperation(f"Cannot read {shown(path)} again after an error: its source cannot seek")
        started = True
        return codec(source)

    return Member(path, start, restartable=origin is not None)
