"""Undoes HTTP's Content-Encoding. urllib3 does so only within one connection, and takes cut data for whole."""

import zlib
from collections.abc import Iterator
from typing import Any

from torchdata.datapipes._io.compression import library_for

# Other values of the header, such as "utf-8" or "aws-chunked", are labels that do not change the bytes.
ENCODINGS = frozenset({"gzip", "x-gzip", "deflate", "zstd", "br", "compress", "x-compress"})


def decoded(chunks: Iterator[bytes], encodings: tuple[str, ...], name: str) -> Iterator[bytes]:
    return decoded(_undone(chunks, encodings[-1], name), encodings[:-1], name) if encodings else chunks


def _undone(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    zstd = library_for("zstd", name) if encoding == "zstd" else None
    # Few enough compressed bytes that one step gives at most about 32 MB.
    step = 1 << 10 if zstd else 1 << 15
    damage = zstd.ZstdError if zstd else zlib.error
    decoder: Any = None
    for data in (chunk[start : start + step] for chunk in chunks for start in range(0, len(chunk), step)):
        while data:
            if decoder is None:
                # Some servers send deflate without zlib's header, whose first byte names method 8.
                bits = 31 if encoding != "deflate" else 15 if data[0] & 0x0F == 8 else -15
                decoder = zstd.ZstdDecompressor() if zstd else zlib.decompressobj(bits)
            try:
                yield decoder.decompress(data)
            except damage:
                problem = "is damaged, or is none of gzip, deflate and zstd"
                raise OSError(f"The Content-Encoding {encoding!r} of {name} {problem}.") from None
            # Another member may follow.
            data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder is not None:
        raise ConnectionError(f"The download of {name} stopped in the middle of its {encoding} data. Fetch it again.")
