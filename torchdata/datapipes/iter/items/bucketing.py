"""Pipes that batch items of similar size."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataChunk, IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, Stage
from torchdata.datapipes.iter.items.batching import InBatchShuffler
from torchdata.datapipes.utils.arguments import as_bound, at_least, check_callable
from torchdata.datapipes.utils.spacing import spaced
from torchdata.datapipes.utils.streams import janitor


class _BucketSorter(Stage[list[Any]]):
    def __init__(self, source_datapipe: IterDataPipe, sort_key: Callable[[Any], Any]) -> None:
        self.source_datapipe = source_datapipe
        self.sort_key = sort_key

    def process_items(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        for bucket in items:
            ordered = self.sort_key(bucket)
            if not isinstance(ordered, list):
                raise TypeError(
                    f"bucketbatch's `sort_key` returned {type(ordered).__name__}. It gets a whole bucket and must "
                    "return it as a sorted list, as `functools.partial(sorted, key=len)` does."
                )
            yield ordered


@functional_datapipe("bucketbatch")
class BucketBatcher(Pipe[DataChunk]):
    """Sort buckets of `batch_size * batch_num` items with `sort_key`, and cut them into batches.

    >>> list(IterableWrapper([5, 0, 4, 1, 3, 2]).bucketbatch(2, batch_num=3, sort_key=sorted))
    [[0, 1], [2, 3], [4, 5]]

    `sort_key` takes a bucket and returns it sorted. Items are shuffled across `bucket_num` buckets first, and
    batches afterwards: in closed windows, or through a sliding buffer if `use_in_batch_shuffle` is false. With one
    bucket, the default, and closed windows, sorted data is not shuffled at all.
    """

    def __new__(  # type: ignore[misc]
        cls,
        datapipe: IterDataPipe,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[Any], Any] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> IterDataPipe[DataChunk]:
        batch_size = at_least(1, "BucketBatcher", "batch_size", batch_size, AssertionError)
        bucket_size = batch_size * as_bound("BucketBatcher", "batch_num", batch_num, AssertionError)
        bucket_num = at_least(1, "BucketBatcher", "bucket_num", bucket_num, AssertionError)
        check_callable("BucketBatcher", "sort_key", sort_key, optional=True)

        # A chain, not one pipe: each shuffle takes its own seed from the loader, by its place in the graph.
        def shuffled(pipe: IterDataPipe, window: int, buffer_size: int) -> IterDataPipe:
            if use_in_batch_shuffle:
                return InBatchShuffler(pipe.batch(window)).unbatch()
            return pipe.shuffle(buffer_size=buffer_size)

        pool = bucket_size * bucket_num
        if sort_key is None:
            return shuffled(datapipe, pool, pool).batch(batch_size, drop_last)
        mixed = shuffled(datapipe, pool, pool) if bucket_num > 1 else datapipe
        ordered = _BucketSorter(mixed.batch(bucket_size), sort_key).unbatch()
        return shuffled(ordered.batch(batch_size, drop_last), bucket_num, bucket_size)


class _Length(float):
    """A sample's length that carries the sample, so that a heap never compares samples."""

    __slots__ = ("sample",)
    sample: Any


@functional_datapipe("max_token_bucketize")
class MaxTokenBucketizer(Stage[DataChunk]):
    """Make batches of at most `max_token_count` tokens, always taking the shortest of `buffer_size` samples.

    >>> list(IterableWrapper(["aaa", "b", "cccc", "dd"]).max_token_bucketize(5))
    [['b', 'dd'], ['aaa'], ['cccc']]

    Samples whose `len_fn` is below `min_len` or above `max_len` are dropped. Without `max_len`, one above
    `max_token_count` is a ValueError. With `include_padding`, every sample counts as much as the longest in its batch.
    The buffer is emptied after every `10 * buffer_size` samples, or 100 if that is more, so that long ones come too.
    """

    input_name = "datapipe"
    # The defaults keep the order of a pipe from an earlier release's checkpoint.
    _refuses_long = False
    _drain_every: int | None = None

    def __init__(
        self,
        datapipe: IterDataPipe,
        max_token_count: int,
        len_fn: Callable[[Any], float] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
    ) -> None:
        check_callable("MaxTokenBucketizer", "len_fn", len_fn)
        self.datapipe = spaced(datapipe, 2)
        self.max_token_count = max_token_count
        self.len_fn = len_fn
        self.min_len = min_len
        self.max_len = max_token_count if max_len is None else max_len
        self.buffer_size = as_bound("MaxTokenBucketizer", "buffer_size", buffer_size)
        self.include_padding = include_padding
        self._refuses_long = max_len is None
        self._drain_every = max(10 * self.buffer_size, 100)
        if not 0 <= min_len <= self.max_len:
            raise ValueError(
                f"``min_len`` should be larger than 0, or 0, and at most ``max_len`` ({self.max_len}), not {min_len}."
            )
        if self.max_len > max_token_count:
            raise ValueError(
                f"``max_token_count`` must be equal to or greater than ``max_len``: {max_token_count} < {max_len}."
            )

    def _shortest_first(self, samples: Iterable[Any]) -> Iterator[_Length]:
        heap: list[_Length] = []
        count = 0
        for sample in samples:
            length = _Length(self.len_fn(sample))
            if self._refuses_long and not length <= self.max_len:
                raise ValueError(
                    f"max_token_bucketize got a sample of length {length:g}, but `max_token_count` is {self.max_len}. "
                    f"Raise that, cut the sample, or pass `max_len={self.max_len}` to drop such samples."
                )
            if not self.min_len <= length <= self.max_len:
                janitor(sample)
                continue
            length.sample = sample
            # `heappushpop` would order equal lengths differently from torchdata 0.9.
            heapq.heappush(heap, length)
            count += 1
            if count == self._drain_every:
                count = 0
                while heap:
                    yield heapq.heappop(heap)
            elif len(heap) == self.buffer_size:
                yield heapq.heappop(heap)
        while heap:
            yield heapq.heappop(heap)

    def process_items(self, items: Iterable[Any]) -> Iterator[DataChunk]:
        batch: list[Any] = []
        total = longest = 0.0
        for length in self._shortest_first(items):
            total, longest = total + length, max(longest, length)
            if (longest * (len(batch) + 1) if self.include_padding else total) > self.max_token_count:
                yield DataChunk(batch)
                batch, total, longest = [], length, length
            batch.append(length.sample)
        if batch:
            yield DataChunk(batch)
