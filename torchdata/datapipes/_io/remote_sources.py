"""The `ByteSource` of a remote file, which fetches the ranges that are announced ahead of its reader.

Announced ranges are cut into blocks. While the process's budget has room, each block is downloaded by a thread that
ends with it. Any other is downloaded by the reader. So a full budget slows a reader down, but never stops it.
"""

import copy
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._io.compression import unpack
from torchdata.datapipes._io.download import RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess, abandon
from torchdata.datapipes._io.sources import NO_END, ChunkedSource, RawStream, read_ahead_bytes

# One file may take half of the budget, so that the next can start early. That makes 12 requests at once.
_BLOCKS_IN_BUDGET = 24
_SMALLEST_BLOCK_BYTES = 1 << 16
_LARGEST_BLOCK_BYTES = 16 << 20
# Opening a file fetches this much, which is all of most images. So a file that waits to be read holds no connection.
FIRST_BYTES = 1 << 19


def _block_bytes() -> int:
    share = read_ahead_bytes() // _BLOCKS_IN_BUDGET or _LARGEST_BLOCK_BYTES
    return min(max(share, _SMALLEST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)


class _Block:
    def __init__(self, file: RemoteFile, start: int, stop: int) -> None:
        self._file, self.start, self.stop = file, start, stop
        self.thread: threading.Thread | None = None
        self._outcome: bytes | OSError | None = None

    def fetch_ahead(self) -> None:
        # Not an executor's thread, for which Python would wait at exit, however long its request stalls.
        thread = threading.Thread(target=self._fetch, name="torchdata-read-ahead", daemon=True)
        # If the system has no more threads, the reader fetches the block.
        with suppress(RuntimeError):
            thread.start()
            self.thread = thread
            _ahead().add(self)

    def _fetch(self) -> None:
        try:
            self._outcome = b"".join(self._file.chunks(self.start, self.stop))
        except OSError as error:
            # The traceback would keep this block alive, and so in the budget.
            self._outcome = error.with_traceback(None)

    def data(self) -> bytes:
        if self.thread is not None and self.thread.is_alive():
            self.thread.join()
            if isinstance(self._outcome, OSError):
                raise self._outcome
        if isinstance(self._outcome, bytes):
            return self._outcome
        # A thread that gave up before the reader came may have met an outage that is over by now.
        return b"".join(self._file.chunks(self.start, self.stop))


# The blocks that the budget counts.
_ahead: PerProcess[weakref.WeakSet[_Block]] = PerProcess(weakref.WeakSet)


def _whole(file: RemoteFile, first: Reply | None = None) -> Iterator[bytes]:
    """All of `file` over one connection, without its Content-Encodings."""
    chunks = file.chunks(0, NO_END, first)
    for encoding in reversed(file.encodings):
        chunks = _decoded(chunks, encoding, file.target.name)
    return chunks


def _decoded(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    # urllib3 decodes only within one connection, and takes cut data for whole.
    source = ChunkedSource(name, lambda: chunks)
    if not (head := source.view(1, 0)):
        return
    # Some servers send deflate without zlib's header, whose first byte names method 8.
    compressions = {"zstd": "zstd", "deflate": "zlib" if head[0] & 0x0F == 8 else "deflate"}
    try:
        yield from unpack(RawStream(source, seekable=False), compressions.get(encoding, "gzip"), name)
    except (ConnectionError, ImportError, MemoryError):
        raise
    except EOFError:
        problem = f"stopped in the middle of its {encoding} data"
        raise ConnectionError(f"The download of {name} {problem}. Fetch it again.") from None
    except Exception:
        problem = "is damaged, or is none of gzip, deflate and zstd"
        raise OSError(f"The Content-Encoding {encoding!r} of {name} {problem}.") from None


class RemoteSource(ChunkedSource):
    """A `ByteSource` for one reader at a time. A read lets go of all that lies before it, so it is best read forwards.

    `first` is an open reply with the start of the file. A file without ranges is read over one connection.
    """

    def __init__(self, file: RemoteFile, first: Reply | None = None) -> None:
        super().__init__(file.target.name, partial(_whole, file))
        self._file, self._pid, self._clean_up, self._closed = file, os.getpid(), CleanUp(), False
        self._block_bytes = _block_bytes()
        self._most_ahead = read_ahead_bytes() // self._block_bytes if file.allows_threads else 0
        self._blocks: deque[_Block] = deque()
        if first is not None:
            file.size, file.version, file.encodings = first.size, first.version, first.encodings
            file.serves_ranges = first.allows_ranges()
            if file.serves_ranges and first.stop:
                self._chunk = b"".join(file.chunks(0, min(first.stop, FIRST_BYTES), first))
            else:
                self._chunks = _whole(file, first)
        self.version, self.serves_ranges = file.version, file.serves_ranges
        self.size = None if file.encodings else file.size

    @classmethod
    def open(cls, file: RemoteFile, first_bytes: int | None = FIRST_BYTES) -> "RemoteSource":
        """Open `file` with a request for its `first_bytes`. With None or no read-ahead, one request brings it all."""
        if file.size is not None or not file.serves_ranges:
            return cls(file)
        stop = min(first_bytes, _block_bytes()) if first_bytes and read_ahead_bytes() else None
        first = file.target.call(file.request, 0, stop)
        if first.start or (first.stop not in (None, first.size) and not first.allows_ranges()):
            first.body.close()
            first = file.target.call(file.request, 0, None)
        return cls(file, first)

    def pread(self, size: int, offset: int) -> bytes:
        parts = []
        while size > 0 and (part := self.view(size, offset)):
            parts.append(part)
            size, offset = size - len(part), offset + len(part)
        return b"".join(parts)

    def will_need(self, offset: int, size: int) -> None:
        blocks, step = self._blocks, self._block_bytes
        if self._closed or not self._file.serves_ranges or self._pid != os.getpid():
            return
        start = max(offset, blocks[-1].stop if blocks else self._offset + len(self._chunk))
        if start < (stop := min(offset + size, self.size or 0)):
            if blocks and blocks[-1].stop == start and blocks[-1].thread is None:
                start = blocks.pop().start
            blocks.extend(_Block(self._file, at, min(at + step, stop)) for at in range(start, stop, step))
        for number in range(min(len(blocks), self._most_ahead // 2)):
            block = blocks[number]
            # A short last block waits to be extended, so that small announcements do not each cost a request.
            may_grow = 1 < number == len(blocks) - 1 and block.start + step > block.stop != self.size
            if block.thread is None and not may_grow and len(_ahead()) < self._most_ahead:
                block.fetch_ahead()

    def close(self) -> None:
        self._closed = True
        self._clean_up(self._start_over)

    def _start_over(self) -> None:
        """End this process's downloads, and go on with a copy of the file that has none."""
        if self._pid == os.getpid():
            self._file.cancel()
        else:
            abandon((self._file, self._chunks))
        # A closed source lets go of its client.
        file = RemoteFile(self._file.target) if self._closed else copy.copy(self._file)
        RemoteFile.__init__(file, file.target)
        self._file, self._pid, self._blocks, self.start = file, os.getpid(), deque(), partial(_whole, file)
        super()._start_over()

    def _advance(self, offset: int, wanted: int) -> bool:
        if self._closed:
            raise ValueError(f"Cannot read {self.name}, which is closed.")
        if self.size is not None and offset >= self.size:
            return False
        # Read once, since a thread clears it if the server stops serving ranges in the middle of the file.
        serves_ranges = self._file.serves_ranges
        if self._pid != os.getpid() or (self._chunks is None and not serves_ranges):
            self._start_over()
        file, blocks = self._file, self._blocks
        if not serves_ranges:
            has_more = super()._advance(offset, wanted)
            # The end of a download that may have been dropped shows no size.
            self.size = None if file.size is None else self.size
            return has_more
        while blocks and blocks[0].stop <= offset:
            blocks.popleft()
        if not blocks or offset < blocks[0].start:
            stop = min(offset + min(wanted, self._block_bytes), blocks[0].start if blocks else NO_END)
            blocks.appendleft(_Block(file, offset, stop))
        self.will_need(offset, wanted)
        block = blocks.popleft()
        self._chunk, self._offset = block.data(), block.start
        return bool(self._chunk)
