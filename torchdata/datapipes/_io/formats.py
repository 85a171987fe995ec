"""Says what a file is from its first bytes, so that a reader's error can name it instead of calling it damaged."""

import re
import tarfile
import zlib
from typing import NamedTuple

# How many first bytes `format_of` needs. It takes fewer to be the whole file.
HEAD_BYTES = 512


class Format(NamedTuple):
    """A kind of file. `what` completes "it is ...", and `remedy` is a sentence for a reader that expected another."""

    name: str
    what: str
    remedy: str
    is_text: bool = False


_DECOMPRESS = "Put `.decompress()` before this stage."
_DOWNLOAD = "A server sent it in place of the file: check the URL and your access, and download it again."
_IMAGE = "Decode it as an image, or filter it out."
_OTHER = "Filter it out, or read it with a library for that format."

_EMPTY = Format("empty", "empty (0 bytes)", "Download or write it again, or filter it out.", is_text=True)
_TAR = Format("tar", "a tar archive", "Read it with `.load_from_tar()`.")
_LZMA = Format("lzma", "lzma-compressed data", _DECOMPRESS)
_ZLIB = Format("zlib", "zlib-compressed data", _DECOMPRESS)

_TEXT_START = rb"(?is)(?:\xef\xbb\xbf)?\s*"
# The signatures of binary formats go on far enough that no text begins with them.
_SIGNATURES = {
    rb"\x1f\x8b": Format("gzip", "gzip-compressed data", _DECOMPRESS),
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": Format("bz2", "bz2-compressed data", _DECOMPRESS),
    rb"\xfd7zXZ\x00": Format("xz", "xz-compressed data", _DECOMPRESS),
    rb"LZIP[\x00\x01]": Format("lzip", "lzip-compressed data", _DECOMPRESS),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": Format("zstd", "zstd-compressed data", _DECOMPRESS),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": Format("lz4", "lz4-compressed data", "Unpack it first, with `lz4 -d`."),
    rb"\x1f\x9d": Format("compress", "data packed by `compress` (.Z)", "Unpack it first, with `gzip -d`."),
    rb"\xff\x06\x00\x00sNaPpY": Format("snappy", "snappy-compressed data", "Unpack it first."),
    rb"(?s)PK\x03\x04.{26}(?:\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetypeapplication/vnd\.oasis)": Format(
        "zip", "a zip archive that holds a spreadsheet or a document", "Export it as CSV or text."
    ),
    rb"PK(?:\x03\x04|\x05\x06|\x07\x08)": Format("zip", "a zip archive", "Read it with `.load_from_zip()`."),
    rb"Rar!\x1a\x07": Format("rar", "a rar archive", "Read it with `.load_from_rar()`."),
    rb"7z\xbc\xaf\x27\x1c": Format("7z", "a 7z archive", "Unpack it first, with `7z x`."),
    rb"PAR1\x15": Format("parquet", "a Parquet file", "Read it with `.load_parquet_as_df()`."),
    rb"ARROW1\x00": Format("arrow", "an Arrow file", _OTHER),
    rb"\xd0\xcf\x11\xe0\xa1\xb1": Format("xls", "an Excel or Word file (.xls, .doc)", "Export it as CSV or text."),
    rb"\x93NUMPY": Format("npy", "a NumPy array (.npy)", _OTHER),
    rb"\x89HDF\r\n": Format("hdf5", "an HDF5 file", _OTHER),
    rb"SQLite format 3\x00": Format("sqlite", "an SQLite database", _OTHER),
    rb"%PDF-\d\.\d[\r\n]": Format("pdf", "a PDF document", _OTHER),
    rb"\x00\x05\x16\x07": Format(
        "appledouble", "macOS metadata (a `._` file)", "Filter out names that start with `._`."
    ),
    rb"\xff\xd8\xff": Format("jpeg", "a JPEG image", _IMAGE),
    rb"\x89PNG\r\n": Format("png", "a PNG image", _IMAGE),
    rb"(?s)GIF8[79]a.{0,6}[\x00-\x08]": Format("gif", "a GIF image", _IMAGE),
    rb"(?s)RIFF.{4}WEBPVP8": Format("webp", "a WebP image", _IMAGE),
    rb"II[*+]\x00[^\n]|MM\x00[*+]": Format("tiff", "a TIFF image", _IMAGE),
    rb"(?s)BM.{4}\x00{4}": Format("bmp", "a BMP image", _IMAGE),
    rb"(?s)\x00.{3}ftypavi[fs]": Format("avif", "an AVIF image", _IMAGE),
    rb"(?s)\x00.{3}ftyp(?:he[iv][cxms]|m[is]f1)": Format("heif", "a HEIF image", "Convert it to JPEG or PNG."),
    rb"\xff\x0a|\x00\x00\x00\x0cJXL ": Format("jxl", "a JPEG XL image", "Convert it to JPEG or PNG."),
    rb"(?s)\x00.{3}ftyp|\x1a\x45\xdf\xa3": Format("video", "a video or audio file", _OTHER),
    rb"(?s)RIFF.{4}WAVE|fLaC[\x00\x80]|OggS\x00|ID3[\x02-\x04]": Format("audio", "an audio file", _OTHER),
    rb"version https://git-lfs\.github\.com/spec/": Format(
        "git-lfs", "a Git LFS pointer, not the file itself", "Run `git lfs pull` in its repository.", is_text=True
    ),
    _TEXT_START + rb"(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html|head|body)[\s>]": Format(
        "html", "an HTML page", _DOWNLOAD, is_text=True
    ),
    _TEXT_START + rb"(?:<\?xml[^>]*>\s*)?<Error>\s*<Code>": Format(
        "xml-error", "an object store's XML error message", _DOWNLOAD, is_text=True
    ),
    _TEXT_START + rb"(?:<\?xml[^>]*>\s*)?<(?:!doctype\s+)?svg[\s>]": Format(
        "svg", "an SVG drawing", "Convert it to PNG, or filter it out.", is_text=True
    ),
}
_PATTERNS = [(re.compile(signature), found) for signature, found in _SIGNATURES.items()]


