"""Makes a file object of a remote source, which reads ahead by itself while it is read in order."""

import importlib.util
import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from torchdata.datapipes._io.remote_sources import FIRST_BYTES, RemoteSource
from torchdata.datapipes._io.sources import NO_END, RawStream, read_ahead_bytes

_BUFFER_BYTES = 1 << 16
_AHEAD_PER_BYTE_READ = 8


class SourceStream(io.BufferedReader):
    """A binary file over `source`, which it owns. It can seek if `seekable` and the size is known.

    With `copy_limit`, the first read out of order downloads the whole file, into memory up to that many bytes and
    otherwise into a temporary file. Without it, each such read is a new request.
    """

    raw: "_Download"

    def __init__(self, source: RemoteSource, *, seekable: bool = False, copy_limit: int | None = None) -> None:
        super().__init__(_Download(source, seekable and source.size is not None, copy_limit), _BUFFER_BYTES)
        # `source_of` looks for this name.
        self.byte_source = source

    def getvalue(self) -> bytes:
        """All of the file, as from `io.BytesIO`, which is what the S3 loader of 0.9.0 yields."""
        whole = io.BytesIO()
        while piece := self.raw.view(NO_END, whole.tell()):
            whole.write(piece)
        return whole.getvalue()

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


class _Download(RawStream):
    def __init__(self, source: RemoteSource, seekable: bool, copy_limit: int | None) -> None:
        super().__init__(source, seekable)
        self._copy_limit, self._cleanup, self._budget = copy_limit, ExitStack(), read_ahead_bytes()
        self._copy: IO[bytes] | None = None
        self._bar: Any = None
        # The latest range of the file that was read without a seek.
        self._run_start = self._run_stop = 0

    def close(self) -> None:
        self._cleanup.close()
        super().close()

    def view(self, size: int, offset: int) -> bytes | memoryview:
        total = self.source.size or 0
        if self._copy is None and self._copy_limit is not None and self._run_stop != offset < total:
            copy: IO[bytes] = io.BytesIO() if total <= self._copy_limit else tempfile.TemporaryFile()  # noqa: SIM115
            self._cleanup.callback(copy.close)
            while piece := self._fetch(total, copy.tell()):
                copy.write(piece)
            self._copy = copy
            self.source.close()
        if self._copy is None:
            return self._fetch(size, offset)
        self._copy.seek(offset)
        return self._copy.read(min(size, 1 << 24))

    def _fetch(self, size: int, offset: int) -> memoryview:
        if offset != self._run_stop:
            self._run_start = offset
        # A reader that goes on past the first part will probably read the whole file. After a seek, that is less sure.
        ahead = self._budget if self._run_start == 0 < offset else _AHEAD_PER_BYTE_READ * (offset - self._run_start)
        piece = self.source.view(size, offset, max(min(ahead, self._budget), FIRST_BYTES))
        self._run_stop = offset + len(piece)
        self._show_progress(len(piece))
        return piece

    def _show_progress(self, count: int) -> None:
        """Draw a bar if stderr is a terminal and tqdm is installed."""
        if self._bar is None:
            self._bar = False
            if getattr(sys.stderr, "isatty", bool)() and importlib.util.find_spec("tqdm") is not None:
                tqdm = importlib.import_module("tqdm").tqdm
                name, size = self.name.rpartition("/")[2], self.source.size
                self._bar = tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False)
                self._cleanup.callback(self._bar.close)
        if self._bar is not False:
            self._bar.update(count) if count else self._bar.close()
