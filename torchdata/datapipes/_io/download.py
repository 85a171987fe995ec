"""Reads a range of one version of a remote file to its end, over as many requests as that takes."""

import errno
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from torchdata.datapipes._io.retries import Retries, Target, is_temporary
from torchdata.datapipes._io.sources import NO_END

_CHUNK_BYTES = 1 << 20
_RANGE_BYTES = 16 << 20


class FileChanged(ConnectionError):
    """The file is no longer the version that was being read."""


class RangesIgnored(OSError):
    """The store gives this file only as a whole, which `open_source` can read as a stream."""


class Reply(NamedTuple):
    """A store's answer, which may hold less than was asked for, or more."""

    body: Any
    # The offsets that the body covers. A `stop` of None means that it is the whole file, and no range.
    start: int
    stop: int | None
    # The whole file's length, and a value that changes whenever the file does, where the store tells them.
    size: int | None
    version: str | None
    # The Content-Encodings that are still to be undone.
    encodings: tuple[str, ...] = ()

    def allows_ranges(self) -> bool:
        """Whether further ranges can be asked for, and be known to belong to the same version of the file."""
        return None not in (self.stop, self.size, self.version) and not self.encodings


class RemoteFile:
    """One version of a file. Each store has a subclass, which only says how to make a request."""

    allows_threads = serves_ranges = True
    size: int | None = None
    version: str | None = None
    encodings: tuple[str, ...] = ()

    def __init__(self, target: Target) -> None:
        self.target = target
        self._cancelled = threading.Event()
        self._bodies: set[Any] = set()

    def request(self, start: int, stop: int | None) -> Reply:
        """Ask once for a range, or with 0 and None for the whole file."""
        raise NotImplementedError

    def read_range(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop` or to the end of the file. The first call learns its size and version."""
        if self.serves_ranges:
            reply = self.target.call(self.request, start, stop)
            with closing(reply.body):
                self.version = self.version or reply.version
                # A server may rightly answer with the whole file if all of it is wanted, or none.
                is_whole_due = reply.size is not None and (start >= reply.size or (start == 0 and stop >= reply.size))
                if not reply.encodings and (reply.stop is not None or is_whole_due):
                    self._check(reply, 0)
                    return b"".join(self.chunks(start, stop, reply))
        raise RangesIgnored(f"The store of {self.target.name} does not serve ranges of it.")

    def chunks(self, position: int, stop: int, reply: Reply | None = None) -> Iterator[bytes]:
        """The bytes from `position` to `stop`, resumed after each failure that may pass. `reply` is open already."""
        retries, checksum = Retries(self.target, self._cancelled), 0
        # Without a version, only its bytes can show that a file is still the same, so it is fetched again and compared.
        compares = self.version is None and not self.serves_ranges
        while position < (stop := min(stop, NO_END if self.size is None else self.size)):
            try:
                # The end is named where it is known, since Azure may answer an open range with the whole blob.
                reply = reply or self.request(0 if compares else position, stop if stop < NO_END else None)
                self._bodies.add(reply.body)
                if self._cancelled.is_set():
                    raise ConnectionAbortedError
                self._check(reply, position)
                at, end, body_checksum = reply.start, min(stop, reply.stop or reply.size or NO_END), 0
                if at > position or (reply.stop is not None and reply.stop <= position):
                    raise OSError(errno.EIO, "the server sent another range than was asked for")
                self.serves_ranges &= reply.stop is not None or not position
                # `read` brings a range without a copy. `read1` gives what has arrived, so that a drop loses nothing.
                in_one = reply.stop is not None and not retries.has_failed
                read = reply.body.read if in_one else getattr(reply.body, "read1", reply.body.read)
                most = _RANGE_BYTES if in_one else _CHUNK_BYTES
                while at < end and (chunk := read(min((position if at < position else end) - at, most))):
                    at, body_checksum = at + len(chunk), zlib.crc32(chunk, body_checksum) if compares else 0
                    if at > position:
                        position, checksum = at, body_checksum
                        retries.failures = 0
                        yield chunk
                    elif at == position and body_checksum != checksum:
                        raise FileChanged
                if at < position or at < end < NO_END or self._cancelled.is_set():
                    raise OSError(errno.EIO, "the connection ended early")
                if reply.stop is None and at < stop:
                    # A reply that ends only with its connection may have been dropped, so that shows no size.
                    self.size = at if getattr(reply.body, "chunked", False) else self.size
                    return
            except FileChanged:
                raise FileChanged(self._stopped(position, "the file has changed on the server")) from None
            except Exception as error:
                # Whatever breaks a body that had begun is the connection's fault.
                if self._cancelled.is_set() or not ((reply or is_temporary(error)) and retries.pause(error)):
                    reason = "it was closed" if self._cancelled.is_set() else self.target.reason(error)
                    break
            finally:
                if reply is not None:
                    self._bodies.discard(reply.body)
                    reply.body.close()
                reply = None
        else:
            return
        # Outside the handler, so that no library's error, which may quote credentials, is chained to it.
        raise ConnectionError(self._stopped(position, reason))

    def _stopped(self, position: int, reason: str) -> str:
        count = f"{position}" if self.size is None else f"{position} of {self.size}"
        return f"The download of {self.target.name} stopped after {count} bytes and cannot be resumed: {reason}."

    def cancel(self) -> None:
        """End all downloads without waiting for them."""
        self._cancelled.set()
        for body in list(self._bodies):
            # Closing would wait for the reader. Shutting the socket down wakes it, with urllib3 2.3 or later.
            with suppress(Exception):
                getattr(body, "_raw_stream", body).shutdown()

    def _check(self, reply: Reply, known_bytes: int) -> None:
        """Raise unless `reply` is of this version, which has `known_bytes` or more. Learn the size if it is new."""
        is_resized = reply.size is not None and (self.size not in (None, reply.size) or reply.size < known_bytes)
        if is_resized or self.version not in (None, reply.version) or reply.encodings != self.encodings:
            raise FileChanged(f"{self.target.name} has changed while it was being read.")
        self.size = reply.size if self.size is None else self.size
