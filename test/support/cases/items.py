from operator import neg

from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper


def numbers(count=6):
    return IterableWrapper(range(count))


def rows():
    return IterableWrapper([(1, (2, 3)), (4, (5, 6))])


def zipped(branches):
    return branches[0].zip(*branches[1:])


async def negated(number):
    return -number


CASES = [
    Case("iter.BatchAsyncMapper", lambda _: numbers().async_map_batches(negated, 4), 6),
    Case("iter.BatchMapper", lambda _: numbers().map_batches(reversed, 4)),
    Case("iter.BucketBatcher", lambda _: numbers().bucketbatch(2, sort_key=sorted)),
    Case("iter.Cycler", lambda _: numbers().cycle(2), 12),
    Case("iter.Dropper", lambda _: rows().drop(0), 2),
    Case("iter.Enumerator", lambda _: numbers().enumerate(), 6),
    Case("iter.FlatMapper", lambda _: numbers().flatmap(range)),
    Case("iter.Flattener", lambda _: rows().flatten(), 2),
    Case("iter.Header", lambda _: numbers().header(4), 4),
    Case("iter.InBatchShuffler", lambda _: numbers().batch(3).in_batch_shuffle(), 2, read=sorted),
    Case("iter.IndexAdder", lambda _: IterableWrapper([{"a": 1}, {"a": 2}]).add_index(), 2),
    Case("iter.IterKeyZipper", lambda _: numbers().zip_with_iter(numbers(9).shuffle(), neg), 6),
    Case("iter.LengthSetter", lambda _: numbers(4).flatmap(range).set_length(6), 6),
    Case("iter.MapKeyZipper", lambda _: numbers().zip_with_map(SequenceWrapper("abcdef"), neg), 6),
    Case("iter.MapOrSkip", lambda _: IterableWrapper("1x2").map_or_skip(int)),
    Case("iter.MapToIterConverter", lambda _: SequenceWrapper("abc").to_iter_datapipe(), 3),
    Case("iter.MaxTokenBucketizer", lambda _: numbers().max_token_bucketize(6, len_fn=abs, buffer_size=2)),
    Case("iter._MemoryCell", lambda _: numbers().memory_cell(2)),
    Case("iter.MultiplexerLongest", lambda _: numbers().mux_longest(numbers(2)), 8),
    Case("iter.RandomSplitter", lambda _: numbers().random_split({"a": 2, "b": 1}, seed=0, target="a"), 4),
    Case("iter.Repeater", lambda _: numbers().repeat(2), 12),
    Case("iter.RoundRobinDemultiplexer", lambda _: zipped(numbers().round_robin_demux(2)), 3),
    Case("iter.Rows2Columnar", lambda _: rows().batch(1).rows2columnar(["a", "b"]), 2),
    Case("iter.SampleMultiplexer", lambda _: SampleMultiplexer({numbers(): 1, numbers(3): 2}), 9, ordered=False),
    Case("iter.ShardExpander", lambda _: IterableWrapper(["{0..3}.tar"]).shard_expand()),
    Case("iter.ShuffledFlatMapper", lambda _: numbers().batch(2).shuffled_flatmap(buffer_size=2), 6, ordered=False),
    Case("iter.Slicer", lambda _: rows().slice(1), 2),
    Case("iter.ThreadPoolMapper", lambda _: numbers().threadpool_map(neg, scheduled_tasks=2), 6),
    Case("iter.UnZipper", lambda _: zipped(rows().unzip(2)), 2),
    Case("iter.ZipperLongest", lambda _: numbers().zip_longest(numbers(2)), 6),
]
