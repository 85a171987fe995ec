"""Undoes HTTP's Content-Encoding.

urllib3 can too, but only within one connection, and it lets a cut gzip stream pass for a whole one.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from torchdata.datapipes._optional import require

# Compressed bytes per step, by encoding: few enough that one step gives at most about 32 MB.
_STEP_BYTES = {"gzip": 1 << 15, "x-gzip": 1 << 15, "deflate": 1 << 15, "zstd": 1 << 10}
_UNSUPPORTED = ("br", "compress", "x-compress")


def is_encoded(header: str) -> bool:
    return any(name in _STEP_BYTES or name in _UNSUPPORTED for name in header.lower().replace(" ", "").split(","))


def decoded(chunks: Iterator[bytes], header: str, name: str) -> Iterator[bytes]:
    # Other values, such as "utf-8" or "aws-chunked", are labels that do not change the bytes.
    for encoding in reversed(header.lower().replace(" ", "").split(",")):
        if encoding in _UNSUPPORTED:
            raise OSError(
                f"{name} came with Content-Encoding {encoding!r}, which cannot be undone. "
                "Ask the server for gzip, deflate or zstd with an Accept-Encoding header."
            )
        if encoding in _STEP_BYTES:
            chunks = _decompressed(chunks, encoding, name)
    return chunks


def _decompressed(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    zstandard = require("zstandard", extra="zstd", needed_by=name) if encoding == "zstd" else None
    damage = zlib.error if zstandard is None else zstandard.ZstdError
    step = _STEP_BYTES[encoding]
    decoder: Any = None
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            data = chunk[start : start + step]
            while data:
                if decoder is None:
                    decoder = zstandard.ZstdDecompressor().decompressobj() if zstandard else _inflater(encoding, data)
                try:
                    yield decoder.decompress(data)
                except damage as error:
                    raise OSError(f"The {encoding} Content-Encoding of {name} is damaged: {error}") from None
                # Another member may follow.
                data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder is not None:
        raise ConnectionError(f"The download of {name} stopped in the middle of its {encoding} data. Fetch it again.")


def _inflater(encoding: str, start: bytes) -> Any:
    if encoding != "deflate":
        return zlib.decompressobj(16 + zlib.MAX_WBITS)
    # Some servers leave out the zlib header, whose first byte names method 8.
    return zlib.decompressobj(zlib.MAX_WBITS if start[0] & 0x0F == 8 else -zlib.MAX_WBITS)
