"""The shape of an entry in `support/cases/`, where every pipe is given to the contract test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def plain(item):
    """`item` with its streams read and its tables and tensors as lists, so that `==` compares it."""
    if hasattr(item, "read"):
        return item.read()
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return [plain(value) for value in item]
    for method in ("to_pylist", "tolist"):
        if hasattr(item, method):
            return getattr(item, method)()
    return item


@dataclass(frozen=True)
class Case:
    # The public name of the pipe: "iter.Header" or "map.UnZipper".
    name: str
    # Takes pytest's `request`, for fixtures such as `tmp_path`. Returns a pipeline of two or more items.
    build: Callable[[Any], Any]
    # What `len` gives, or None where it raises TypeError.
    length: int | None = None
    # False where passes differ in order by design.
    ordered: bool = True
    # Turns an item into something that `==` compares.
    read: Callable[[Any], Any] = plain
