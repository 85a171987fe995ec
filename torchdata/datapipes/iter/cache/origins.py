"""Notices when two inputs of a disk cache get one path.

A file's origin is two digests of its input: as it is given, and as a path from the file's folder. Either may match,
so the input can be spelt in another way or move along with the cache. The origin is stored as an extended attribute,
which adds no file to the folder. Another way of making the digests needs another name for that attribute.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import Any

from torchdata.datapipes._io.redaction import shown_key

_ATTRIBUTE = "user.torchdata.origin-1"
_HALF = 12
_URL = re.compile(r"(?s)\w[\w+.-]*://(?:[^/?#]*@)?(?P<host>[^/?#]*?)(?::\d+)?(?P<path>/[^?#]*)?(?P<query>[?#].*)?")
_SIGNED = re.compile(r"(?i)[?&][^=&]*(?:sig|token|expires)[^=&]*=")


def _identity(item: Any, folder: str | None) -> Any:
    """`item` as plain data. A URL loses what changes as it is signed anew. With `folder`, paths are relative to it."""
    if isinstance(item, (str, bytes, os.PathLike)):
        text = os.fsdecode(item)
        if url := _URL.fullmatch(text):
            return [url["host"], url["path"], None if _SIGNED.search(url["query"] or "") else url["query"]]
        with suppress(ValueError):
            return text if folder is None else os.path.relpath(text, folder)
        return text
    if isinstance(item, dict):
        return {str(key): _identity(value, folder) for key, value in item.items()}
    if isinstance(item, (tuple, list)):
        return [_identity(value, folder) for value in item]
    if hasattr(item, "__dataclass_fields__"):
        return [_identity(getattr(item, name), folder) for name in item.__dataclass_fields__]
    return str(item) if hasattr(item, "__float__") else None


def _digest(identity: Any) -> bytes:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()[:_HALF]


def _agree(first: bytes, second: bytes) -> bool:
    return first[:_HALF] == second[:_HALF] or first[_HALF:] == second[_HALF:]


class Origins:
    """The origin of each file that one pass meets. It also remembers them, for file systems without attributes."""

    def __init__(self, *, checked: bool) -> None:
        self._checked = checked
        self._seen: dict[str, bytes] = {}

    def claim(self, item: Any, path: str) -> bytes:
        """The origin of the file that `item` makes at `path`. Raises if the file there has another."""
        place = os.path.abspath(path)
        origin = stored = _digest(_identity(item, None)) + _digest(_identity(item, os.path.dirname(place)))
        # An input that is the file itself may come from an earlier cache.
        if not (isinstance(item, (str, os.PathLike)) and os.path.abspath(item) == place):
            with suppress(OSError, AttributeError):
                stored = os.getxattr(place, _ATTRIBUTE)
        if self._checked and not (_agree(origin, stored) and _agree(origin, self._seen.setdefault(place, origin))):
            raise ValueError(
                f"on_disk_cache gives the path {shown_key(path)} to two different inputs. Give each a path of its own "
                "with `filepath_fn`. If the input has only been renamed, delete that file or pass `hash_dict`."
            )
        return origin


def record(path: str, origin: bytes) -> None:
    """Store a new file's origin, where the system can."""
    with suppress(OSError, AttributeError):
        os.setxattr(path, _ATTRIBUTE, origin)
