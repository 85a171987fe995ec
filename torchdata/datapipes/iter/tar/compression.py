"""Tells from an archive's first bytes how it is compressed, and undoes that."""

import gzip
import re
import tarfile
from collections.abc import Callable
from typing import Any

from torchdata.datapipes._io.compression import unpack_bz2, unpack_xz
from torchdata.datapipes._io.member import Chunks
from torchdata.datapipes._io.streams import CHUNK_BYTES
from torchdata.datapipes._optional import require

# By the names that `tarfile` gives them in a mode.
_SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00|\x5d\x00\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
COMPRESSIONS = ("tar", *_SIGNATURES)
# zstandard puts no bound on what one call returns, and a kilobyte unpacks to 32 MiB at most.
_ZSTD_READ_BYTES = 1024


def compression_of(block: bytes) -> str:
    """One of `COMPRESSIONS`, given the first 512 bytes."""
    for name, signature in _SIGNATURES.items():
        if re.match(signature, block):
            try:
                # A member's name can look like a signature.
                tarfile.TarInfo.frombuf(block, "ascii", "replace")
            except tarfile.HeaderError:
                return name
    return "tar"


def _unpack_zstd(source: Any, zstandard: Any) -> Chunks:
    # zstandard's own stream reader takes a frame that is cut short for a whole one.
    decompressor, rest = zstandard.ZstdDecompressor(), b""
    frame: Any = None
    while data := rest or source.read(_ZSTD_READ_BYTES):
        frame, rest = frame or decompressor.decompressobj(), b""
        if chunk := frame.decompress(data):
            yield chunk
        if frame.eof:
            frame, rest = None, frame.unused_data
    if frame is not None:
        raise EOFError("the compressed data ends early")


def unpacker(compression: str, source: Any, path: str) -> Callable[[int], bytes]:
    """A function that gives the next decompressed bytes of `source`, for a `ForwardArchive`."""
    if compression == "gz":
        file = gzip.GzipFile(fileobj=source, mode="rb")
        # Unlike `read`, this hands over the sound bytes before a cut.
        return lambda size: file.read1(CHUNK_BYTES)
    if compression == "zst":
        chunks = _unpack_zstd(source, require("zstandard", extra="zstd", needed_by=f"load_from_tar, for {path},"))
    else:
        chunks = unpack_bz2(source) if compression == "bz2" else unpack_xz(source)
    return lambda size: next(chunks, b"")
