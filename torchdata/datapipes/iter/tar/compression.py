"""Tells from an archive's first bytes how it is compressed, and undoes that."""

import importlib
import re
import tarfile
from typing import Any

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


class _ZstdFile:
    """zstandard's own stream reader takes a frame that is cut short for a whole one."""

    def __init__(self, file: Any, path: str) -> None:
        self._file = file
        self._decompressor = require(
            "zstandard", extra="zstd", needed_by=f"load_from_tar, for {path},"
        ).ZstdDecompressor()
        self._frame: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def read(self, size: int) -> bytes:
        while not self._output:
            data, self._input = self._input or self._file.read(_ZSTD_READ_BYTES), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("the zstd stream ends inside a frame")
                return b""
            if self._frame is None:
                self._frame = self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        data, self._output = self._output[:size], self._output[size:]
        return bytes(data)


def decompressed(compression: str, file: Any, path: str) -> Any:
    if compression == "zst":
        return _ZstdFile(file, path)
    # Python can be built without any of these.
    return importlib.import_module({"gz": "gzip", "bz2": "bz2", "xz": "lzma"}[compression]).open(file, "rb")
