"""Loaders for one compressed file."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.compression import decompressed
from torchdata.datapipes._io.streams import parent_of_members
from torchdata.datapipes.iter.archives.loader import Loader


def _only_member(path: str, stream: Any, suffix: str, compression: str) -> Iterator[tuple[str, StreamWrapper]]:
    inner = path[: -len(suffix)] if path.lower().endswith(suffix) else path
    with parent_of_members(stream) as source:
        yield inner, StreamWrapper(decompressed(path, source, compression), source, name=path)


@functional_datapipe("load_from_bz2")
class Bz2FileLoader(Loader):
    """Yields `(path without ".bz2", decompressed stream)` for each `(path, binary stream)`.

    >>> import bz2, io
    >>> files = IterableWrapper([("a.txt.bz2", io.BytesIO(bz2.compress(b"one")))])
    >>> [(path, stream.read()) for path, stream in files.load_from_bz2()]
    [('a.txt', b'one')]

    Data is unpacked as it is read, and damage is an error then. `length` is what `len` reports.
    """

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        return _only_member(path, stream, ".bz2", "bz2")


@functional_datapipe("load_from_xz")
class XzFileLoader(Loader):
    """Yields `(path without ".xz", decompressed stream)` for each `(path, binary stream)`.

    >>> import io, lzma
    >>> files = IterableWrapper([("a.idx.xz", io.BytesIO(lzma.compress(b"one")))])
    >>> [(path, stream.read()) for path, stream in files.load_from_xz()]
    [('a.idx', b'one')]

    It reads the older lzma format too. The rest is as for `Bz2FileLoader`.
    """

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        return _only_member(path, stream, ".xz", "lzma")
