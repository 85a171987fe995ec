"""Takes in `(path, stream)` items, for the pipes that unpack or parse them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import is_text, unwrapped


def is_pair(item: Any) -> bool:
    return isinstance(item, (tuple, list)) and len(item) == 2


def type_names(item: Any) -> str:
    if isinstance(item, (tuple, list)):
        return f"({', '.join(type(part).__name__ for part in item[:5])}{', ...' if len(item) > 5 else ''})"
    return type(item).__name__


def _has_lines(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, bytearray, memoryview, Mapping))


def open_streams(
    stage: object, items: Iterable[Any], *, binary: bool = False, or_lines: bool = False
) -> Iterator[tuple[Any, Any]]:
    """`items`, each checked to be a path and an open stream. With `or_lines`, any iterable of lines will do."""
    name = type(stage).__name__
    for item in items:
        if not (is_pair(item) and (hasattr(item[1], "read") or (or_lines and _has_lines(item[1])))):
            raise TypeError(
                f"{name} takes (path, stream) pairs, such as `open_files` yields, but got {type_names(item)}. "
                "Open paths first, and wrap data that is already read in io.BytesIO."
            )
        path, stream = item
        if getattr(unwrapped(stream), "closed", False):
            raise ValueError(f"{name} got {shown(path)} already closed. Open it anew for each pass.")
        if binary and is_text(stream):
            raise TypeError(f"{name} needs bytes, but {shown(path)} is open as text. Use `open_files('b')`.")
        yield path, stream
