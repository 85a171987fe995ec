import io
import pickle

import pytest

from support.loaders import load
from support.sources import Counting
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import StreamWrapper, decode_sample


def test_failures_are_logged_by_key_counted_and_closed(caplog):
    def parse(sample):
        sample.pop("__key__")
        return int(sample[".cls"].read())

    samples = [{"__key__": f"100%s/{text}", ".cls": StreamWrapper(io.BytesIO(text.encode()))} for text in "1x2"]
    pipe = Counting(samples).map_or_skip(parse)
    assert list(pipe) == [1, 2]
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("torchdata.datapipes", "WARNING")
    assert "sample '100%s/x': ValueError: invalid literal" in record.getMessage()
    assert pipe._skipped == 1
    assert [sample[".cls"].closed for sample in samples] == [False, True, False]


def test_items_without_a_key_are_named_by_path_or_position(caplog):
    items = [{}, ("a.jpg", io.BytesIO()), 5]
    assert list(Counting(items).map_or_skip(decode_sample)) == [{}]
    assert [message.split(":")[0] for message in caplog.messages] == [
        "map_or_skip skips sample 'a.jpg'",
        "map_or_skip skips item 2",
    ]


def test_the_count_spans_passes_and_is_not_pickled():
    pipe = IterableWrapper("1x").map_or_skip(int)
    assert list(pipe.cycle(3)) == [1, 1, 1]
    assert pipe._skipped == 3
    assert pickle.loads(pickle.dumps(pipe))._skipped == 0


def test_columns():
    assert list(IterableWrapper([("a", "1"), ("b", "x"), ("c",)]).map_or_skip(int, 1, -1)) == [("a", "1", 1)]


def test_it_gives_up_on_a_run_of_failures_only():
    source = Counting("xx1xx2xxx3")
    running = iter(source.map_or_skip(int, max_consecutive_failures=3))
    assert [next(running), next(running)] == [1, 2]
    with pytest.raises(RuntimeError, match="gives up after 3 failures in a row") as caught:
        next(running)
    assert isinstance(caught.value.__cause__, ValueError)
    assert source.pulled == 9


def test_a_pass_of_failures_only_is_an_error_and_an_empty_one_is_not():
    with pytest.raises(RuntimeError, match=r"every one of its 2 items.*ValueError"):
        list(IterableWrapper("xy").map_or_skip(int))
    assert list(IterableWrapper("").map_or_skip(int)) == []


def test_a_bad_sample_that_is_alone_in_its_share_is_skipped():
    assert list(load(IterableWrapper("1x3").sharding_filter().map_or_skip(int))) == [1, 3]


def test_interrupts_and_errors_of_the_source_are_not_skipped():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(IterableWrapper("1").map_or_skip(interrupt))
    with pytest.raises(OSError, match="disk"):
        list(Counting("1", OSError("disk")).map_or_skip(int))
