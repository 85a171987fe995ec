"""Compares data with known digests."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes._io.writing import chunks_of

_HASH_TYPES = ("sha256", "md5")


class Digests:
    """The expected digests of files, by name."""

    def __init__(self, hash_dict: Mapping[Any, str], hash_type: str) -> None:
        self._hash_dict = hash_dict
        self._hash_type = hash_type

    def _expected(self, name: Any) -> str | None:
        spellings = [name, os.fspath(name), Path(name)] if isinstance(name, (str, os.PathLike)) else [name]
        return next((self._hash_dict[each].lower() for each in spellings if each in self._hash_dict), None)

    def _computed(self, data: Any) -> str:
        state = hashlib.new(self._hash_type, usedforsecurity=False)
        for chunk in chunks_of(data):
            state.update(chunk.encode() if isinstance(chunk, str) else chunk)
        return state.hexdigest()

    def match(self, name: Any, data: Any) -> bool:
        expected = self._expected(name)
        return expected is not None and self._computed(data) == expected

    def check(self, name: Any, data: Any) -> None:
        expected = self._expected(name)
        if expected is None:
            raise RuntimeError(f"Unspecified hash for file {public_name(name)}. Add it to `hash_dict`.")
        computed = self._computed(data)
        if computed != expected:
            raise RuntimeError(
                f"The {self._hash_type} hash of {public_name(name)} is {computed}, which does not match the expected "
                f"{expected}. Fetch the file again, or correct `hash_dict` if it was meant to change."
            )


def checked_hash_type(hash_type: str) -> str:
    if hash_type not in _HASH_TYPES:
        raise ValueError(f"Invalid hash_type requested: it must be one of {_HASH_TYPES}, but got {hash_type!r}.")
    return hash_type
