"""Reads any header with `tarfile`, within limits, and reports the damage that `tarfile` passes over."""

import re
import tarfile
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

from torchdata.datapipes.iter.tar.source import Archive, cut_short, read_whole, unreadable

MAX_HEADER_BYTES = 1 << 20
MAX_HEADERS = 32
MAX_NAME_CHARACTERS = 16_384
MAX_DIGITS = 1024

_PAX_TYPES = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)  # type: ignore[attr-defined]
_PAX_RECORD = re.compile(rb"(\d{1,20}) [^=]+=")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# The keywords of a global PAX header that change how later members are found or named.
_LASTING_KEYWORDS = ("path", "size", "hdrcharset")


class Header(NamedTuple):
    info: tarfile.TarInfo
    # The offset of the next header.
    end: int
    # What global PAX headers have set so far.
    defaults: dict[str, str]


def _check_pax(records: bytes) -> None:
    """Older releases of `tarfile` ignore malformed records, and take quadratic time over them and over long numbers."""
    if b"0" * (MAX_DIGITS + 1) in records.translate(_DIGITS_AS_ZERO):
        raise ValueError(f"a PAX record is over the limit of {MAX_DIGITS} digits in a row")
    at = 0
    while at < len(records):
        match = _PAX_RECORD.match(records, at)
        if not match or (at := at + int(match[1])) <= match.end() or records[at - 1 : at] != b"\n":
            raise ValueError("malformed PAX record")


class _Reader:
    """Stands in for the `TarFile`, and for its file, while one member's headers are read.

    A real one keeps every header, and takes a damaged header for the end of the archive.
    """

    encoding = tarfile.ENCODING
    errors = "surrogateescape"

    def __init__(self, archive: Archive, offset: int, defaults: dict[str, str]) -> None:
        self.archive = archive
        self.start = self.position = self.offset = offset
        self.pax_headers = dict(defaults)
        self.pax_size = self.headers = 0

    @property
    def fileobj(self) -> "_Reader":
        return self

    def tell(self) -> int:
        return self.position

    def read(self, size: int) -> bytes:
        if self.position + size - self.start > MAX_HEADER_BYTES:
            raise ValueError(f"one member's headers claim more than the limit of {MAX_HEADER_BYTES} bytes")
        data = read_whole(self.archive, size, self.position, "a header")
        self.position += size
        if self.pax_size:
            _check_pax(data[: self.pax_size].rstrip(b"\0"))
            self.pax_size = 0
        return data


class _CheckedInfo(tarfile.TarInfo):
    def _proc_member(self, reader: Any) -> Any:
        # tarfile's hook for subclasses, called between a header block and what follows it.
        if self.size < 0:
            raise ValueError("negative size")
        reader.headers += 1
        if reader.headers > MAX_HEADERS:
            raise ValueError(f"one member has more than the limit of {MAX_HEADERS} headers")
        reader.pax_size = self.size if self.type in _PAX_TYPES else 0
        return super()._proc_member(reader)  # type: ignore[misc]


def _check_member(info: tarfile.TarInfo, end: int) -> None:
    if info.size < 0:
        raise ValueError("negative size")
    if max(len(info.name), len(info.linkname)) > MAX_NAME_CHARACTERS:
        raise ValueError(f"a name is over the limit of {MAX_NAME_CHARACTERS} characters")
    if "\0" in info.name:
        raise ValueError("a name holds a NUL character")
    reached = stored = 0
    for start, length in extents_of(info) or ():
        stored += length
        if start < reached or length < 0 or start + length > info.size or info.offset_data + stored > end:
            raise ValueError("impossible map of a sparse file")
        reached = start + length


def extents_of(info: Any) -> list[tuple[int, int]] | None:
    """The start and length of each stored part of a sparse member; None for other members."""
    return None if info.sparse is None else [extent for extent in info.sparse if extent[1]]


def read_header(archive: Archive, offset: int, defaults: dict[str, str]) -> Header:
    """The member whose headers start at `offset`."""
    reader: Any = _Reader(archive, offset, defaults)
    try:
        info = _CheckedInfo.fromtarfile(reader)
        _check_member(info, reader.offset)
    except (tarfile.HeaderError, ValueError) as error:
        verdict = "It is damaged: download or write it again." if offset else "It is damaged, or is not a tar archive."
        raise unreadable(archive.path, offset, f"bad header ({str(error)[:200]}). {verdict}") from None
    lasting = {key: reader.pax_headers[key] for key in _LASTING_KEYWORDS if key in reader.pax_headers}
    return Header(info, reader.offset, lasting)


def is_end(archive: Archive, offset: int) -> bool:
    return not archive.pread(BLOCKSIZE, offset).strip(b"\0")


def check_end(archive: Archive, offset: int) -> str | None:
    """Read from the end of the last member to the end of the file. Returns a warning, if one is due."""
    at, stray = offset, None
    # To the very end, because that is where a compressed stream has its checksum.
    while data := archive.pread(1 << 16, at):
        if stray is None and data.count(0) < len(data):
            stray = at + len(data) - len(data.lstrip(b"\0"))
        at += len(data)
    if archive.size < offset:
        raise cut_short(archive, archive.size, "its last member")
    if at == 0:
        raise unreadable(archive.path, 0, "it is empty. Download or write it again.")
    if at == offset:
        return f"has no end marker at offset {offset}. It may be cut short, and its last sample may lack members."
    if at < offset + BLOCKSIZE:
        raise cut_short(archive, offset, "its end marker")
    if stray is None:
        return None
    if stray < offset + 2 * BLOCKSIZE:
        raise unreadable(archive.path, offset, "a header is all zeros. It is damaged: download or write it again.")
    return (
        f"has data at offset {stray}, after its end marker at offset {offset}, and that data was not read. "
        "Either it is damaged, or archives were joined with `cat`: join them with `tar --concatenate`."
    )
