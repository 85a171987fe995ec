"""Unpacks gzip, zlib, bz2, xz, lzma and zstd data for every reader, and packs it for the writers.

All formats follow one rule. Streams in a row are read as one, and zeros between or after them are padding. Other bytes
after a complete stream are skipped with a warning, unless they are the damaged or cut start of another stream.
"""

import functools
import gzip
import importlib
import io
import warnings
import zlib
from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.formats import HEAD_BYTES, format_of, what_it_is
from torchdata.datapipes._io.member import Chunks, Member
from torchdata.datapipes._io.redaction import error_like, shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek, read_up_to
from torchdata.datapipes._optional import require

# For each format that `format_of` names, the compression that reads it.
_COMPRESSION_OF_FORMAT = {
    "gzip": "gzip",
    "zlib": "zlib",
    "bz2": "bz2",
    "xz": "xz",
    "lzma": "xz",
    "lzip": "xz",
    "zstd": "zstd",
}
_SIGNATURES = {"gzip": b"\x1f\x8b\x08", "bz2": b"BZh9", "xz": b"\xfd7zXZ\0", "zstd": b"\x28\xb5\x2f\xfd"}
# The most that `zstd --long` writes. A window takes memory only as it fills.
_ZSTD_WINDOW_LOG = 31
# zstandard puts no bound on what one call returns, and a kilobyte unpacks to 32 MiB at most.
_ZSTANDARD_STEP_BYTES = 1024


class _Deflate:
    """zlib's decompressor, with the interface of bz2's."""

    def __init__(self, *, is_gzip: bool) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS + 16 * is_gzip)
        self._is_gzip = is_gzip
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        try:
            chunk = self._zlib.decompress(data or self._zlib.unconsumed_tail, max_length)
        except zlib.error as error:
            # The gzip module's callers catch this type for a wrong header, checksum or length.
            if self._is_gzip and str(error).endswith((" check", "compression method", "flags set")):
                raise gzip.BadGzipFile(f"its gzip data has an {str(error).rpartition(': ')[2]}") from None
            raise
        self.needs_input = len(chunk) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return chunk


class _Zstandard:
    """zstandard's decompressor, with the interface of bz2's. Its own reader takes a cut frame for a whole one."""

    def __init__(self, context: Any) -> None:
        self._frame = context.decompressobj()
        self._input = memoryview(b"")
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        rest, parts, size = memoryview(data) if data else self._input, [], 0
        while rest and size < max_length and not self._frame.eof:
            parts.append(self._frame.decompress(rest[:_ZSTANDARD_STEP_BYTES]))
            rest, size = rest[_ZSTANDARD_STEP_BYTES:], size + len(parts[-1])
        self._input, self.needs_input, self.eof = rest, not rest, self._frame.eof
        if self.eof:
            self.unused_data = self._frame.unused_data + rest
        return b"".join(parts)


def _zstd_decompressors(path: object) -> Callable[[], Any]:
    try:
        zstd = importlib.import_module("compression.zstd")  # Python 3.14 and later.
    except ImportError:
        zstandard = require("zstandard", extra="zstd", needed_by=f"Reading {shown(path)}")
        return functools.partial(_Zstandard, zstandard.ZstdDecompressor(max_window_size=1 << _ZSTD_WINDOW_LOG))
    return functools.partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    )


def _decompressors(compression: str, path: object) -> Callable[[], Any]:
    """A function that makes a decompressor for one stream."""
    if compression == "zstd":
        return _zstd_decompressors(path)
    # Python can be built without bz2 and lzma.
    if compression == "bz2":
        return importlib.import_module("bz2").BZ2Decompressor
    if compression == "xz":
        return importlib.import_module("lzma").LZMADecompressor
    return functools.partial(_Deflate, is_gzip={"gzip": True, "zlib": False}[compression])


def compression_of(head: bytes) -> str | None:
    """How a file that starts with `head` is compressed: "gzip", "zlib", "bz2", "xz" (lzma too), "zstd" or None."""
    found = format_of(head)
    return _COMPRESSION_OF_FORMAT.get(found.name) if found else None


def _starts_a_stream(data: bytes, compression: str) -> bool:
    """Whether `data` starts a stream, a cut one, or one with a wrong byte in its signature."""
    if compression_of(data) == compression:
        return True
    signature = _SIGNATURES.get(compression)
    if signature is None:
        return data.startswith(b"x") and not data.isascii()
    if compression == "bz2" and data[3:4].isdigit():
        data = data[:3] + b"9" + data[4:]
    if len(data) < len(signature):
        return signature.startswith(data)
    return sum(found != right for found, right in zip(data, signature, strict=False)) <= 1


def _chunks(source: Any, compression: str, path: object, new_decompressor: Callable[[], Any], trusted: bool) -> Chunks:
    # The standard library's files stop without a word at damage near the start of any stream but the first.
    data = read_up_to(source, HEAD_BYTES)
    if not data:
        raise EOFError("it is empty")
    head = data
    if not trusted and (found := compression_of(head)) not in (None, compression):
        compression, new_decompressor = str(found), _decompressors(str(found), path)
    while True:
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not data and not (data := source.read(CHUNK_BYTES)):
                raise EOFError("the compressed data ends early")
            try:
                chunk, data = decompressor.decompress(data, CHUNK_BYTES), b""
            except Exception as error:
                if head and compression_of(head) != compression and (reason := what_it_is(head)):
                    raise error_like(error, f"Cannot read {shown(path)} as {compression} data: {reason}") from None
                raise
            if chunk:
                yield chunk
        head, data = b"", decompressor.unused_data
        while not (data := data.lstrip(b"\0")):
            if not (data := source.read(CHUNK_BYTES)):
                return
        data += read_up_to(source, max(HEAD_BYTES - len(data), 0))
        if not _starts_a_stream(data, compression):
            warnings.warn(
                f"{shown(path)} has trailing bytes after the end of its {compression} data, which are skipped. "
                "If they should hold more data, the file is damaged: fetch it again.",
                stacklevel=1,
            )
            return


def unpack(source: Any, compression: str, path: object, *, trusted: bool = True) -> Chunks:
    """The rest of `source`, decompressed, in non-empty chunks. `source` needs only `read`; `path` is for messages.

    A missing library is an error at once. Damage raises the library's own error, and a cut raises `EOFError`, both
    after the chunks before them. A `compression` that is not `trusted`, such as a suffix, gives way to the content.
    """
    return _chunks(source, compression, path, _decompressors(compression, path), trusted)


def compressor(compression: str) -> Any:
    """An object with `compress(data)` and `flush()`. The same data always gives the same bytes."""
    if compression == "gzip":
        return zlib.compressobj(wbits=zlib.MAX_WBITS + 16)
    if compression == "bz2":
        return importlib.import_module("bz2").BZ2Compressor()
    if compression == "xz":
        return importlib.import_module("lzma").LZMACompressor()
    try:
        zstd = importlib.import_module("compression.zstd")
    except ImportError:
        zstandard = require("zstandard", extra="zstd", needed_by="Writing zstd data")
        return zstandard.ZstdCompressor(write_checksum=True).compressobj()
    return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})


def compress(data: bytes, compression: str) -> bytes:
    packer = compressor(compression)
    return bytes(packer.compress(data) + packer.flush())


def decompressed(path: str, source: StreamWrapper, compression: str, *, trusted: bool = True) -> Member:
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
        return unpack(source, compression, path, trusted=trusted)

    return Member(path, start, restartable=origin is not None)
