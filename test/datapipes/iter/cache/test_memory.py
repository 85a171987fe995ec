import pickle
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

from torchdata.datapipes.iter import IterableWrapper

MB = 1 << 20


@dataclass
class Sample:
    payload: bytes


def counted(count, make=lambda index: index):
    calls = []

    def load(index):
        calls.append(index)
        return make(index)

    return IterableWrapper(range(count)).map(load), calls


def image(index):
    return pytest.importorskip("PIL.Image").new("RGB", (512, 512))


def test_only_a_whole_pass_is_kept():
    source, calls = counted(4)
    pipe = source.filter(lambda _: True).in_memory_cache()
    next(iter(pipe))
    assert not pipe._is_loaded()
    with pytest.raises(TypeError, match="doesn't have valid length until the cache is loaded"):
        len(pipe)
    assert list(pipe) == list(pipe) == [0, 1, 2, 3]
    assert calls == [0, 0, 1, 2, 3]
    assert pipe._is_loaded() and len(pipe) == 4


def test_an_empty_pass_is_kept_too():
    source, calls = counted(2)
    pipe = source.filter(lambda _: False).in_memory_cache()
    assert list(pipe) == list(pipe) == []
    assert calls == [0, 1] and len(pipe) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda _: bytes(MB),
        lambda _: {"x": [("label", "a" * MB)]},
        lambda _: Sample(bytes(MB)),
        lambda _: torch.zeros(MB // 4),
        lambda _: torch.zeros(MB // 4)[:1],
        lambda _: torch.ones(MB // 12).to_sparse(),
        lambda _: numpy.zeros(MB, "u1"),
        lambda _: numpy.zeros(MB, "u1")[:1],
        lambda _: numpy.array([bytes(MB), None], dtype=object),
        lambda _: pytest.importorskip("pyarrow").table({"x": numpy.zeros(MB // 8)}),
        image,
    ],
)
def test_size_counts_what_items_hold_and_only_the_rest_is_read_again(make):
    source, calls = counted(6, make)
    pipe = source.in_memory_cache(size=2.5)
    assert len(list(pipe)) == len(list(pipe)) == 6
    assert calls == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3]


def test_overflow_below_a_shuffle_loses_nothing():
    torch.manual_seed(0)
    pipe = IterableWrapper(range(30)).shuffle().map(lambda index: (index, bytes(MB // 10))).in_memory_cache(size=1)
    for _ in range(3):
        assert sorted(index for index, _ in pipe) == list(range(30))


def test_overflow_over_an_input_that_does_not_repeat_is_an_error():
    pipe = IterableWrapper((bytes(MB) for _ in range(4)), deepcopy=False).in_memory_cache(size=1.5)
    assert len(list(pipe)) == 4
    with pytest.raises(RuntimeError, match="Raise `size`"):
        list(pipe)


def test_workers_forked_from_a_loaded_cache_read_their_own_shards():
    pipe = IterableWrapper(range(6)).sharding_filter().in_memory_cache()
    assert list(pipe) == list(range(6))
    assert list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")) == list(range(6))


def test_pickle_leaves_the_items_out():
    pipe = IterableWrapper([MB]).map(bytes).in_memory_cache()
    list(pipe)
    assert len(pickle.dumps(pipe)) < 2000


@pytest.mark.parametrize("size", [-1, "2", float("nan")])
def test_bad_size(size):
    with pytest.raises(ValueError, match="`size` must be"):
        IterableWrapper([]).in_memory_cache(size)
