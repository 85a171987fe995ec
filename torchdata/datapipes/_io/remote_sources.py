"""The byte sources of remote files: one that fetches ranges ahead on threads, and one for a server without ranges.

A `RangedSource` keeps the ranges that were announced, and cuts blocks off their front. While the budget has room, each
block is fetched by a thread of its own, which ends with it. A block that no thread has taken is fetched by the reader
as it reads, with no buffer. So a full budget slows a reader down, but never stops it.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._io.download import Download, RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess, abandon
from torchdata.datapipes._io.sources import read_ahead_bytes

_MOST_THREADS = 16
# One file may take half of the budget, so that the next can start early. That makes 12 requests at once.
_BLOCKS_IN_BUDGET = 24
_SMALLEST_BLOCK_BYTES = 1 << 16
_LARGEST_BLOCK_BYTES = 16 << 20
# Further files that are opened and not read hang up, so that a shuffle buffer of them cannot use up the descriptors.
_MOST_IDLE_CONNECTIONS = 64
_NOTHING = memoryview(b"")


def block_bytes() -> int | None:
    """How much one request asks for, or None if read-ahead is off."""
    budget = read_ahead_bytes()
    if budget < 2 * _SMALLEST_BLOCK_BYTES:
        return None
    return min(max(budget // _BLOCKS_IN_BUDGET, _SMALLEST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)


class RemoteSource:
    """A `ByteSource` that is fastest when read forwards: a read lets go of all that lies before it."""

    serves_ranges: bool

    def __init__(self, name: str, size: int | None, version: str | None) -> None:
        self.name, self.size, self.version = name, size, version
        self._closed = False
        # The chunk that was last read from, and its offset.
        self._current = (0, _NOTHING)

    def pread(self, size: int, offset: int) -> bytes:
        if offset < 0:
            raise ValueError(f"Cannot read {self.name} at the negative offset {offset}.")
        parts = []
        while size > 0 and (part := self.view(size, offset)):
            parts.append(part)
            size, offset = size - len(part), offset + len(part)
        if len(parts) == 1 and isinstance(whole := parts[0].obj, bytes) and len(whole) == len(parts[0]):
            return whole
        return b"".join(parts)

    def view(self, size: int, offset: int) -> memoryview:
        """As many of `size` bytes as have arrived in one piece, without a copy. There are none only at the end."""
        start, chunk = self._current
        if not start <= offset < start + len(chunk):
            self._check_open()
            if self.size is not None and offset >= self.size:
                return _NOTHING
            start, data = self._chunk_at(offset, size)
            chunk = memoryview(data)
            self._current = (start, chunk)
        return chunk[offset - start : offset - start + size]

    def will_need(self, offset: int, size: int) -> None:
        pass

    def forget(self) -> None:
        """Take back all that `will_need` announced."""

    def close(self) -> None:
        self._closed = True
        self._current = (0, _NOTHING)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"Cannot read {self.name}, which is closed.")

    def _chunk_at(self, offset: int, size: int) -> tuple[int, bytes]:
        """The chunk that holds `offset`, with its own offset. The reader wants `size` bytes from there."""
        raise NotImplementedError


class SequentialSource(RemoteSource):
    """Reads over one connection. Going forwards downloads what is skipped, and going back starts again.

    `decode` turns the file's chunks into the source's, as for a Content-Encoding.
    """

    serves_ranges = False

    def __init__(
        self, file: RemoteFile, first: Reply, decode: Callable[[Iterator[bytes]], Iterator[bytes]] | None = None
    ) -> None:
        super().__init__(file.target.name, None if decode else file.size, file.version)
        self._file: RemoteFile | None = file
        self._decode = decode
        try:
            self._start(first)
        except BaseException:
            first.body.close()
            raise

    def _start(self, first: Reply | None) -> None:
        assert self._file is not None
        self._pid, self._position, self._failed = os.getpid(), 0, False
        self._download: Download | None = Download(self._file, 0, None, first, compare=True)
        chunks = iter(self._download.read, b"")
        self._chunks = self._decode(chunks) if self._decode else chunks

    def _hang_up(self) -> None:
        download, self._download, self._chunks = self._download, None, iter(())
        if self._pid != os.getpid():
            abandon(download)
        elif download is not None:
            download.close()

    def _chunk_at(self, offset: int, size: int) -> tuple[int, bytes]:
        if offset < self._position or self._failed or self._pid != os.getpid():
            self._hang_up()
            self._start(None)
        # A generator that has raised looks like one that has ended.
        self._failed = True
        for chunk in self._chunks:
            self._position += len(chunk)
            if self._position > offset:
                self._failed = False
                return self._position - len(chunk), chunk
        self._check_open()
        self._failed = False
        return offset, b""

    def close(self) -> None:
        super().close()
        self._hang_up()
        self._file = None


class _Block:
    """One request's range. `chunks` hold the bytes from `start` to `arrived`."""

    def __init__(self, file: RemoteFile, start: int, stop: int, first: Reply | None = None) -> None:
        self.start = self.arrived = start
        self.stop = stop
        self.chunks: deque[bytes] = deque()
        self.download = Download(file, start, stop, first)
        # Whether the budget counts it, and whether its thread is still at work.
        self.reserved = self.running = False
        self.error: Exception | None = None


