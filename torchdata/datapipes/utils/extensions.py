"""Chooses by a field's name how to decode or encode it."""

from collections.abc import Callable, Container, Mapping
from typing import Any

Handlers = Mapping[str, Callable[[Any], Any] | None]

COMPRESSION_OF_EXTENSION = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd"}


def checked_handlers(owner: str, handlers: Handlers | None) -> Handlers:
    """`handlers` by extension in lower case, without the first dot."""
    if handlers is None:
        return {}
    if not isinstance(handlers, Mapping) or not all(fn is None or callable(fn) for fn in handlers.values()):
        raise TypeError(f"{owner}'s `handlers` must map extensions to functions or None, but got {handlers!r}.")
    return {extension.lower().lstrip("."): fn for extension, fn in handlers.items()}


def longest_extension(name: str, handlers: Container[str], built_in: Container[str]) -> str:
    """The longest extension of `name` that is in either table, or else the empty string."""
    extension = name.lower()
    while extension and extension not in handlers and extension not in built_in:
        extension = extension.partition(".")[2]
    return extension
