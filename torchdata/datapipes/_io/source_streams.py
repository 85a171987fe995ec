"""Makes a file object of a remote source, which reads ahead by itself while it is read in order."""

import importlib.util
import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from torchdata.datapipes._io.remote_sources import RemoteSource
from torchdata.datapipes._optional import require

_BUFFER_BYTES = 1 << 16
_LEAST_AHEAD_BYTES = 1 << 19
# Read-ahead grows with what has been read in a row, so that a look at a header does not fetch the whole budget.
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
        # The bytes that were read in a row, and how far the source has been told to fetch.
        self._run_start = self._run_stop = self._announced = 0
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
        if self._position != self._run_stop and self._copy is None and self._position < (self._source.size or 0):
            self._jump()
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
        ahead = max(size, _AHEAD_PER_BYTE_READ * (offset - self._run_start), _LEAST_AHEAD_BYTES)
        if offset + ahead > self._announced:
            # Twice as far, so that the ranges do not grow by crumbs, each of which would be a request.
            start, self._announced = max(offset, self._announced), offset + 2 * ahead
            self._source.will_need(start, self._announced - start)
        piece = self._source.view(size, offset)
        if piece:
            self._run_stop = offset + len(piece)
        self._show_progress(len(piece))
        return piece

    def _jump(self) -> None:
        if self._copy_limit is None:
            self._source.forget()
            self._run_start = self._run_stop = self._announced = self._position
            return
        size = self._source.size or 0
        copy: IO[bytes] = io.BytesIO() if size <= self._copy_limit else tempfile.TemporaryFile()  # noqa: SIM115
        self._cleanup.callback(copy.close)
        self._announced = 0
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
