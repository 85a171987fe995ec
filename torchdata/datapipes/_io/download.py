"""Reads one range of a remote file to its end, over as many requests as that takes."""

import errno
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchdata.datapipes._io.retries import Retries, Target, is_temporary

CHUNK_BYTES = 1 << 20


class Reply(NamedTuple):
    """A server's answer, which may hold less than was asked for, or more."""

    # Has `read` and `close`.
    body: Any
    # The offsets in the file that the body covers. A `stop` of None is the end of the file.
    start: int
    stop: int | None
    # The length of the whole file, where the server tells it.
    size: int | None
    # Changes whenever the file does; None where the server gives no such thing.
    version: str | None


@dataclass
class RemoteFile:
    """One version of a file. `get(start, stop)` makes one request for that range, from any thread."""

    target: Target
    get: Callable[[int, int | None], Reply]
    size: int | None
    version: str | None
    # Whether the server has answered a request for a range with the whole file.
    ignored_a_range: bool = False


class CannotResume(Exception):
    """The server will not send the rest. The message is safe to show."""


class FileChanged(CannotResume):
    def __init__(self) -> None:
        super().__init__("the file has changed on the server")


class Download:
    """The bytes from `start` to `stop`, or to the end of the file. `first` is a reply that is already open.

    One thread at a time may read, and any thread may close. With `compare`, a download from the start of a file that
    has no version is resumed by fetching it all again, since only its bytes can show that it is still the same.
    """

    def __init__(
        self, file: RemoteFile, start: int, stop: int | None, first: Reply | None = None, *, compare: bool = False
    ) -> None:
        self.position = start
        self._file = file
        self._stop = file.size if stop is None else stop
        self._reply = first
        # Where the reply's body has been read to, which is before `position` while it repeats what we have.
        self._body_at = 0 if first is None else first.start
        self._compare = compare and file.version is None
        self._checksum = self._body_checksum = 0
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._reading = threading.Lock()
        self._retries = Retries(file.target, self._closed)

    def read(self, size: int = CHUNK_BYTES) -> bytes:
        """The next bytes that arrive, `size` at most. There are none only at the end."""
        try:
            with self._reading:
                return self._read(min(size, CHUNK_BYTES))
        finally:
            if self._closed.is_set():
                self.close()

    def close(self) -> None:
        """End the download without waiting, also while another thread is reading."""
        if self._pid != os.getpid():
            # The connection is the parent process's.
            return
        self._closed.set()
        if self._reading.acquire(blocking=False):
            try:
                self._hang_up()
            finally:
                self._reading.release()
        elif (reply := self._reply) is not None:
            # Closing would wait for the reader. Shutting the socket down wakes it, where urllib3 is 2.3 or later.
            with suppress(Exception):
                getattr(reply.body, "_raw_stream", reply.body).shutdown()

    def _hang_up(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            with suppress(Exception):
                reply.body.close()

    def _read(self, size: int) -> bytes:
        reason = "it was closed"
        while self.position != self._stop and not self._closed.is_set():
            try:
                if chunk := self._step(size):
                    self._retries.reset()
                    return chunk
            except CannotResume as error:
                reason = str(error)
                break
            except Exception as error:
                # Whatever breaks a body that had begun is the connection's fault.
                temporary = self._reply is not None or is_temporary(error)
                self._hang_up()
                if not self._closed.is_set() and not (temporary and self._retries.pause(error)):
                    reason = reason if self._closed.is_set() else self._file.target.reason(error)
                    break
        self._hang_up()
        if self.position == self._stop:
            return b""
        total = "" if self._file.size is None else f" of {self._file.size}"
        # Outside the handlers, so that no library's error, which may quote credentials, is chained to it.
        raise ConnectionError(
            f"The download of {self._file.target.name} stopped after {self.position}{total} bytes and cannot be "
            f"resumed: {reason}. Fetch it again."
        )

    def _step(self, size: int) -> bytes:
        """Make a request or read a body once. Gives the bytes that are new, if there are any."""
        if self._reply is None:
            self._request()
            return b""
        reply = self._reply
        repeated = self.position - self._body_at
        size = min(repeated, CHUNK_BYTES) if repeated else size
        size = min([size, *(stop - self._body_at for stop in (self._stop, reply.stop) if stop is not None)])
        # `read1` gives what has arrived, where `read` waits for more and loses it all if the connection drops.
        chunk: bytes = getattr(reply.body, "read1", reply.body.read)(size)
        if not chunk:
            if repeated or self._stop is not None or reply.stop is not None or self._closed.is_set():
                raise OSError(errno.EIO, "the connection ended early")
            self._stop = self.position
            return b""
        self._body_at += len(chunk)
        if self._compare:
            self._body_checksum = zlib.crc32(chunk, self._body_checksum)
        if repeated:
            if self._compare and self._body_at == self.position and self._body_checksum != self._checksum:
                raise FileChanged
            return b""
        self.position, self._checksum = self._body_at, self._body_checksum
        if self.position in (reply.stop, self._stop):
            self._hang_up()
        return chunk

    def _request(self) -> None:
        file = self._file
        start = 0 if self._compare else self.position
        self._reply = reply = file.get(start, self._stop)
        self._body_at, self._body_checksum = reply.start, 0
        pairs = ((reply.size, file.size), (reply.version, file.version))
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise FileChanged
        if self._stop is None and reply.size is not None:
            if reply.size < self.position:
                raise FileChanged
            self._stop = reply.size
        file.ignored_a_range |= reply.stop is None and start > 0
        brings_nothing = reply.stop is not None and reply.stop <= self.position != self._stop
        if reply.start > start or brings_nothing:
            raise OSError(errno.EIO, "the server sent another range than was asked for")
