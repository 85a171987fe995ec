"""Fast path: finds regular files under the common headers, and leaves every other header to `headers.py`."""

import re
import struct
from collections.abc import Callable
from functools import lru_cache
from tarfile import ENCODING
from zlib import adler32

# Name, size, the byte that ends the size, checksum, type, and the first byte of the ustar prefix.
_fields = struct.Struct("100s24x11sB12x8sB188xB166x").unpack_from
_REGULAR, _PAX = b"0x"
# PAX records that hold only times, each with its right length.
_TIME = b"|".join(rb"%d [acm]time=[0-9.]{%d}\n" % (length, length - 10) for length in range(31, 10, -1))
# A single record is by far the commonest, and matches faster outside the loop.
_only_times = re.compile(b"%s|(?:%s)+" % (_TIME, _TIME)).fullmatch


@lru_cache(maxsize=4096)
def _expected_adler(field: bytes) -> int:
    """The low half of Adler-32, which is one plus the sum of the bytes, for a sound header with this checksum field."""
    if not re.fullmatch(rb"[0-7]{6}\0 |[0-7]{7}\0", field):
        return -1
    # The checksum counts its own field as eight spaces.
    total = 1 + int(field.rstrip(b"\0 "), 8) - 8 * ord(" ") + sum(field)
    return total if total < 65521 else -1


def scan(
    pread: Callable[[int, int], bytes],
    offset: int,
    limit: int,
    count: int,
    names: list[str],
    offsets: list[int],
    sizes: list[int],
) -> int:
    """Append up to `count` members whose data ends by `limit`. Returns the offset of the first header not taken."""
    # 1536 bytes hold a PAX header, its records and the member's own header. More may spare the next member its read.
    read_size = 4096 if count > 1 else 1536
    blocks, blocks_offset = b"", offset
    pax_header, pax_size = None, 0
    try:
        for _ in range(count):
            at = offset - blocks_offset
            if at + 1536 > len(blocks):
                blocks, blocks_offset, at = pread(read_size, offset), offset, 0
            header = blocks[at : at + 512]
            at += 512
            if header[156] == _PAX:
                # Writers tend to repeat one PAX header.
                if header != pax_header:
                    _, digits, stop, checksum, _, _ = _fields(header)
                    pax_header, pax_size = header, int(digits, 8)
                    if adler32(header) & 0xFFFF != _expected_adler(checksum) or stop & ~32 or not 0 < pax_size < 512:
                        break
                if not _only_times(blocks, at, at + pax_size) or blocks[at + pax_size]:
                    break
                header = blocks[at + 512 : at + 1024]
                at += 1024
            name, digits, stop, checksum, kind, has_prefix = _fields(header)
            start, size = blocks_offset + at, int(digits, 8)
            # A size ends with a NUL or a space.
            if kind != _REGULAR or stop & ~32 or adler32(header) & 0xFFFF != _expected_adler(checksum):
                break
            if size < 0 or start + size > limit:
                break
            name = name.partition(b"\0")[0]
            if has_prefix:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            names.append(name.decode(ENCODING, "surrogateescape"))
            offsets.append(start)
            sizes.append(size)
            offset = start + (size + 511 & -512)
    except (ValueError, IndexError, struct.error, OSError):
        # The plain path meets the same trouble, and explains it.
        pass
    return offset