def _is_tar(head: bytes) -> bool:
    if len(head) < tarfile.BLOCKSIZE or b"\0" not in head:
        return False
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "ascii", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _is_lzma(head: bytes) -> bool:
    """Whether `head` starts the older lzma format. That has no signature, so this checks each field as liblzma does."""
    if len(head) < 14 or head[0] >= 9 * 5 * 5 or head[0] % 9 + head[0] // 9 % 5 > 4 or head[13]:
        return False
    dictionary, size = int.from_bytes(head[1:5], "little"), int.from_bytes(head[5:13], "little")
    rounded = dictionary >= 4096 and dictionary // (dictionary & -dictionary) in (1, 3, 2**32 - 1)
    return rounded and (size < 2**38 or size == 2**64 - 1)


def _is_zlib(head: bytes) -> bool:
    # The header is two bytes, which may be text ("x^"), so the data behind them must unpack and must not be text.
    if len(head) < 8 or head[0] & 0x8F != 8 or int.from_bytes(head[:2], "big") % 31:
        return False
    decompressor = zlib.decompressobj()
    try:
        decompressor.decompress(head)
    except zlib.error:
        return False
    return decompressor.eof or (len(head) >= HEAD_BYTES and re.search(rb"[\x01-\x08]", head) is not None)


def format_of(head: bytes) -> Format | None:
    """The format of a file that starts with `head`, which is `HEAD_BYTES` long or all of it. None if it is unknown."""
    head = bytes(head[:HEAD_BYTES])
    if not head:
        return _EMPTY
    # Tar comes first, because it begins with a name, which may look like any signature.
    if _is_tar(head):
        return _TAR
    for pattern, found in _PATTERNS:
        if pattern.match(head):
            return found
    return _LZMA if _is_lzma(head) else _ZLIB if _is_zlib(head) else None


def what_it_is(head: bytes, *expected: str) -> str | None:
    """The end of an error message, such as "it is a zip archive. Read it with `.load_from_zip()`."

    None if the format is unknown, or if its name is among `expected`: then the file is probably damaged.
    """
    found = format_of(head)
    return None if found is None or found.name in expected else f"it is {found.what}. {found.remedy}"
