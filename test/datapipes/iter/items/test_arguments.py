"""Bad arguments are refused when a pipe is built, with the types and phrases that callers of 0.9 match."""

import math
import re

import pytest

from support.cases.items import negated, numbers
from support.sources import Counting
from torchdata.datapipes.iter import MapToIterConverter, SampleMultiplexer
from torchdata.datapipes.map import IterToMapConverter, SequenceWrapper

REFUSED = [
    (lambda: numbers().header("3"), TypeError, "`limit` must be an integer"),
    (lambda: numbers().set_length(-1), AssertionError, "`length`"),
    (lambda: numbers().repeat(1), ValueError, "The number of repetition must be > 1"),
    (lambda: numbers().repeat(2.5), TypeError, "`times` must be an integer"),
    (lambda: numbers().cycle(-1), ValueError, "Expected non-negative count"),
    (lambda: numbers().enumerate("a"), TypeError, "`starting_index`"),
    (lambda: numbers().flatmap(3), TypeError, "FlatMapper's `fn`"),
    (lambda: numbers().flatmap(abs, [0, 1]), ValueError, "2 are required"),
    (lambda: numbers().shuffled_flatmap(buffer_size=0), AssertionError, "`buffer_size`"),
    (lambda: numbers().map_batches(list, 0), AssertionError, "`batch_size`"),
    (lambda: numbers().map_or_skip(abs, max_consecutive_failures=0), ValueError, "`max_consecutive_failures`"),
    (lambda: numbers().map_or_skip(divmod), ValueError, "1 are required"),
    (lambda: numbers().threadpool_map(abs, [0, 1]), ValueError, "2 are required"),
    (lambda: numbers().threadpool_map(abs, None, 0), ValueError, "`output_col` must be None"),
    (lambda: numbers().threadpool_map(abs, 0, [0, 1]), ValueError, "single-element"),
    (lambda: numbers().threadpool_map(abs, scheduled_tasks=0), ValueError, "`scheduled_tasks`"),
    (lambda: numbers().threadpool_map(abs, max_workers=0), ValueError, "`max_workers`"),
    (lambda: numbers().async_map_batches(abs, 2), ValueError, "`async def`"),
    (lambda: numbers().async_map_batches(negated, 0), AssertionError, "`batch_size`"),
    (lambda: numbers().async_map_batches(negated, 2, max_concurrency=0), ValueError, "`max_concurrency`"),
    (lambda: numbers().bucketbatch(0), AssertionError, "`batch_size`"),
    (lambda: numbers().bucketbatch(2, batch_num=0), AssertionError, "`batch_num`"),
    (lambda: numbers().bucketbatch(2, bucket_num=0), AssertionError, "`bucket_num`"),
    (lambda: numbers().max_token_bucketize(5, min_len=-1), ValueError, "``min_len`` should be larger than 0"),
    (lambda: numbers().max_token_bucketize(5, min_len=6), ValueError, "``min_len`` should be larger than 0"),
    (lambda: numbers().max_token_bucketize(5, max_len=6), ValueError, "``max_token_count`` must be"),
    (lambda: numbers().max_token_bucketize(5, buffer_size=0), ValueError, "`buffer_size`"),
    (lambda: numbers().slice([0], 0), ValueError, "no `stop` or `step`"),
    (lambda: numbers().rows2columnar([]), ValueError, "at least one column"),
    (lambda: numbers().rows2columnar(["a", "a"]), ValueError, "each only once"),
    (lambda: numbers().unzip(2, columns_to_skip=[2]), ValueError, "`columns_to_skip` has [2]"),
    (lambda: numbers().zip_longest([1]), TypeError, "IterDataPipe"),
    (lambda: numbers().zip_with_iter([1], abs), TypeError, "`ref_datapipe`"),
    (lambda: numbers().zip_with_iter(numbers(), abs, buffer_size=0), ValueError, "`buffer_size`"),
    (lambda: numbers().zip_with_map({}, abs), TypeError, "`map_datapipe`"),
    (lambda: numbers().round_robin_demux(0), ValueError, "Expected `num_instaces`"),
    (lambda: numbers().unzip(1, columns_to_skip=[0]), RuntimeError, "no column left"),
    (lambda: numbers().random_split({"a": 1}, 0, target="b"), KeyError, "does not match any key"),
    (lambda: numbers().random_split([0.5, 0.5], 0), TypeError, "`weights`"),
    (lambda: numbers().random_split({}, 0), ValueError, "`weights`"),
    (lambda: numbers().random_split({"a": 0}, 0), ValueError, "`weights`"),
    (lambda: numbers().random_split({"a": 2, "b": -1}, 0), ValueError, "`weights`"),
    (lambda: numbers().random_split({"a": math.nan}, 0), ValueError, "`weights`"),
    (lambda: Counting().random_split({"a": 1}, 0), TypeError, "needs `total_length`"),
    (lambda: SampleMultiplexer({}), ValueError, "Empty dictionary"),
    (lambda: SampleMultiplexer({numbers(): 0}), ValueError, "Expecting a positive and non-zero weight"),
    (lambda: SampleMultiplexer({numbers(): math.nan}), ValueError, "Expecting a positive and non-zero weight"),
    (lambda: SampleMultiplexer({numbers(): math.inf}), ValueError, "Expecting a positive and non-zero weight"),
    (lambda: MapToIterConverter([1]), TypeError, "can only apply on MapDataPipe"),
    (lambda: SequenceWrapper("ab").unzip(0), ValueError, "`sequence_length`"),
    (lambda: IterToMapConverter([(1, 2)]), TypeError, "can only apply on IterDataPipe"),
]


@pytest.mark.parametrize(("build", "error", "phrase"), REFUSED)
def test_refused(build, error, phrase):
    with pytest.raises(error, match=re.escape(phrase)):
        build()
