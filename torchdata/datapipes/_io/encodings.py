"""Tells UTF-16, UTF-32 and binary data from the UTF-8 text that a file was taken for."""

import codecs
import re

from torchdata.datapipes._io.formats import Format, format_of

BOM = "\ufeff"
# How many first bytes the functions here look at.
SAMPLE_BYTES = 4096

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Control characters, except those that text does hold: white space, escape, the DOS end mark and field separators.
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_BINARY = Format("binary", "binary data of an unknown kind", "Unpack or convert it first, or filter it out.")


def _start_of_text(head: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head[:SAMPLE_BYTES])
    except UnicodeError:
        return None


def is_wide(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def marked_encoding(head: bytes, declared: str = "utf-8") -> str | None:
    """The encoding that a byte-order mark names, in a file that therefore cannot be in the `declared` one."""
    if head.startswith(codecs.BOM_UTF8):
        return None if codecs.lookup(declared).name.startswith("utf-8") else "utf-8"
    found = next((encoding for mark, encoding in _WIDE_MARKS.items() if head.startswith(mark)), None)
    # As Latin-1 the mark is "ÿþ", which text may begin with. Wide text also has NULs.
    if found is None or is_wide(declared) or not (codecs.lookup(declared).name.startswith("utf-8") or b"\0" in head):
        return None
    return found


def unmarked_encoding(head: bytes) -> str | None:
    """The UTF-16 or UTF-32 encoding of text without a byte-order mark, if its NUL bytes give it away."""
    if b"\0" not in head[:SAMPLE_BYTES] or head.startswith(codecs.BOM_UTF8):
        return None
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = _start_of_text(head, encoding)
        if text is None or len(text) < 2 or _CONTROL.search(text):
            continue
        # Almost any bytes decode as UTF-16, but not into ASCII or into lines.
        ascii_characters = len(text.encode("ascii", "ignore"))
        if 2 * ascii_characters > len(text) or (text.count("\n") == head[:SAMPLE_BYTES].count(b"\n") > 1):
            return encoding
        if "\n" in text and _start_of_text(head, "utf-8") is None:
            return encoding
    return None


def other_format(head: bytes, encoding: str = "utf-8") -> Format | None:
    """What a file that should be text in `encoding` is instead, if it is anything else."""
    if not head or head.startswith(tuple(_WIDE_MARKS)):
        return None
    if found := format_of(head):
        return found
    if is_wide(encoding) or unmarked_encoding(head) or _start_of_text(head, "utf-8") is not None:
        return None
    return _BINARY if len(set(_CONTROL.findall(head[:SAMPLE_BYTES].decode("latin-1")))) > 3 else None


def decode_text(data: bytes) -> str:
    """A whole file as text: UTF-8, or what its byte-order mark says."""
    if marked := marked_encoding(data[:4]):
        return data.decode(marked)
    if unmarked := unmarked_encoding(data):
        raise ValueError(f"it looks like {unmarked} text without a byte-order mark. Save it as UTF-8.")
    return data.decode().removeprefix(BOM)
