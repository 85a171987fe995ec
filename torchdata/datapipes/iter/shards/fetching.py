"""Opens a shard for the samples that are wanted of it, and fetches their bytes, and no others, ahead of need."""

import os
import threading
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from itertools import accumulate
from typing import Any, NamedTuple

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes._io.stores import open_source
from torchdata.datapipes.iter.shards.cache import BlockCache, CachedSource, object_key
from torchdata.datapipes.iter.shards.count_files import Count
from torchdata.datapipes.iter.shards.index import MAX_INDEX_BYTES, ShardIndex, beside, index_location, index_name
from torchdata.datapipes.iter.shards.indexing import ABSENT, index_command, wrong_count
from torchdata.datapipes.iter.shards.locations import is_local, options_for
from torchdata.datapipes.iter.shards.order import Span

# Fetching this much in vain is quicker than another request.
_GAP_BYTES = 1 << 16
_LEAST_EXTENSION_BYTES = 1 << 18
_NO_END = 1 << 62


class Stretch(NamedTuple):
    """Samples `first` to `last` of a shard, which lie in its bytes from `start` to `end`."""

    first: int
    last: int
    start: int
    # None for the end of the shard, or where it is not known.
    end: int | None


def _stretches(spans: list[Span], offsets: Sequence[int] | None, spare: float) -> list[Stretch]:
    """The requests for `spans`. The closest are joined, which may fetch `spare` samples in vain."""
    if offsets is None:
        return [Stretch(0, spans[-1][1], 0, None)]
    exact = [
        Stretch(first, last, offsets[first] if first else 0, offsets[last] if last < len(offsets) else None)
        for first, last in spans
    ]
    gaps = sorted((exact[number].start - (exact[number - 1].end or 0), number) for number in range(1, len(exact)))
    joined = set()
    for gap, number in gaps:
        spare -= exact[number].first - exact[number - 1].last
        if gap > _GAP_BYTES or spare < 0:
            break
        joined.add(number)
    stretches: list[Stretch] = []
    for number, stretch in enumerate(exact):
        stretches.append(stretches.pop()._replace(last=stretch.last, end=stretch.end) if number in joined else stretch)
    return stretches


