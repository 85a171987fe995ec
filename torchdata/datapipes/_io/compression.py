"""Unpacks gzip, zlib, bz2, xz, lzma and zstd data for every reader, and packs it for the writers.

Streams in a row are read as one, and zeros between or after them are padding. Any other bytes there are an error.
"""

import gzip
import importlib
import sys
import zlib
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.formats import HEAD_BYTES, format_of, what_it_is
from torchdata.datapipes._io.member import Chunks, Member
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek, read_up_to
from torchdata.datapipes._optional import require

# The most that `zstd --long` writes. A window takes memory only as it fills.
_ZSTD_WINDOW_LOG = 31
# How zlib is told which header the data has. "deflate" has none.
_WBITS = {"gzip": zlib.MAX_WBITS + 16, "zlib": zlib.MAX_WBITS, "deflate": -zlib.MAX_WBITS}


def _library_for(compression: str, needed_by: str) -> Any:
    """The module for a compression. Python can be built without bz2 and lzma, so they are loaded on use."""
    if compression == "zstd" and sys.version_info < (3, 14):
        return require("backports.zstd", extra="zstd", needed_by=needed_by)
    return importlib.import_module({"xz": "lzma", "zstd": "compression.zstd"}.get(compression, compression))


def _decompressor(compression: str, path: object) -> Any:
    """A decompressor for one stream. "lzma" stands for xz and for the format before it."""
    if compression in _WBITS:
        return zlib.decompressobj(_WBITS[compression])
    library = _library_for(compression, f"Reading {shown(path)}")
    if compression == "zstd":
        return library.ZstdDecompressor(options={library.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})
    if compression == "bz2":
        return library.BZ2Decompressor()
    return library.LZMADecompressor(library.FORMAT_XZ if compression == "xz" else library.FORMAT_AUTO)


def compression_of(head: bytes) -> str | None:
    """Which of "gzip", "bz2", "xz" and "zstd" has the signature in `head`. Raw numbers can look like zlib or lzma."""
    found = format_of(head)
    return found.name if found and found.name in ("gzip", "bz2", "xz", "zstd") else None


def unpack(source: Any, compression: str, path: object, *, trusted: bool = True) -> Chunks:
    """The rest of `source`, decompressed, in non-empty chunks. `source` needs only `read`; `path` is for messages.

    Damage raises the library's own error, and a cut raises `EOFError`, both after the chunks before them. A
    `compression` that is not `trusted`, such as a suffix, gives way to the content.
    """
    # The standard library's files stop without a word at damage near the start of any stream but the first.
    head = data = read_up_to(source, HEAD_BYTES)
    if not data:
        raise EOFError("it is empty")
    if not trusted:
        compression = compression_of(head) or compression
    # What is wrong if the stream fails before it gives anything.
    fault = what_it_is(head, "xz" if compression == "lzma" else compression)
    while True:
        decompressor = _decompressor(compression, path)
        while not decompressor.eof:
            try:
                chunk = decompressor.decompress(data, CHUNK_BYTES)
            except Exception as error:
                # The gzip module's callers catch this type for a wrong header, checksum or length.
                if compression == "gzip" and str(error).endswith((" check", "compression method", "flags set")):
                    error = gzip.BadGzipFile(f"its gzip data has an {str(error).rpartition(': ')[2]}")
                if fault:
                    error = error_like(error, f"Cannot read {shown(path)} as {compression} data: {fault}")
                raise error from None
            # zlib hands back the input that it had no room to unpack. The other decompressors keep it.
            data = getattr(decompressor, "unconsumed_tail", b"")
            if chunk:
                fault = None
                yield chunk
            elif not decompressor.eof and not (data := source.read(CHUNK_BYTES)):
                raise EOFError(fault or "the compressed data ends early")
        data = decompressor.unused_data
        fault = "trailing bytes follow its last sound part. Fetch it again, or cut them off if they were added to it."
        while not (data := data.lstrip(b"\0")):
            if not (data := source.read(CHUNK_BYTES)):
                return


def compressor(compression: str) -> Any:
    """An object with `compress(data)` and `flush()`. The same data always gives the same bytes."""
    if compression == "gzip":
        return zlib.compressobj(wbits=_WBITS["gzip"])
    library = _library_for(compression, f"Writing {compression} data")
    if compression == "zstd":
        return library.ZstdCompressor(options={library.CompressionParameter.checksum_flag: 1})
    return library.BZ2Compressor() if compression == "bz2" else library.LZMACompressor()


def compress(data: bytes, compression: str) -> bytes:
    packer = compressor(compression)
    return bytes(packer.compress(data) + packer.flush())


def decompressed(path: str, source: StreamWrapper, compression: str, *, trusted: bool = True) -> Member:
    """The rest of `source`, unpacked as it is read. It can seek if `source` can."""
    origin = source.tell() if can_seek(source) else None

    def start() -> Chunks:
        if origin is not None:
            source.seek(origin)
        return unpack(source, compression, path, trusted=trusted)

    return Member(path, start, can_seek=origin is not None)
