"""Opens a compressed file or an archive of any common type."""

import enum
import os
import pathlib
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.compression import decompressed
from torchdata.datapipes._io.member import naming
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.seeking import random_access
from torchdata.datapipes._io.streams import parent_of_members, read_up_to
from torchdata.datapipes.iter.archives.zip_loader import ENTRY_MARK, open_zip


class CompressionType(enum.Enum):
    """The values of `file_type` in `Decompressor`.

    >>> Decompressor.types("bz2")
    <CompressionType.BZIP2: 'bz2'>
    """

    GZIP = "gzip"
    LZMA = "lzma"
    TAR = "tar"
    ZIP = "zip"
    BZIP2 = "bz2"


_CODECS = {CompressionType.GZIP: "gzip", CompressionType.LZMA: "xz", CompressionType.BZIP2: "bz2"}
_BY_SUFFIX = {
    **dict.fromkeys([".tar", ".tar.gz", ".tar.xz", ".tgz", ".txz", ".tbz2"], CompressionType.TAR),
    ".gz": CompressionType.GZIP,
    ".xz": CompressionType.LZMA,
    ".lzma": CompressionType.LZMA,
    ".bz2": CompressionType.BZIP2,
    ".zip": CompressionType.ZIP,
}
# Offset and bytes. Tar comes first, because it begins with a name, which may look like any other mark.
_MARKS = {
    CompressionType.TAR: (257, b"ustar"),
    CompressionType.GZIP: (0, b"\x1f\x8b"),
    CompressionType.LZMA: (0, b"\xfd7zXZ\0"),
    CompressionType.BZIP2: (0, b"BZh"),
    CompressionType.ZIP: (0, ENTRY_MARK),
}


def _type_by_name(path: str) -> CompressionType | None:
    name = pathlib.PurePath(path.lower())
    return _BY_SUFFIX.get("".join(name.suffixes)) or _BY_SUFFIX.get(name.suffix)


def _type_by_content(source: Any) -> CompressionType | None:
    origin = source.tell()
    head = read_up_to(source, tarfile.BLOCKSIZE)
    source.seek(origin)
    return next((kind for kind, (offset, mark) in _MARKS.items() if head.startswith(mark, offset)), None)


def _open(path: str, source: StreamWrapper, kind: CompressionType | None) -> Any:
    kind = kind or _type_by_content(source)
    if kind is None:
        raise RuntimeError(
            f"Neither the file extension nor the content of {shown(path)} is that of gzip, xz, bz2, tar or zip. "
            "Filter it out, or pass `file_type`."
        )
    if kind is CompressionType.ZIP:
        return open_zip(path, source)
    if kind is CompressionType.TAR:
        packing = _type_by_content(source)
        with naming(path):
            if packing in _CODECS:
                return tarfile.open(fileobj=decompressed(path, source, _CODECS[packing]), mode="r:")
            return tarfile.open(fileobj=source)
    return decompressed(path, source, _CODECS[kind])


@functional_datapipe("decompress")
class Decompressor(Stage[tuple[str, StreamWrapper]]):
    """Yields `(path, opened)` for each `(path, binary stream)` of gzip, xz, bz2, tar or zip. The path is unchanged.

    >>> import gzip, io
    >>> files = IterableWrapper([("a.txt.gz", io.BytesIO(gzip.compress(b"one")))])
    >>> [(path, stream.read()) for path, stream in files.decompress()]
    [('a.txt.gz', b'one')]

    `opened` wraps the decompressed stream, or for an archive its `TarFile` or `ZipFile`. The type is `file_type`
    ("gzip", "lzma", "bz2", "tar" or "zip", in any case), or else follows from the suffix, or else from the content.
    """

    types = CompressionType

    def __init__(
        self, source_datapipe: Iterable[tuple[str, Any]], file_type: str | CompressionType | None = None
    ) -> None:
        self.source_datapipe = source_datapipe
        value = file_type.lower() if isinstance(file_type, str) else file_type
        try:
            self.file_type = None if value is None else CompressionType(value)
        except ValueError:
            choices = ", ".join(repr(kind.value) for kind in CompressionType)
            raise ValueError(
                f"`file_type` {file_type!r} is not a valid CompressionType. Use one of {choices}."
            ) from None

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for path, stream in open_streams(self, items, binary=True):
            name = os.fspath(path)
            kind = self.file_type or _type_by_name(name)
            with (parent_of_members if kind in _CODECS else random_access)(stream) as source:
                yield path, StreamWrapper(_open(name, source, kind), source, name=name)


@functional_datapipe("extract")
class Extractor(Decompressor):
    """Another name for `Decompressor`.

    >>> import bz2, io
    >>> files = IterableWrapper([("download", io.BytesIO(bz2.compress(b"one")))])
    >>> [stream.read() for _, stream in files.extract(file_type="bz2")]
    [b'one']
    """