class PlannedSource:
    """A `ByteSource` that keeps the next `window` bytes of `ranges` announced, and overrules its reader's guesses."""

    def __init__(self, source: ByteSource, ranges: list[Span], window: int) -> None:
        self.size, self.version = source.size, source.version
        # Called at each read once all ranges are announced.
        self.on_announced: Callable[[], None] = lambda: None
        self._source, self._window = source, window
        self._starts = [start for start, _ in ranges]
        # These two count bytes along the ranges, without the gaps between them.
        self._before = [0, *accumulate(stop - start for start, stop in ranges)]
        self._announced = 0
        self._announce(window // 3)

    def _announce(self, until: int) -> None:
        while self._announced < min(until, self._before[-1]):
            number = bisect_right(self._before, self._announced) - 1
            stop = min(until, self._before[number + 1])
            self._source.will_need(
                self._starts[number] + self._announced - self._before[number], stop - self._announced
            )
            self._announced = stop

    def pread(self, size: int, offset: int) -> bytes:
        number = max(bisect_right(self._starts, offset) - 1, 0)
        done = self._before[number] + offset + size - self._starts[number]
        if done > self._before[-1]:
            # The last range was an estimate.
            self._before[-1] = done + max(done // 32, _LEAST_EXTENSION_BYTES)
        # In large steps, since each is at least one request.
        if self._announced - done < self._window * 2 // 3:
            self._announce(done + self._window)
        if self._announced >= self._before[-1]:
            self.on_announced()
        return self._source.pread(size, offset)

    def will_need(self, offset: int, size: int) -> None:
        pass

    def close(self) -> None:
        self.on_announced = lambda: None
        self._source.close()


class OpenShard(NamedTuple):
    # None for a local file that is read in place.
    source: PlannedSource | None
    stretches: list[Stretch]
    has_offsets: bool

    def close(self) -> None:
        if self.source is not None:
            self.source.close()


class Opener:
    """Opens shards. Their indexes are beside `summary`, if it is given."""

    def __init__(
        self, options: Mapping[str, Any], cache: BlockCache | None, summary: str | None, *, tolerant: bool
    ) -> None:
        self.options, self.tolerant = options, tolerant
        self._cache, self._summary = cache, summary

    def _source(self, location: str, shard: str) -> ByteSource:
        source = open_source(location, options_for(location, shard, self.options))
        if self._cache is None:
            return source
        if source.version is None:
            warnings.warn(
                "TarSamples does not cache files whose store gives no ETag or time of change, since it could not "
                "tell when they are stale.",
                stacklevel=1,
            )
            return source
        return CachedSource(source, self._cache, object_key(location, source.size, source.version))

    def _index(self, shard: str) -> ShardIndex | None:
        location = index_location(shard) if self._summary is None else beside(self._summary, index_name(shard))
        try:
            with closing(self._source(location, shard)) as source:
                return ShardIndex.from_bytes(source.pread(MAX_INDEX_BYTES + 1, 0), location)
        except ABSENT:
            return None
        except (OSError, ValueError) as error:
            warnings.warn(f"{error} TarSamples reads its shard from the start.", stacklevel=1)
            return None

    def _offsets(self, shard: str, samples: int, size: int | None) -> Sequence[int] | None:
        # Without a size, nothing ties an index to the shard.
        if size is None or (index := self._index(shard)) is None:
            return None
        if index.count.size != size:
            warnings.warn(
                f"The index of {public_name(shard)} is stale, so TarSamples reads that shard from its start. "
                f"Write it again with: {index_command([shard])}",
                stacklevel=1,
            )
            return None
        # If the two counts differ, reading from the start shows which is wrong.
        return index.offsets if index.count.samples == samples else None

    def open(self, shard: str, count: Count, spans: list[Span], window: int, spare: float) -> OpenShard:
        """`shard`, ready for the samples in `spans`. It fetches `window` bytes ahead, and `spare` samples in vain."""
        with ExitStack() as on_failure:
            source = None
            if self._cache is not None or not is_local(shard):
                source = on_failure.enter_context(closing(self._source(shard, shard)))
            size = os.path.getsize(shard) if source is None else source.size
            has_changed = None not in (size, count.size) and size != count.size
            if has_changed and not self.tolerant:
                raise wrong_count(shard, f"the shard had {count.size} bytes when it was counted, and now has {size}")
            is_whole = spans == [(0, count.samples)]
            offsets = None if is_whole or has_changed else self._offsets(shard, count.samples, size)
            stretches = _stretches(spans, offsets, spare)
            # Exact for the end of the shard, and otherwise an estimate.
            last_end = _NO_END if size is None else max(size * spans[-1][1] // count.samples, 1)
            ranges = [(stretch.start, stretch.end or last_end) for stretch in stretches]
            planned = None if source is None else PlannedSource(source, ranges, window)
            on_failure.pop_all()
        return OpenShard(planned, stretches, offsets is not None)


class Opening:
    """A shard that can be opened in the background, so that its first bytes are there when they are needed."""

    def __init__(self, open_shard: Callable[[], OpenShard], in_background: bool) -> None:
        self._open_shard, self._in_background = open_shard, in_background
        self._future: Future[OpenShard] | None = None

    def start(self) -> None:
        if self._future is None and self._in_background:
            future: Future[OpenShard] = Future()
            # Without a thread to spare, it is opened when it is needed.
            with suppress(RuntimeError):
                # A daemon, so that a request that cannot be interrupted never delays the exit.
                threading.Thread(target=self._run, args=(future,), name="torchdata-open", daemon=True).start()
                self._future = future

    def _run(self, future: Future[OpenShard]) -> None:
        try:
            future.set_result(self._open_shard())
        except BaseException as error:
            future.set_exception(error)

    def result(self) -> OpenShard:
        """The open shard, which the caller must close."""
        if self._future is not None and self._future.done() and isinstance(self._future.exception(), OSError):
            # That may have been long ago, in an outage that is over.
            self._future = None
        shard = self._open_shard() if self._future is None else self._future.result()
        self._future, self._in_background = None, False
        return shard

    def close(self) -> None:
        if self._future is not None:
            self._future.add_done_callback(lambda future: future.exception() or future.result().close())
