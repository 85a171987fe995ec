"""Lists the members of an uncompressed tar, a few at a time.

`scan` takes the common headers quickly. Every other header goes to `tarfile`, within limits, and with checks for the
damage that `tarfile` passes over.
"""

import importlib
import posixpath
import re
import struct
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from tarfile import BLOCKSIZE, ENCODING
from typing import Any, NamedTuple, Protocol
from zlib import adler32

from torchdata.datapipes._io.compression import compression_of

MAX_HEADER_BYTES = 1 << 20
MAX_HEADERS = 32
MAX_NAME_CHARACTERS = 16_384
MAX_DIGITS = 1024
MAX_SPARSE_BYTES = 1 << 40
# A listing of several members spans no more than this, so that read-ahead can stay in front of it.
LISTING_BYTES = 8 << 20

_PAX_TYPES = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)  # type: ignore[attr-defined]
_PAX_RECORD = re.compile(rb"(\d{1,20}) [^=]+=")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# The webdataset library passes over a top folder or file named like `__meta__`, but not over `./__meta__`.
is_meta_name = re.compile(r"__[^/]*__(/|$)").match
# The keywords of a global PAX header that change how later members are found or named.
_LASTING_KEYWORDS = ("path", "size", "hdrcharset")


class Archive(Protocol):
    """The bytes of an uncompressed tar."""

    # As the user knows it.
    path: str
    # `sys.maxsize` until it is known.
    size: int

    def pread(self, size: int, offset: int) -> bytes:
        """Fewer bytes than asked for mean that the next read gives none, or raises the reason."""


def unreadable(path: str, offset: int, reason: object) -> tarfile.ReadError:
    return tarfile.ReadError(f"Cannot read the tar archive {path} at offset {offset}: {reason}")


def cut_short(archive: Archive, offset: int, inside: str) -> tarfile.ReadError:
    reason = f"it ends after {archive.size} bytes, inside {inside}. Download or write it again."
    return unreadable(archive.path, offset, reason)


def in_member(error: tarfile.ReadError, name: str) -> tarfile.ReadError:
    """Note on `error` that it lies in this member's data, which shows whether the sample before it is whole."""
    error.member_name = name  # type: ignore[attr-defined]
    return error


def read_whole(archive: Archive, size: int, offset: int, inside: str) -> bytes:
    """Exactly `size` bytes, which are what `inside` says."""
    data = archive.pread(size, offset)
    while len(data) < size:
        more = archive.pread(size - len(data), offset + len(data))
        if not more:
            raise cut_short(archive, offset, inside)
        data += more
    return data


def padded(size: int) -> int:
    """How much room `size` bytes take in an archive."""
    return size + BLOCKSIZE - 1 & -BLOCKSIZE


def key_length(path: str) -> int:
    """Where the extension starts: at the first dot of the file's name. Hidden files have none."""
    start = max(path.rfind("/"), path.rfind("\\")) + 1
    dot = path.find(".", start)
    return dot if dot > start else len(path)


