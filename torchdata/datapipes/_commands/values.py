"""What the commands make of a sample's fields, and how they print them."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from torchdata.datapipes.iter.shards.format import Sample

# A column of Parquet has no extension to tell what its bytes are.
_SIGNATURES = {
    ".jpg": rb"\xff\xd8\xff",
    ".png": rb"\x89PNG",
    ".gif": rb"GIF8[79]a",
    ".tif": rb"II\*\0|MM\0\*",
    ".webp": rb"(?s)RIFF....WEBP",
    ".wav": rb"(?s)RIFF....WAVE",
    ".flac": rb"fLaC",
    ".ogg": rb"OggS",
    ".mp3": rb"ID3[\2-\4]",
}


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out, so that a terminal does not obey them."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def fields(sample: Sample) -> Iterator[tuple[str, Any]]:
    """The fields that have a value, but for the key. A tar's members, and each file nested in a row, come as bytes."""
    for name, value in sample.items():
        if hasattr(value, "read"):
            yield name, value.read()
        elif _holds_bytes(value) and not isinstance(value, bytes):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            yield from fields({f"{name}.{part}": inner for part, inner in parts})
        elif name != "__key__" and value is not None:
            yield name, value


def _holds_bytes(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def file_name(name: str, data: bytes) -> str:
    """A field's name with the extension by which `decode_sample` should decode it."""
    if name.startswith("."):
        return name
    return name + next((extension for extension, start in _SIGNATURES.items() if re.match(start, data)), "")
