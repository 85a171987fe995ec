"""The `TarFile` that `decompress` yields. It reads headers within the limits of `load_from_tar`."""

import io
import sys
import tarfile
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import read_up_to
from torchdata.datapipes.iter.tar.headers import is_end, read_header


class _HeaderBytes:
    """The part of a file that holds one member's headers.

    It keeps what it reads, so that the headers can be checked and then parsed: seeking backwards in a compressed
    archive would unpack it again from the start.
    """

    def __init__(self, path: str, file: Any, start: int) -> None:
        self.path = path
        self.size = sys.maxsize
        self._file = file
        self._start = self._position = start
        self._data = bytearray()
        if file.tell() != start:
            file.seek(start)

    def pread(self, size: int, offset: int) -> bytes:
        begin = offset - self._start
        if (missing := begin + size - len(self._data)) > 0:
            self._data += read_up_to(self._file, missing)
            if len(self._data) < begin + size:
                self.size = self._start + len(self._data)
        return bytes(self._data[begin : begin + size])

    def read(self, size: int) -> bytes:
        data = self.pread(size, self._position)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset


class CheckedTarFile(tarfile.TarFile):
    """`tarfile` itself reads a header of any size, and takes a damaged one for the end of the archive."""

    def __init__(self, path: str, file: Any) -> None:
        self._path = shown(path)
        super().__init__(fileobj=file)

    def next(self) -> tarfile.TarInfo | None:
        if self.closed or self.firstmember is not None:  # type: ignore[attr-defined]
            return super().next()
        file = self.fileobj
        # From one byte early, which `tarfile` reads to see whether the last member is whole.
        headers = _HeaderBytes(self._path, file, max(self.offset - 1, 0))
        if not is_end(headers, self.offset):
            read_header(headers, self.offset, dict(self.pax_headers))
        self.fileobj = headers  # type: ignore[assignment]
        try:
            return super().next()
        finally:
            self.fileobj = file
