import pickle
import time

import pytest
import torch

from support.loaders import take, until_error
from support.resources import no_leaks, wait_until
from torchdata.datapipes.iter import IterableWrapper, Prefetcher


def recorded(count, made):
    return IterableWrapper(range(count)).map(lambda item: made.append(item) or item)


def settles_at(made, count):
    wait_until(lambda: len(made) >= count)
    time.sleep(0.05)
    return len(made) == count


@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
def test_reads_a_bounded_way_ahead_and_not_while_paused():
    made = []
    pipe = recorded(100, made).prefetch(3)
    items = iter(pipe)
    next(items)
    assert settles_at(made, 4)
    pipe.pause()
    assert take(items, 4) == [1, 2, 3, 4]
    assert settles_at(made, 5)
    pipe.resume()
    assert settles_at(made, 8)
    pipe.shutdown()
    with pytest.raises(RuntimeError, match="invalidated"):
        next(items)


def test_an_error_comes_in_order_and_an_exception_may_be_an_item():
    taken, error = until_error(IterableWrapper([1, 2, 0, 4]).map(float(1).__truediv__).map(KeyError).prefetch(9))
    assert [item.args for item in taken] == [(1.0,), (0.5,)]
    assert type(error) is ZeroDivisionError


def test_a_break_leaves_no_thread():
    with no_leaks():
        pipe = IterableWrapper(range(100)).prefetch(2).prefetch(2)
        assert next(iter(pipe)) == 0


def test_bad_size():
    with pytest.raises(ValueError, match="positive integer"):
        Prefetcher(IterableWrapper([]), 0)


def slowly(item):
    time.sleep(0.001)
    return item


@pytest.mark.filterwarnings("ignore:Some child DataPipes")
@pytest.mark.parametrize("sizes", [(4, 4), (4, 0), (0, 4)])
@pytest.mark.parametrize("split", ["fork", "unzip"])
def test_branches_of_one_fork(sizes, split):
    source = IterableWrapper(range(40)).map(slowly)
    branches = source.fork(2) if split == "fork" else source.zip(IterableWrapper(range(40))).unzip(2)
    left, right = (branch.prefetch(size) if size else branch for branch, size in zip(branches, sizes, strict=True))
    pipe = pickle.loads(pickle.dumps(left.zip(right)))
    abandoned = iter(pipe)
    next(abandoned)
    assert list(pipe) == list(pipe) == [(item, item) for item in range(40)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pin_memory_pins():
    assert [item["x"].is_pinned() for item in IterableWrapper([{"x": torch.ones(2)}]).pin_memory()] == [True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_pin_memory_without_cuda():
    with pytest.raises(RuntimeError, match="CUDA"):
        IterableWrapper([]).pin_memory()
