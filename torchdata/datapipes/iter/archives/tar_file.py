"""The `TarFile` that `decompress` yields."""

import tarfile
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.tar.headers import check_end, is_end, read_header
from torchdata.datapipes.iter.tar.streamed import StreamedArchive


class CheckedTarFile(tarfile.TarFile):
    """Reads headers as `load_from_tar` does. `tarfile` has no limits, and takes damage for the end of the archive."""

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = shown(path), file
        super().__init__(fileobj=file)

    def next(self) -> tarfile.TarInfo | None:
        if self.closed or self.firstmember is not None:  # type: ignore[attr-defined]
            return super().next()
        self._file.seek(self.offset)
        archive = StreamedArchive(self._path, self._file.read, self.offset)
        if is_end(archive, self.offset):
            check_end(archive, self.offset)
            self._loaded = True
            return None
        info, self.offset, self.pax_headers = read_header(archive, self.offset, dict(self.pax_headers))
        self.members.append(info)  # type: ignore[attr-defined]
        return info
