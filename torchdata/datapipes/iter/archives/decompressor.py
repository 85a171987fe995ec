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
from torchdata.datapipes._io.formats import HEAD_BYTES, format_of, what_it_is
from torchdata.datapipes._io.member import naming, random_access
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import parent_of_members, read_up_to
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.archives.tar_file import CheckedTarFile
from torchdata.datapipes.iter.archives.zip_loader import open_zip
from torchdata.datapipes.iter.tar.headers import compression_of_tar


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
    ZSTD = "zstd"
    ZLIB = "zlib"


_ARCHIVES = (CompressionType.TAR, CompressionType.ZIP)
_BY_CONTENT = {kind.value: kind for kind in CompressionType} | {"xz": CompressionType.LZMA}
_BY_SUFFIX = {
    **dict.fromkeys([".tar", ".tar.gz", ".tar.xz", ".tgz", ".txz", ".tbz2", ".tzst"], CompressionType.TAR),
    ".gz": CompressionType.GZIP,
    ".xz": CompressionType.LZMA,
    ".lzma": CompressionType.LZMA,
    ".bz2": CompressionType.BZIP2,
    ".zst": CompressionType.ZSTD,
    ".zip": CompressionType.ZIP,
}


def _type_by_name(path: str) -> CompressionType | None:
    name = pathlib.PurePath(path.lower())
    return _BY_SUFFIX.get("".join(name.suffixes)) or _BY_SUFFIX.get(name.suffix)


def _head(source: Any) -> bytes:
    origin = source.tell()
    head = read_up_to(source, HEAD_BYTES)
    source.seek(origin)
    return head


def _type_by_content(path: str, source: Any) -> CompressionType:
    head = _head(source)
    found = format_of(head)
    if found and found.name in _BY_CONTENT:
        return _BY_CONTENT[found.name]
    if found:
        raise RuntimeError(f"Cannot decompress {shown(path)}: {what_it_is(head)}")
    raise RuntimeError(
        f"Neither the file extension nor the content of {shown(path)} is that of gzip, zlib, xz, bz2, zstd, tar or "
        "zip. Filter it out, or pass `file_type`."
    )


def _open_tar(path: str, source: StreamWrapper) -> tarfile.TarFile:
    compression = compression_of_tar(_head(source))
    file = decompressed(path, source, compression) if compression else source
    with naming(path, file, "tar"):
        return CheckedTarFile(path, file)


@functional_datapipe("decompress")
class Decompressor(Stage[tuple[str, StreamWrapper]], sized=False):
    """Yields `(path, opened)` for each `(path, binary stream)` of gzip, zlib, xz, bz2, zstd, tar or zip.

    >>> import gzip, io
    >>> files = IterableWrapper([("a.txt.gz", io.BytesIO(gzip.compress(b"one")))])
    >>> [(path, stream.read()) for path, stream in files.decompress()]
    [('a.txt.gz', b'one')]

    The path is unchanged. `opened` wraps the decompressed stream, or for an archive its `TarFile` or `ZipFile`. The
    type is `file_type` ("gzip", "zlib", "lzma", "bz2", "zstd", "tar" or "zip", in any case), or else follows from the
    suffix, or else from the content.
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

    def _open(self, path: str, source: StreamWrapper, kind: CompressionType) -> Any:
        if kind is CompressionType.ZIP:
            return open_zip(path, source)
        if kind is CompressionType.TAR:
            return _open_tar(path, source)
        return decompressed(path, source, kind.value, trusted=self.file_type is not None)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for path, stream in open_streams(self, items, binary=True):
            name = os.fspath(path)
            kind = self.file_type or _type_by_name(name)
            with (random_access if kind is None or kind in _ARCHIVES else parent_of_members)(stream) as source:
                opened = self._open(name, source, kind or _type_by_content(name, source))
                yield path, StreamWrapper(opened, source, name=name)


@functional_datapipe("extract")
class Extractor(Decompressor):
    """Another name for `Decompressor`.

    >>> import bz2, io
    >>> files = IterableWrapper([("download", io.BytesIO(bz2.compress(b"one")))])
    >>> [stream.read() for _, stream in files.extract(file_type="bz2")]
    [b'one']
    """
