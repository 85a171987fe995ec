"""Reads a remote file to its end, over as many connections as that takes."""

import importlib.util
import io
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchdata.datapipes._io.redaction import causes
from torchdata.datapipes._optional import require

_READ_BYTES = 1 << 18
# The pause before each try to resume. New bytes start the series again.
_PAUSES_SECONDS = (0, 0.1, 0.5, 2)


class Reply(NamedTuple):
    # Has `read` and `close`.
    body: Any
    # The length of the whole file, where the server tells it.
    size: int | None
    # Changes whenever the file does; None where the server gives no such thing.
    version: str | None


class CannotResume(Exception):
    """The server will not send the rest. The message is safe to show."""


class Download:
    """The chunks of a file. `resume(offset)` asks the server for it from there on."""

    def __init__(self, name: str, first: Reply, resume: Callable[[int], Reply]) -> None:
        self._name = name
        self._first = first
        self._resume = resume
        self._body = first.body
        self._delivered = 0
        self._checksum = 0

    def close(self) -> None:
        self._body.close()

    def __iter__(self) -> Iterator[bytes]:
        pauses = iter(_PAUSES_SECONDS)
        dropped = False
        with progress(self._name, self._first.size) as advance:
            while True:
                try:
                    for chunk in self._rest() if dropped else self._chunks():
                        if self._first.version is None:
                            self._checksum = zlib.crc32(chunk, self._checksum)
                        self._delivered += len(chunk)
                        advance(len(chunk))
                        pauses = iter(_PAUSES_SECONDS)
                        yield chunk
                    if self._first.size in (None, self._delivered):
                        return
                    reason = "the connection ended early"
                except CannotResume as error:
                    reason = str(error)
                    break
                except Exception as error:
                    reason = failure_reason(error)
                finally:
                    self.close()
                pause = next(pauses, None)
                if pause is None or self._delivered == self._first.size:
                    break
                time.sleep(pause)
                dropped = True
        total = "" if self._first.size is None else f" of {self._first.size}"
        # Outside the handlers, so that no library's error, which may quote credentials, is chained to it.
        raise ConnectionError(
            f"The download of {self._name} stopped after {self._delivered}{total} bytes and cannot be resumed: "
            f"{reason}. Fetch it again."
        )

    def _chunks(self) -> Iterator[bytes]:
        # `read1` gives what has arrived, where `read` waits for more and loses it all if the connection drops.
        read = getattr(self._body, "read1", self._body.read)
        while chunk := read(_READ_BYTES):
            yield chunk

    def _rest(self) -> Iterator[bytes]:
        # With no version to compare, only the bytes themselves can show that the file is still the same.
        repeated = self._delivered if self._first.version is None else 0
        reply = self._resume(self._delivered - repeated)
        self._body = reply.body
        pairs = ((reply.size, self._first.size), (reply.version, self._first.version))
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise CannotResume("the file has changed on the server")
        if repeated:
            checksum = 0
            while repeated and (chunk := self._body.read(min(repeated, _READ_BYTES))):
                checksum = zlib.crc32(chunk, checksum)
                repeated -= len(chunk)
            if repeated:
                raise EOFError
            if checksum != self._checksum:
                raise CannotResume("the file has changed on the server")
        yield from self._chunks()


class ChunkStream(io.RawIOBase):
    """A forward-only file over chunks of bytes."""

    def __init__(self, name: str, chunks: Iterator[bytes], close: Callable[[], None]) -> None:
        self.name = name
        self._chunks = chunks
        self._close = close
        self._pending = memoryview(b"")
        self._position = 0
        self._failed = False

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(self._next_chunk())
        count = min(len(buffer), len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        self._position += count
        return count

    def readall(self) -> bytes:
        gathered = io.BytesIO(self._pending)
        gathered.seek(0, io.SEEK_END)
        gathered.writelines(iter(self._next_chunk, b""))
        self._pending = memoryview(b"")
        self._position += gathered.tell()
        return gathered.getvalue()

    def _next_chunk(self) -> bytes:
        # A generator that has raised looks like one that has ended.
        if self._failed:
            raise ConnectionError(f"An earlier read of {self.name} failed. Fetch it again.")
        self._failed = True
        chunk = next(filter(None, self._chunks), b"")
        self._failed = False
        return chunk

    def close(self) -> None:
        self._chunks = iter(())
        self._close()
        super().close()


def failure_reason(error: BaseException) -> str:
    """Why a connection failed, in words that cannot hold credentials."""
    chain = causes(error)
    if any(isinstance(link, TimeoutError) for link in chain):
        return "timed out"
    root = chain[-1]
    return root.strerror if isinstance(root, OSError) and isinstance(root.strerror, str) else type(error).__name__


@contextmanager
def progress(name: str, size: int | None) -> Iterator[Callable[[int], object]]:
    """A function to call with each count of bytes. It draws a bar if stderr is a terminal and tqdm is installed."""
    if getattr(sys.stderr, "isatty", bool)() and importlib.util.find_spec("tqdm") is not None:
        tqdm = require("tqdm", extra="progress", needed_by="A progress bar").tqdm
        with tqdm(desc=name.rpartition("/")[2], total=size, unit="B", unit_scale=True, leave=False) as bar:
            yield bar.update
    else:
        yield lambda count: None
