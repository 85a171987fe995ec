"""Reads rounds of samples from their shards: many blocks at once, and the next round while this one is used."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from time import perf_counter, process_time, thread_time
from typing import NamedTuple

import numpy as np

from torchdata.datapipes._hashing import Integers
from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes.iter.shards.format import Sample, Samples, ShardReader, ShardStore
from torchdata.datapipes.iter.shards.locations import allows_threads, is_local
from torchdata.datapipes.iter.shards.order import BLOCK_BYTES
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.iter.shards.threads import RequestPool

# A distant store needs many requests in flight. For a disk or a mount, more threads would only contend for the GIL.
_REMOTE_THREADS, _LOCAL_THREADS = 72, 8
# Ranges in the page cache are read most cheaply without threads. Once reads have waited this long, threads take over.
_PATIENCE_SECONDS = 0.0007
# Samples that lie further apart than this are read by different threads.
_GAP_BYTES = 1 << 18
# Each pass over a tiny source is a round of its own. So many are fetched ahead.
_MOST_ROUNDS = 8
# A stream that so many rounds have not needed is closed.
_IDLE_ROUNDS = 3


@dataclass(eq=False)
class _Stream:
    """A reader that can go on where it stopped, more cheaply than a new one could start there."""

    reader: ShardReader
    # The first sample that it has not been asked for, the last round that used it, and its last request.
    position: int = 0
    round: int = 0
    busy: "Future[Samples] | None" = None

    def close(self) -> None:
        if self.busy is None:
            self.reader.close()
        else:
            self.busy.add_done_callback(lambda _: self.reader.close())


@dataclass(eq=False)
class _Request:
    shard: int
    numbers: list[int]
    stream: _Stream | None
    # None unless a thread has been given it.
    future: "Future[Samples] | None" = None


class _Round(NamedTuple):
    requests: list[_Request]
    # For each sample in the order of output: which request has it, and at what index.
    owners: list[int]
    indexes: list[int]


class RoundReader:
    """Reads for one pass. It holds at most two rounds of `round_length` samples."""

    def __init__(self, table: _ShardTable, subset: _Subset, store: ShardStore, round_length: int) -> None:
        self._subset = subset
        self._table, self._store, self._round_length = table, store, round_length
        self._shard = lru_cache(1024)(lambda number: (table.location(number), table.count(number)))
        self._sample_bytes = table.sample_bytes or 1
        first = table.location(0)
        threads = _LOCAL_THREADS if is_local(first) else _REMOTE_THREADS
        has_threads = allows_threads(first) and read_ahead_bytes() > 0
        self._threads = RequestPool(threads) if has_threads else None
        # While local reads have not had to wait: those that are left to the consumer's thread, in order.
        self._put_off: dict[_Request, None] | None = {} if has_threads and is_local(first) else None
        self._waited = 0.0
        # By shard and row group.
        self._streams: dict[tuple[int, int], list[_Stream]] = {}
        self._rounds = 0

    def runs(self, rounds: Iterator[Integers]) -> Generator[Iterator[Sample | None], None, None]:
        """The samples that have these numbers in the subset, in runs. None stands for one that damage has taken."""
        started: deque[tuple[int, Iterator[Sample | None]]] = deque()
        most_rounds = 1 if self._threads is None else _MOST_ROUNDS
        try:
            for numbers in rounds:
                while len(started) >= most_rounds or (
                    len(started) > 1 and len(numbers) + sum(length for length, _ in started) > 2 * self._round_length
                ):
                    yield started.popleft()[1]
                started.append((len(numbers), self._deliver(self._start(numbers))))
                # The first sample comes sooner if the next round's requests do not compete with it.
                if self._rounds == 1:
                    yield islice(started[0][1], 1)
            while started:
                yield started.popleft()[1]
        finally:
            if self._threads is not None:
                self._threads.close()
            self._close_streams(self._rounds + 1)

    def _start(self, numbers: Integers) -> _Round:
        self._rounds += 1
        self._close_streams(self._rounds - _IDLE_ROUNDS)
        table, order = self._table, np.argsort(numbers)
        stored = self._subset.members(numbers[order])
        shards = np.searchsorted(table.starts, stored, "right") - 1
        within, units = stored - table.starts[shards], table.units[shards]
        are_streams = (units == 0) | ((units > 1) & (units * self._sample_bytes >= BLOCK_BYTES))
        parts = np.where(are_streams & (units > 0), within // np.maximum(units, 1), 0)
        # A request may span samples that the subset leaves out, but none that another request will fetch.
        is_far = (np.diff(numbers[order]) > 1) | ((np.diff(within) - 1) * self._sample_bytes > _GAP_BYTES)
        is_far &= ~are_streams[1:]
        borders = np.flatnonzero((np.diff(shards) != 0) | (np.diff(parts) != 0) | is_far) + 1
        requests, longest = [], max(int(2 * BLOCK_BYTES / self._sample_bytes), 1)
        for start, stop in pairwise([0, *borders.tolist(), len(numbers)]):
            shard, step = int(shards[start]), stop - start if are_streams[start] else longest
            for first in range(start, stop, step):
                own = within[first : min(first + step, stop)].tolist()
                stream = self._stream(shard, int(parts[start]), own) if are_streams[start] else None
                requests.append(self._submit(_Request(shard, own, stream)))
        sizes = np.array([len(request.numbers) for request in requests])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        owners = np.repeat(np.arange(len(sizes)), sizes)[places]
        return _Round(requests, owners.tolist(), (places - (np.cumsum(sizes) - sizes)[owners]).tolist())

    def _reader(self, shard: int) -> ShardReader:
        return self._store.reader(*self._shard(shard))

    def _stream(self, shard: int, part: int, numbers: list[int]) -> _Stream:
        streams = self._streams.setdefault((shard, part), [])
        stream = max((each for each in streams if each.position <= numbers[0]), key=lambda s: s.position, default=None)
        if stream is None:
            streams.append(stream := _Stream(self._reader(shard)))
        stream.position, stream.round = numbers[-1] + 1, self._rounds
        return stream

    def _submit(self, request: _Request) -> _Request:
        stream = request.stream
        if self._put_off is not None and stream is None:
            self._put_off[request] = None
        elif self._threads is not None:
            before = None if stream is None else stream.busy
            request.future = self._threads.submit(self._read, request.shard, request.numbers, stream, before)
            if stream is not None:
                stream.busy = request.future
        return request

    def _read(
        self, shard: int, numbers: list[int], stream: _Stream | None, before: "Future[Samples] | None"
    ) -> Samples:
        # The pool starts requests in order, so the one before this is running or done.
        if stream is None or (before is not None and wait([before]).done and before.exception() is not None):
            with closing(self._reader(shard)) as reader:
                return reader.read(numbers)
        samples = stream.reader.read(numbers)
        if numbers[-1] + 1 == self._table.counts[shard]:
            stream.reader.close()
        return samples

    def _deliver(self, round: _Round) -> Iterator[Sample | None]:
        results: list[Samples | None] = [None] * len(round.requests)
        for owner, index in zip(round.owners, round.indexes, strict=True):
            if (samples := results[owner]) is None:
                samples = results[owner] = self._result(round.requests[owner])
            yield samples[index]

    def _result(self, request: _Request) -> Samples:
        shard, numbers, future = request.shard, request.numbers, request.future
        if future is None:
            start = perf_counter() - thread_time()
            samples = self._read(shard, numbers, request.stream, None)
            self._note_wait(request, perf_counter() - thread_time() - start)
            return samples
        if future.done() and isinstance(future.exception(), OSError):
            # It may have failed long ago, in an outage that is over.
            return self._read(shard, numbers, None, None)
        if not future.done():
            # The threads' own work, such as checking what they have read, is no wait for the store.
            start = perf_counter() - process_time()
            wait([future])
            self._store.note_wait(max(perf_counter() - process_time() - start, 0))
        return future.result()

    def _note_wait(self, request: _Request, seconds: float) -> None:
        if (put_off := self._put_off) is not None:
            del put_off[request]
            # Old waits fade, and one is never enough, so that being preempted now and then does not count.
            self._waited = 0.7 * self._waited + min(seconds, 0.6 * _PATIENCE_SECONDS)
            if self._waited > _PATIENCE_SECONDS:
                self._put_off = None
                for each in put_off:
                    self._submit(each)

    def _close_streams(self, before_round: int) -> None:
        for key, streams in list(self._streams.items()):
            for stream in [each for each in streams if each.round < before_round]:
                streams.remove(stream)
                stream.close()
            if not streams:
                del self._streams[key]
