"""Checks data against known digests."""

import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes.iter.storage.redaction import public_name
from torchdata.datapipes.iter.storage.writing import chunks_of

_HASH_TYPES = ("sha256", "md5")


class Digests:
    """The expected digests of files, by name."""

    def __init__(self, hash_dict: Mapping[Any, str], hash_type: str) -> None:
        self._hash_dict = hash_dict
        self._hash_type = hash_type

    def _expected(self, name: Any) -> str | None:
        if name in self._hash_dict:
            return self._hash_dict[name].lower()
        if isinstance(name, (str, os.PathLike)):
            for spelling in (os.fspath(name), Path(name)):
                if spelling in self._hash_dict:
                    return self._hash_dict[spelling].lower()
        return None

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


@functional_datapipe("check_hash")
class HashChecker(Stage[tuple[str, Any]]):
    """Pass on each `(name, data)` pair whose digest is `hash_dict[name]`, and raise `RuntimeError` at any other.

    >>> digests = {"a": "900150983cd24fb0d6963f7d28e17f72"}
    >>> list(IterableWrapper([("a", b"abc")]).check_hash(digests, "md5"))
    [('a', b'abc')]

    Text is hashed as UTF-8. A stream is read to its end, and with `rewind` is yielded at its start; one that cannot
    seek, such as a download, is copied to a temporary file for that.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        hash_dict: Mapping[Any, str],
        hash_type: str = "sha256",
        rewind: bool = True,
    ) -> None:
        self.source_datapipe = source_datapipe
        self._hash_dict = hash_dict
        self.hash_type = checked_hash_type(hash_type)
        self.rewind = rewind

    def _process(self, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        digests = Digests(self._hash_dict, self.hash_type)
        for name, data in items:
            if not hasattr(data, "read"):
                digests.check(name, data)
                yield name, data
                continue
            stream = data if isinstance(data, StreamWrapper) else StreamWrapper(data)
            if self.rewind and not _can_seek(stream):
                stream = _seekable_copy(stream)
            # A text file's digest is that of its bytes, before any decoding and newline translation.
            digests.check(name, getattr(stream, "buffer", stream))
            if self.rewind:
                stream.seek(0)
            yield name, stream

    def __len__(self) -> int:
        return len(self.source_datapipe)  # type: ignore[arg-type]


def _can_seek(stream: Any) -> bool:
    return stream.seekable() if hasattr(stream, "seekable") else hasattr(stream, "seek")


def _seekable_copy(stream: Any) -> StreamWrapper:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    source = getattr(stream, "buffer", stream)
    wrapper = StreamWrapper(copy if source is stream else io.TextIOWrapper(copy, stream.encoding, stream.errors))
    shutil.copyfileobj(source, copy)
    wrapper.seek(0)
    return wrapper
