"""The `ByteSource` of a remote file, which fetches the ranges that are announced ahead of its reader.

Announced ranges are cut into blocks. While the process's budget has room, each block is downloaded by a thread that
ends with it. Any other is downloaded by the reader. So a full budget slows a reader down, but never stops it.
"""

import copy
import importlib.util
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._io.compression import unpack
from torchdata.datapipes._io.download import RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess, inherited
from torchdata.datapipes._io.sources import NO_END, ChunkedSource, SourceStream, read_ahead_bytes
from torchdata.datapipes._io.streams import CHUNK_BYTES, copy_of

# One file may take half of the budget, so that the next can start early. That makes 12 requests at once.
_BLOCKS_IN_BUDGET = 24
_SMALLEST_BLOCK_BYTES = 1 << 16
_LARGEST_BLOCK_BYTES = 16 << 20
# Opening a file fetches this much, which is all of most images. So a file that waits to be read holds no connection.
FIRST_BYTES = 1 << 19
_AHEAD_PER_BYTE_READ = 8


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
        yield from unpack(source, compressions.get(encoding, "gzip"), name)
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

    # As a file: the latest range that was read without a seek, a whole copy, and the progress bar.
    _run_start = _run_stop = 0
    _copy: IO[bytes] | None = None
    _bar: Any = None

    def __init__(self, file: RemoteFile, first: Reply | None = None) -> None:
        super().__init__(file.target.name, partial(_whole, file))
        self._file, self._pid, self._clean_up = file, os.getpid(), CleanUp()
        self._block_bytes, self._budget = _block_bytes(), read_ahead_bytes()
        self._most_ahead = self._budget // self._block_bytes if file.allows_threads else 0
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

    def stream(self, *, can_seek: bool = False, copy_limit: int | None = None) -> SourceStream:
        """A file that owns this source, and reads ahead while it is read in order. To seek, it needs a known size.

        With `copy_limit`, the first read out of order downloads the whole file, into memory up to that many bytes and
        otherwise into a temporary file. Without it, each such read is a new request.
        """
        self.can_seek, self._copy_limit = can_seek and self.size is not None, copy_limit
        stream = SourceStream(self, self.can_seek, CHUNK_BYTES)
        # `source_of` looks for the first name. The S3 loader of 0.9.0 yields a BytesIO, which has the second.
        vars(stream).update(byte_source=self, getvalue=partial(self.pread, NO_END, 0))
        return stream

    def _read(self, size: int, offset: int) -> bytes | memoryview:
        if self._copy is None and self._copy_limit is not None and self._run_stop != offset < (self.size or 0):
            self._run_start = self._run_stop = 0
            self._copy = copy_of(iter(lambda: self._fetch(NO_END, self._run_stop), b""), self._copy_limit)
        if self._copy is None:
            return self._fetch(size, offset)
        self._copy.seek(offset)
        return self._copy.read(min(size, _LARGEST_BLOCK_BYTES))

    def _fetch(self, size: int, offset: int) -> memoryview:
        self._run_start = self._run_start if offset == self._run_stop else offset
        # A reader that goes on past the first part will probably read the whole file. After a seek, that is less sure.
        ahead = self._budget if self._run_start == 0 < offset else _AHEAD_PER_BYTE_READ * (offset - self._run_start)
        piece = self.view(size, offset, max(min(ahead, self._budget), FIRST_BYTES))
        self._run_stop = offset + len(piece)
        if self._bar is None and getattr(sys.stderr, "isatty", bool)() and importlib.util.find_spec("tqdm"):
            tqdm, name = importlib.import_module("tqdm").tqdm, self.name.rpartition("/")[2]
            self._bar = tqdm(desc=name, total=self.size, unit="B", unit_scale=True, leave=False)
        if self._bar is not None:
            self._bar.update(len(piece)) if piece else self._bar.close()
        return piece

    def will_need(self, offset: int, size: int) -> None:
        blocks, step = self._blocks, self._block_bytes
        if self.closed or not self._file.serves_ranges or self._pid != os.getpid():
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

    def _start_over(self) -> None:
        """End this process's downloads, and go on with a copy of the file that has none."""
        if self._pid == os.getpid():
            self._file.cancel()
        else:
            inherited.append((self._file, self._chunks))
        for each in (self._copy, self._bar) if self.closed else ():
            if each is not None:
                each.close()
        # A closed source lets go of its client.
        file = RemoteFile(self._file.target) if self.closed else copy.copy(self._file)
        RemoteFile.__init__(file, file.target)
        self._file, self._pid, self._blocks, self.start = file, os.getpid(), deque(), partial(_whole, file)
        super()._start_over()

    def _advance(self, offset: int, wanted: int) -> bool:
        if self.closed:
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