class _Scheduler:
    """Shares out this process's budget and threads. Its lock guards the blocks of all sources."""

    def __init__(self) -> None:
        # Reentrant, because a signal handler may close a stream in the middle of anything. For that reason too,
        # lists of sources, blocks and ranges are replaced and never changed.
        self.changed = threading.Condition(threading.RLock())
        self.idle: weakref.WeakSet[RangedSource] = weakref.WeakSet()
        self._sources: list[weakref.ref[RangedSource]] = []

    def add(self, source: "RangedSource") -> None:
        self._sources = [*self._sources, weakref.ref(source)]

    def dispatch(self) -> None:
        """Start threads while there is room, first for the source that has the least ahead of its reader."""
        sources = [source for ref in self._sources if (source := ref()) is not None and not source._closed]
        if len(sources) < len(self._sources):
            self._sources = [weakref.ref(source) for source in sources]
        held = {source: sum(b.stop - b.start for b in source._blocks if b.reserved) for source in sources}
        running = sum(block.running for source in sources for block in source._blocks)
        room = min((source._budget for source in sources), default=0) - sum(held.values())
        while sources and running < _MOST_THREADS:
            source = min(sources, key=held.__getitem__)
            if taken := source._start_thread(min(room, source._budget // 2 - held[source]), held[source]):
                held[source] += taken
                room, running = room - taken, running + 1
            else:
                sources.remove(source)


_scheduler = PerProcess(_Scheduler)


class RangedSource(RemoteSource):
    """Fetches only what is announced or read. `first` is an open reply with the start of the file.

    Without `threads`, for a client that only one thread may use, an announced range is fetched as it is read.
    """

    serves_ranges = True
    size: int
    _blocks: list[_Block]

    def __init__(self, file: RemoteFile, first: Reply | None = None, *, threads: bool = True) -> None:
        super().__init__(file.target.name, file.size, file.version)
        self._file: RemoteFile | None = file
        self._budget = read_ahead_bytes()
        self._block_bytes = block_bytes() if threads else None
        self._clean_up = CleanUp()
        self._begin()
        if first is not None:
            stop = first.stop or self.size
            if stop < self.size and len(self._scheduler.idle) >= _MOST_IDLE_CONNECTIONS:
                first.body.close()
            else:
                self._blocks = [_Block(file, 0, stop, first)]
                self._scheduler.idle.add(self)

    def _begin(self) -> None:
        self._scheduler = _scheduler()
        self._reading = threading.Lock()
        # Both are sorted, and nothing in them overlaps.
        self._blocks = []
        self._wanted: list[tuple[int, int]] = []
        self._awaited: _Block | None = None
        self._scheduled = False
        # Where the last announced range ended, and whether that one had extended the one before it.
        self._announced = 0
        self._sliding = False
        # After a thread has failed, no other starts until the reader has had bytes from the server.
        self._paused = False

    def _follow_fork(self) -> None:
        if self._scheduler is not _scheduler():
            abandon(self._blocks)
            self._begin()

    def will_need(self, offset: int, size: int) -> None:
        self._follow_fork()
        with self._scheduler.changed:
            self._want(offset, offset + size)
            self._sliding = offset < self._announced < offset + size or 0 < offset == self._announced
            self._announced = offset + size
            self._dispatch(join=True)

    def forget(self) -> None:
        self._follow_fork()
        with self._scheduler.changed:
            self._wanted = []

    def close(self) -> None:
        super().close()
        self._file = None
        self._clean_up(self._cancel)

    def _cancel(self) -> None:
        self._follow_fork()
        with self._scheduler.changed:
            blocks, self._blocks, self._wanted = self._blocks, [], []
            for block in blocks:
                block.download.close()
            self._scheduler.idle.discard(self)
            self._scheduler.changed.notify_all()

    def _dispatch(self, *, join: bool = False) -> None:
        if join and not self._scheduled and self._block_bytes is not None:
            self._scheduled = True
            self._scheduler.add(self)
        if self._scheduled:
            self._scheduler.dispatch()

    def _want(self, start: int, stop: int) -> None:
        """Add a range to the wanted ones, less what blocks cover already."""
        start, stop = max(start, 0), min(stop, self.size)
        if start >= stop or self._closed:
            return
        merged: list[tuple[int, int]] = []
        for low, high in sorted([*self._wanted, (start, stop)]):
            if merged and low <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        self._wanted = merged
        for block in self._blocks:
            if block.start < stop and start < block.stop:
                self._unwant(block.start, block.stop)

    def _unwant(self, start: int, stop: int) -> None:
        pieces = (piece for low, high in self._wanted for piece in ((low, min(high, start)), (max(low, stop), high)))
        self._wanted = [(low, high) for low, high in pieces if low < high]

    def _next_range(self) -> tuple[int, int] | None:
        for start, stop in self._wanted:
            return start, stop if self._block_bytes is None else min(stop, start + self._block_bytes)
        return None

    def _add_block(self, file: RemoteFile, start: int, stop: int) -> _Block:
        block = _Block(file, start, stop)
        self._unwant(start, stop)
        self._blocks = sorted([*self._blocks, block], key=lambda block: block.start)
        return block

    def _start_thread(self, room: int, held: int) -> int:
        """Give the first block that needs a thread one, if it fits in `room`. Returns its size, or 0."""
        file, span = self._file, self._next_range()
        if self._paused or file is None or file.ignored_a_range:
            return 0
        free = (b for b in self._blocks if not b.reserved and b.arrived < b.stop and b is not self._awaited)
        block = next(free, None)
        start, stop = (block.start, block.stop) if block else span or (0, 0)
        if not 0 < stop - start <= room:
            return 0
        may_grow = block is None and self._sliding and stop == self._announced < self.size
        if may_grow and stop - start < min(held // 4, self._block_bytes or 0):
            # A reader that moves its window on with every read would otherwise cause a request for each.
            return 0
        block = block or self._add_block(file, start, stop)
        block.reserved = block.running = True
        try:
            # A daemon, so that a request that cannot be interrupted never delays the exit.
            threading.Thread(target=self._fetch, args=(block,), name="torchdata-read-ahead", daemon=True).start()
        except RuntimeError:
            # The system has no more threads, or the interpreter is exiting.
            block.reserved = block.running = False
            return 0
        return stop - start

    def _fetch(self, block: _Block) -> None:
        try:
            while block.arrived < block.stop:
                self._receive(block, block.stop - block.arrived)
        except Exception as error:
            # A reader that comes to this place later tries afresh, since the outage may be over by then.
            if self._awaited is block:
                block.error = error
        finally:
            with self._scheduler.changed:
                block.running = False
                self._scheduler.changed.notify_all()
                self._scheduler.dispatch()

    def _receive(self, block: _Block, size: int) -> None:
        """Add one chunk to `block`. After a failure, the block ends with what it has."""
        try:
            chunk = block.download.read(size)
            with self._scheduler.changed:
                block.chunks.append(chunk)
                block.arrived += len(chunk)
                if self._awaited is block:
                    self._paused = False
                    self._scheduler.changed.notify_all()
        except BaseException:
            with self._scheduler.changed:
                if block in self._blocks:
                    self._paused = True
                    self._cut(block)
            raise

    def _cut(self, block: _Block) -> None:
        block.download.close()
        stop, block.stop = block.stop, block.arrived
        self._want(block.stop, stop)

    def _release_before(self, file: RemoteFile, offset: int) -> None:
        for block in self._blocks:
            if block.stop <= offset:
                block.download.close()
            elif block.arrived + _LARGEST_BLOCK_BYTES < offset and not (block.reserved or file.ignored_a_range):
                # A new request is quicker than reading up to there.
                self._cut(block)
            while block.chunks and block.start + len(block.chunks[0]) <= offset:
                block.start += len(block.chunks.popleft())
        self._blocks = [block for block in self._blocks if block.stop > offset and block.start < block.stop]
        self._unwant(0, offset)

    def _block_at(self, offset: int, size: int) -> _Block:
        file = self._file
        self._check_open()
        assert file is not None
        self._release_before(file, offset)
        self._want(offset, offset + size)
        if self._blocks and self._blocks[0].start <= offset:
            return self._blocks[0]
        span = self._next_range()
        self._check_open()
        assert span is not None
        start, stop = span
        if file.ignored_a_range:
            # Each request would download all that lies before its range, so one has to do for the rest.
            stop = self._blocks[0].start if self._blocks else self.size
        return self._add_block(file, start, stop)

    def _chunk_at(self, offset: int, size: int) -> tuple[int, bytes]:
        self._follow_fork()
        self._scheduler.idle.discard(self)
        changed = self._scheduler.changed
        with self._reading:
            try:
                while True:
                    with changed:
                        block = self._block_at(offset, size)
                        self._awaited = None if offset < block.arrived else block
                        self._dispatch(join=size > (self._block_bytes or size))
                        if offset < block.arrived:
                            return block.start, block.chunks[0]
                        if block.running:
                            while block.running and block.arrived <= offset and not self._closed:
                                changed.wait()
                            if block.error is not None and block.arrived <= offset and not self._closed:
                                raise block.error
                            continue
                    self._receive(block, max(offset + size - block.arrived, _SMALLEST_BLOCK_BYTES))
            except BaseException:
                # The error's traceback may keep this source alive long after its reader has left.
                self._cancel()
                raise
            finally:
                self._awaited = None


def opened_source(file: RemoteFile, first: Reply) -> RemoteSource:
    """The source of a file whose first reply, to a request for a range from 0, tells whether ranges are served."""
    # Only a sequential source can resume a file without a version safely.
    if first.stop is None or not file.size or (file.version is None and first.stop == file.size):
        return SequentialSource(file, first)
    if first.stop > 1 or file.size == 1:
        return RangedSource(file, first)
    # Reading the one byte of a probe frees its connection for the next request.
    with suppress(Exception):
        first.body.read(1)
    first.body.close()
    return RangedSource(file)
