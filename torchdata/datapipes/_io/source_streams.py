"""Makes a file object of a remote source, which reads ahead by itself while it is read in order."""

import importlib.util
import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from torchdata.datapipes._io.remote_sources import FIRST_BYTES, RemoteSource
from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes._optional import require

_BUFFER_BYTES = 1 << 16
_AHEAD_PER_BYTE_READ = 8


class SourceStream(io.BufferedReader):
    """A binary file over `source`, which it owns. It can seek if `seekable` and the size is known.

    With `copy_limit`, the first read out of order downloads the whole file, into memory up to that many bytes and
    otherwise into a temporary file. Without it, each such read is a new request.
    """

    def __init__(self, source: RemoteSource, *, seekable: bool = False, copy_limit: int | None = None) -> None:
        super().__init__(_RawStream(source, seekable and source.size is not None, copy_limit), _BUFFER_BYTES)
        # `source_of` looks for this name.
        self.byte_source = source

    def getvalue(self) -> bytes:
        """All of a file that can seek, as from `io.BytesIO`, which is what the S3 loader of 0.9.0 yields."""
        position = self.tell()
        self.seek(0)
        data = self.read()
        self.seek(position)
        return data

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Streams of S3 and fsspec can be sent to another process, such as from a worker to the main one.
        if not self.seekable():
            raise TypeError(f"Cannot pickle the stream of {self.name}. Read it first, and pass on its bytes.")
        if "fs" in vars(self):
            return _reopened, (vars(self)["fs"].open, vars(self)["path"], self.tell())
        return _reopened, (io.BytesIO, self.getvalue(), self.tell())


def _reopened(open_file: Callable[[Any], IO[bytes]], argument: Any, position: int) -> IO[bytes]:
    file = open_file(argument)
    file.seek(position)
    return file


class _RawStream(io.RawIOBase):
    def __init__(self, source: RemoteSource, seekable: bool, copy_limit: int | None) -> None:
        self.name = source.name
        self._source = source
        self._seekable = seekable
        self._copy_limit = copy_limit
        self._copy: IO[bytes] | None = None
        self._position = 0
        # The bytes that were read in a row.
        self._run_start = self._run_stop = 0
        self._budget = read_ahead_bytes()
        self._failed = False
        self._bar: Any = None
        self._cleanup = ExitStack()
        self._cleanup.callback(source.close)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self._seekable:
            raise io.UnsupportedOperation(f"{self.name} cannot seek.")
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size or 0}[whence]
        if position < 0 and whence == io.SEEK_SET:
            raise ValueError(f"Cannot seek to the negative offset {position} of {self.name}.")
        self._position, self._failed = max(position, 0), False
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        gathered = io.BytesIO()
        while piece := self._next(sys.maxsize >> 8):
            gathered.write(piece)
        return gathered.getvalue()

    def close(self) -> None:
        self._cleanup.close()
        super().close()

    def _next(self, size: int) -> bytes | memoryview:
        # The buffer above loses what it had gathered when a read fails, so going on would leave a hole.
        if self._failed:
            raise ConnectionError(f"An earlier read of {self.name} failed. Fetch it again.")
        self._failed = True
        is_jump = self._copy is None and self._run_stop != self._position < (self._source.size or 0)
        if is_jump and self._copy_limit is not None:
            self._copy_all(self._source.size or 0, self._copy_limit)
        piece: bytes | memoryview
        if self._copy is None:
            piece = self._fetch(size, self._position)
        else:
            self._copy.seek(self._position)
            piece = self._copy.read(min(size, 1 << 24))
        self._position += len(piece)
        self._failed = False
        return piece

    def _fetch(self, size: int, offset: int) -> memoryview:
        if offset != self._run_stop:
            self._run_start = offset
        # Who reads past the first part of a file will probably read it all. After a seek, that is less sure.
        ahead = self._budget if self._run_start == 0 < offset else _AHEAD_PER_BYTE_READ * (offset - self._run_start)
        piece = self._source.view(size, offset, max(size, min(ahead, self._budget), FIRST_BYTES))
        self._run_stop = offset + len(piece)
        self._show_progress(len(piece))
        return piece

    def _copy_all(self, size: int, limit: int) -> None:
        copy: IO[bytes] = io.BytesIO() if size <= limit else tempfile.TemporaryFile()  # noqa: SIM115
        self._cleanup.callback(copy.close)
        while piece := self._fetch(size, copy.tell()):
            copy.write(piece)
        self._copy = copy
        self._source.close()

    def _show_progress(self, count: int) -> None:
        """Draw a bar if stderr is a terminal and tqdm is installed."""
        if self._bar is None:
            self._bar = False
            if getattr(sys.stderr, "isatty", bool)() and importlib.util.find_spec("tqdm") is not None:
                tqdm = require("tqdm", extra="progress", needed_by="A progress bar").tqdm
                name, size = self.name.rpartition("/")[2], self._source.size
                self._bar = tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False)
                self._cleanup.callback(self._bar.close)
        if self._bar is not False:
            self._bar.update(count) if count else self._bar.close()