def normalized(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def split_names(names: list[str]) -> tuple[list[str], list[str]]:
    """The stems and the extensions of members' names. As in `tar -x`, no name leads out of the archive.

    A member that belongs to no sample gets no extension.
    """
    joined = "\0" + "\0".join(names)
    has_metadata = "\0__" in joined
    if not (has_metadata or "/" in joined or "\\" in joined or "\0." in joined):
        # The usual case: no folders and no hidden files. Each name gives two parts if it has exactly one dot.
        parts = joined.replace(".", "\0.").split("\0")
        if len(parts) == 2 * len(names) + 1 and "." not in "".join(parts[1::2]):
            return parts[1::2], parts[2::2]
    stems, extensions = [], []
    last_folder = prefix = ""
    for name in names:
        cut = name.find(".")
        if has_metadata and is_meta_name(name):
            cut = len(name := normalized(name))
        elif cut <= 0 or "/" in name or "\\" in name:
            folder, _, file = name.rpartition("/")
            cut = file.find(".")
            if cut > 0 and "\\" not in file:
                # Neighbours share their folder, and normalizing it is slow.
                if folder != last_folder:
                    last_folder, prefix = folder, normalized(folder + "/x")[:-1]
                name, cut = prefix + file, len(prefix) + cut
            else:
                name = normalized(name)
                cut = key_length(name)
        stems.append(name[:cut])
        extensions.append(name[cut:])
    return stems, extensions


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
        # Where the last header block ended.
        self.data_start = offset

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
        reader.data_start = reader.position
        reader.pax_size = self.size if self.type in _PAX_TYPES else 0
        return super()._proc_member(reader)  # type: ignore[misc]


def _apply_size_record(info: tarfile.TarInfo, reader: _Reader) -> None:
    """A sparse member's `size` record counts its stored bytes. `tarfile` confuses that with the size of the file."""
    records = info.pax_headers
    if "size" not in records:
        return
    if not records["size"].isdecimal():
        raise ValueError("a PAX size is no whole number")
    full_size = records.get("GNU.sparse.realsize", records.get("GNU.sparse.size"))
    if info.sparse is not None and full_size is not None:
        info.size = int(full_size)
        reader.offset = reader.data_start + padded(int(records["size"]))


def _check_member(info: tarfile.TarInfo, end: int) -> None:
    if info.size < 0:
        raise ValueError("negative size")
    # Offsets must fit in 64 bits, with room to read on from them.
    if end > 1 << 62:
        raise ValueError("impossible size")
    if max(len(info.name), len(info.linkname)) > MAX_NAME_CHARACTERS:
        raise ValueError(f"a name is over the limit of {MAX_NAME_CHARACTERS} characters")
    if "\0" in info.name:
        raise ValueError("a name holds a NUL character")
    if info.sparse is not None and info.size > MAX_SPARSE_BYTES:
        raise ValueError("a sparse file is over the limit of 1 TiB")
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
        _apply_size_record(info, reader)
        _check_member(info, reader.offset)
    except (tarfile.HeaderError, ValueError) as error:
        verdict = "It is damaged: download or write it again." if offset else "It is damaged, or is not a tar archive."
        raise unreadable(archive.path, offset, f"bad header ({str(error)[:200]}). {verdict}") from None
    return Header(info, reader.offset, reader.pax_headers)


def is_end(archive: Archive, offset: int) -> bool:
    return not archive.pread(BLOCKSIZE, offset).strip(b"\0")


def check_end(archive: Archive, offset: int) -> None:
    """Raise unless an end marker lies at `offset`, with only zeros after it."""
    at = offset
    # To the very end, because that is where a compressed stream has its checksum.
    while data := archive.pread(1 << 16, at):
        if data.count(0) < len(data):
            reason = (
                f"a header is all zeros, as at the end of an archive, but data follows at offset "
                f"{at + len(data) - len(data.lstrip(bytes(1)))}. Either it is damaged, or archives were joined with "
                "`cat`: join them with `tar --concatenate`."
            )
            raise unreadable(archive.path, offset, reason)
        at += len(data)
    if archive.size < offset:
        raise cut_short(archive, archive.size, "its last member")
    if at == offset:
        reason = "it has no end marker, so it was cut short or its writer was never closed" if at else "it is empty"
        raise unreadable(archive.path, offset, f"{reason}. Download or write it again.")
    if at < offset + BLOCKSIZE:
        raise cut_short(archive, offset, "its end marker")


# Name, size, the byte that ends the size, checksum, type, and the first byte of the ustar prefix.
_fields = struct.Struct("100s24x11sB12x8sB188xB166x").unpack_from
_REGULAR, _FOLDER, _PAX, _LONG_NAME = b"05xL"
# The most bytes of PAX records or of a long name that `scan` takes. So few cannot pass any of the limits above.
_MAX_SCANNED_BYTES = 1024
# A PAX record that says nothing of a member's place, size or type, with its length, keyword and value.
_plain_record = re.compile(
    rb"([1-9]\d*) (path|[acm]time|[ug]id|[ug]name|comment|(?:LIBARCHIVE|SCHILY)\.[\w.]+)=([^\n]*)\n"
).match
# PAX records that hold only times, each with its right length.
_only_times = re.compile(
    b"(?:%s)+" % b"|".join(rb"%d [acm]time=[0-9.]{%d}\n" % (length, length - 10) for length in range(31, 10, -1))
).fullmatch
# For each length of one such record: the PAX header with the record's keyword, the record's end, and the next header.
_parts_with_time = {n: struct.Struct(f"521s{n - 10}x2s{511 - n}x512s").unpack_from for n in range(11, 32)}
_checksum_field = re.compile(rb"[0-7]{6}\0 |[0-7]{7}\0").fullmatch


class _ExpectedAdler(dict[bytes, int]):
    """For a checksum field, the low half of a sound header's Adler-32, which is one plus the sum of its bytes."""

    def __missing__(self, field: bytes) -> int:
        if not _checksum_field(field):
            return -1
        # The checksum counts its own field as eight spaces.
        total = 1 + int(field.rstrip(b"\0 "), 8) - 8 * ord(" ") + sum(field)
        if len(self) >= 4096:
            self.clear()
        self[field] = expected = total if total < 65521 else -1
        return expected


_expected_adler = _ExpectedAdler()


def is_plain_header(block: bytes) -> bool:
    """Whether `block` is a header with a right checksum in a usual notation. It is much quicker than `tarfile`."""
    return len(block) == BLOCKSIZE and adler32(block) & 0xFFFF == _expected_adler[block[148:156]]


def compression_of_tar(head: bytes) -> str | None:
    """How the tar that begins with `head` is compressed, if at all."""
    if is_plain_header(head):
        return None
    # The format before xz has no signature. If this trial is misled, the checksum of the first header shows it.
    with suppress(Exception):
        if not compression_of(head) and importlib.import_module("lzma").LZMADecompressor().decompress(head, 1):
            return "lzma"
    return compression_of(head)


def _path_in(records: bytes, size: int) -> str | None:
    """The path, if any, in the first `size` bytes of these blocks. Raises ValueError for what `tarfile` must read."""
    path, at = None, 0
    while at < size:
        match = _plain_record(records, at, size)
        if not match or (at := at + int(match[1])) != match.end():
            raise ValueError
        if match[2] == b"path":
            path = match[3].decode()
            if path[-1:] in ("", "/") or "\0" in path:
                raise ValueError
    if records.count(0, size) < len(records) - size or b"hdrcharset" in records:
        raise ValueError
    return path


def scan(
    pread: Callable[[int, int], bytes] | None,
    offset: int,
    limit: int,
    count: int,
    found: tuple[list[str], list[int], list[int]],
    blocks: bytes = b"",
    blocks_offset: int = 0,
    kept: dict[int, bytes] | None = None,
) -> int:
    """Add the names, offsets and sizes of up to `count` members whose data ends by `limit` to `found`.

    `blocks` are bytes of the archive from `blocks_offset` on, and `pread`, if given, reads more. Returns the offset of
    the first header that was not taken. `kept` gets, by its offset, the data of one block that was read with a header.
    """
    names, offsets, sizes = found
    # Reading more than one member's headers may spare the next member its read.
    read_size = (8 if count > 1 else 3) * BLOCKSIZE
    # The last PAX or long-name header, the size of what follows it, and how far on the member's own header is.
    extended, extra, step = None, 0, 2 * BLOCKSIZE
    # Writers tend to give each member one PAX header and one record with a time. The last such pair began so.
    usual, parts_of_usual = b"", None
    room, encoding = len(blocks) - 3 * BLOCKSIZE, ENCODING
    try:
        for _ in range(count):
            at, name = offset - blocks_offset, None
            if at > room and pread:
                blocks, blocks_offset, at = pread(read_size, offset), offset, 0
                room = len(blocks) - 3 * BLOCKSIZE
            if parts_of_usual:
                lead, tail, header = parts_of_usual(blocks, at)
            if parts_of_usual and lead == usual and tail == b"\n\0":
                at += 1024
            elif (header := blocks[at : at + 512])[156] > _FOLDER:
                if header != extended:
                    _, digits, stop, checksum, kind, _ = _fields(header)
                    extended, extra = header, int(digits, 8)
                    if adler32(header) & 0xFFFF != _expected_adler[checksum] or stop & ~32:
                        break
                    if kind not in (_PAX, _LONG_NAME) or not 0 < extra <= _MAX_SCANNED_BYTES:
                        break
                    step = 512 + padded(extra)
                if at + step + 512 > len(blocks) and pread:
                    blocks, blocks_offset, at = pread(step + 512, offset), offset, 0
                    room = 0
                if header[156] == _LONG_NAME:
                    name = blocks[at + 512 : at + step].partition(b"\0")[0].decode(encoding, "surrogateescape")
                elif not _only_times(blocks, at + 512, at + 512 + extra) or blocks[at + 512 + extra]:
                    name = _path_in(blocks[at + 512 : at + step], extra)
                elif blocks.startswith(b"%d " % extra, at + 512):
                    usual, parts_of_usual = blocks[at : at + 512 + len(b"22 mtime=")], _parts_with_time[extra]
                at += step
                header = blocks[at : at + 512]
            field, digits, stop, checksum, kind, has_prefix = _fields(header)
            start, size = blocks_offset + at + 512, int(digits, 8)
            # A size ends with a NUL or a space.
            if stop & ~32 or adler32(header) & 0xFFFF != _expected_adler[checksum] or size < 0 or start + size > limit:
                break
            if kind != _REGULAR:
                if kind != _FOLDER or size:
                    break
                offset = start
                continue
            if name is None:
                field = field.partition(b"\0")[0]
                if has_prefix:
                    field = header[345:500].partition(b"\0")[0] + b"/" + field
                name = field.decode(encoding, "surrogateescape")
            names.append(name)
            offsets.append(start)
            sizes.append(size)
            if size <= 512 and kept is not None and len(data := blocks[at + 512 : at + 512 + size]) == size:
                kept[start] = data
            offset = start + (size + 511 & -512)
    except (ValueError, IndexError, struct.error, OSError):
        # `read_header` meets the same trouble, and explains it.
        pass
    return offset


class Listing(NamedTuple):
    """Regular files that follow each other; or one sparse file, one link, or the end of the archive."""

    # The offset of the next header, or None at the end.
    end: int | None
    # What global PAX headers have set by then.
    defaults: dict[str, str]
    stems: Sequence[str] = ()
    extensions: Sequence[str] = ()
    # Where each member's data is stored, and how much of it.
    offsets: Sequence[int] = ()
    sizes: Sequence[int] = ()
    # A sparse file's full size and extents.
    sparse: tuple[int, list[tuple[int, int]]] | None = None
    # The name that a link leads to, and its kind.
    link: str | None = None
    is_hard: bool = False
    # Each member's data, if it has been read already.
    contents: Sequence[bytes] = ()
    # By their offsets, the labels and other tiny members that were read together with the headers.
    kept: Mapping[int, bytes] | None = None

    @property
    def name(self) -> str:
        """That of the first member."""
        return self.stems[0] + self.extensions[0]

    def singles(self) -> Iterator["Listing"]:
        """A listing of its own for each member."""
        for stem, extension, offset, size in zip(self.stems, self.extensions, self.offsets, self.sizes, strict=True):
            yield self._replace(stems=(stem,), extensions=(extension,), offsets=(offset,), sizes=(size,), kept=None)


def listing_of(archive: Archive, header: Header) -> Listing:
    """The listing of one member of any type."""
    info, end, records = header
    defaults = {key: records[key] for key in _LASTING_KEYWORDS if key in records}
    if info.islnk() or info.issym():
        return Listing(end, defaults, *split_names([info.name]), [info.offset], [0], None, info.linkname, info.islnk())
    if not info.isreg():
        return Listing(end, defaults)
    extents = extents_of(info)
    stored = info.size if extents is None else sum(length for _, length in extents)
    if info.offset_data + stored > archive.size:
        raise in_member(cut_short(archive, info.offset_data, f"the member {info.name!r}"), info.name)
    sparse = None if extents is None else (info.size, extents)
    return Listing(end, defaults, *split_names([info.name]), [info.offset_data], [stored], sparse)


def read_listing(
    archive: Archive, pread: Callable[[int, int], bytes], after: Listing, count: int, kept: Any = None
) -> Listing:
    """The next listing, of at most `count` members. `pread` is the quickest way to read; `kept` is as for `scan`."""
    found: tuple[list[str], list[int], list[int]] = ([], [], [])
    (names, offsets, sizes), offset, defaults = found, after.end or 0, after.defaults
    if not defaults:
        offset = scan(pread, offset, min(archive.size, offset + LISTING_BYTES), count, found, kept=kept)
    if names:
        return Listing(offset, defaults, *split_names(names), offsets, sizes, kept=kept)
    if is_end(archive, offset):
        check_end(archive, offset)
        return Listing(None, defaults)
    return listing_of(archive, read_header(archive, offset, defaults))


def listings_of(archive: Archive) -> Iterator[Listing]:
    """All listings of an archive that can be read in any order."""
    listing = Listing(0, {})
    while listing.end is not None:
        yield (listing := read_listing(archive, archive.pread, listing, 256))
