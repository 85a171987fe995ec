"""Says what a file is from its signature, so that a reader's error can name it instead of calling it damaged."""

import re
from typing import NamedTuple

# How many first bytes `format_of` needs.
HEAD_BYTES = 512


class Format(NamedTuple):
    """A kind of file. `what` completes "it is ...", and `remedy` is a sentence for a reader that expected another."""

    name: str
    what: str
    remedy: str


_DECOMPRESS = "Put `.decompress()` before this stage."
_DOWNLOAD = "A server sent it in place of the file: check the URL and your access, and download it again."
_MARKUP = rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*){0,2}"
# Each goes on far enough that no text begins with it. Tar is early, since it begins with a name, which may be anything.
_SIGNATURES = {
    rb"\Z": Format("empty", "empty (0 bytes)", "Download or write it again, or filter it out."),
    rb"(?s).{257}ustar(\x0000|  \0)": Format("tar", "a tar archive", "Read it with `.load_from_tar()`."),
    rb"\x1f\x8b": Format("gzip", "gzip-compressed data", _DECOMPRESS),
    rb"x[\x01\x9c\xda]": Format("zlib", "zlib-compressed data", _DECOMPRESS),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": Format("bz2", "bz2-compressed data", _DECOMPRESS),
    rb"\xfd7zXZ\0": Format("xz", "xz-compressed data", _DECOMPRESS),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": Format("zstd", "zstd-compressed data", _DECOMPRESS),
    rb"\x04\x22\x4d\x18": Format("lz4", "lz4-compressed data", "Unpack it first, with `lz4 -d`."),
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": Format("zip", "a zip archive", "Read it with `.load_from_zip()`."),
    rb"Rar!\x1a\x07": Format("rar", "a rar archive", "Read it with `.load_from_rar()`."),
    rb"7z\xbc\xaf\x27\x1c": Format("7z", "a 7z archive", "Unpack it first, with `7z x`."),
    rb"PAR1\x15": Format("parquet", "a Parquet file", "Read it with `.load_parquet_as_df()`."),
    rb"\0\x05\x16\x07": Format("appledouble", "macOS metadata", "Filter out names that start with `._`."),
    rb"(?s)\0.{3}ftyphe[iv]": Format("heif", "a HEIF image", "Convert it to JPEG or PNG."),
    rb"version https://git-lfs\.github\.com/": Format("git-lfs", "a Git LFS pointer", "Run `git lfs pull`."),
    _MARKUP + rb"<(!doctype\s+html|html|head|body)[\s>]": Format("html", "an HTML page", _DOWNLOAD),
    _MARKUP + rb"<Error>\s*<Code>": Format("xml-error", "an object store's XML error message", _DOWNLOAD),
}
_PATTERNS = [(re.compile(signature), found) for signature, found in _SIGNATURES.items()]


def format_of(head: bytes) -> Format | None:
    """The format of a file that starts with `head`, or None if it is unknown."""
    return next((found for pattern, found in _PATTERNS if pattern.match(head, 0, HEAD_BYTES)), None)


def what_it_is(head: bytes, *expected: str) -> str | None:
    """The end of an error message, such as "it is a zip archive. Read it with `.load_from_zip()`."

    None if the format is unknown, or if its name is among `expected`: then the file is probably damaged.
    """
    found = format_of(head)
    return None if found is None or found.name in expected else f"it is {found.what}. {found.remedy}"
