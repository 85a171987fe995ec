"""Compares data with known digests."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.writing import chunks_of

_HASH_TYPES = ("sha256", "md5")


class Digests:
    """The expected digests of files, by name."""

    def __init__(self, hash_dict: Mapping[Any, str], hash_type: str) -> None:
        self._hash_dict = hash_dict
        self._hash_type = hash_type

    def fault(self, name: Any, data: Any) -> str | None:
        """Why `data` is not the file with this name, if it is not."""
        spellings = [name, os.fspath(name), Path(name)] if isinstance(name, (str, os.PathLike)) else [name]
        expected = next((self._hash_dict[each].lower() for each in spellings if each in self._hash_dict), None)
        if expected is None:
            return f"Unspecified hash for file {shown(name)}. Add it to `hash_dict`."
        state = hashlib.new(self._hash_type, usedforsecurity=False)
        for chunk in chunks_of(data):
            state.update(chunk.encode() if isinstance(chunk, str) else chunk)
        if state.hexdigest() == expected:
            return None
        return (
            f"The {self._hash_type} hash of {shown(name)} is {state.hexdigest()}, which does not match the expected "
            f"{expected}. Fetch the file again, or correct `hash_dict` if it was meant to change."
        )

    def check(self, name: Any, data: Any) -> None:
        if fault := self.fault(name, data):
            raise RuntimeError(fault)


def checked_hash_type(hash_type: str) -> str:
    if hash_type not in _HASH_TYPES:
        raise ValueError(f"Invalid hash_type requested: it must be one of {_HASH_TYPES}, but got {hash_type!r}.")
    return hash_type
