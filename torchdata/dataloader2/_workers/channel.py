"""Messages over a socket, and waiting on several at once."""

import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16
# In ms, as `poll` takes it: its longest timeout.
_LONGEST_WAIT = 2**31 - 1


class Closed(BaseException):
    """The peer has closed its end, or died. No Exception, so that users' pipes do not catch it."""


class Channel:
    """One end of a link. Any thread may send; one at a time receives.

    A child's end blocks. The main process's end does not, so that no child can make it hang: what does not fit into
    the socket at once stays `unsent` until `flush` gets it through.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.fd = sock.fileno()
        self.unsent: deque[memoryview] = deque()
        self._sending = threading.RLock()
        self._received = bytearray()
        self.messages: deque[Any] = deque()

    def send(self, *messages: Any) -> None:
        frames = []
        for message in messages:
            pickled = pickle.dumps(message, 5)
            frames += [_LENGTH.pack(len(pickled)), pickled]
        with self._sending:
            self.unsent.append(memoryview(b"".join(frames)))
            self.flush()

    def flush(self) -> None:
        with self._sending:
            while self.unsent:
                try:
                    sent = self.socket.send(self.unsent[0])
                except BlockingIOError:
                    return
                except OSError:
                    self.unsent.clear()
                    raise Closed from None
                if sent < len(self.unsent[0]):
                    self.unsent[0] = self.unsent[0][sent:]
                else:
                    self.unsent.popleft()

    def next_message(self) -> Any:
        while not self.messages:
            self.read()
        return self.messages.popleft()

    def take(self) -> Iterator[Any]:
        """The messages that have been read. Those that the caller does not get to are kept."""
        while self.messages:
            yield self.messages.popleft()

    def read(self) -> None:
        """Read once, and keep the messages that are now complete."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise Closed
        received = self._received
        received += data
        while len(received) >= _LENGTH.size and len(received) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(received)[0]
        ):
            self.messages.append(pickle.loads(memoryview(received)[_LENGTH.size : end]))
            del received[:end]


def wait(readable: Iterable[int], writable: Iterable[int] = (), timeout: float | None = None) -> list[int]:
    """Block until one of the descriptors is ready or closed, and return those that are."""
    if not hasattr(select, "poll"):
        return [fd for ready in select.select(list(readable), list(writable), [], timeout) for fd in ready]
    # `select` cannot take descriptors above 1023.
    poll = select.poll()
    for fd in readable:
        poll.register(fd, select.POLLIN)
    for fd in writable:
        poll.register(fd, select.POLLIN | select.POLLOUT)
    return [fd for fd, _ in poll.poll(None if timeout is None else min(max(timeout, 0) * 1000, _LONGEST_WAIT))]
