import operator
import pickle
import random
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

from torchdata.datapipes.iter import IterableWrapper

MB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore:The items do not fit")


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
        lambda _: torch.ones(MB // 12).to_sparse(),
        lambda _: numpy.zeros(MB, "u1"),
        lambda _: numpy.array([bytes(MB), None], dtype=object),
        lambda _: pytest.importorskip("pyarrow").table({"x": numpy.zeros(MB // 8)}),
        image,
    ],
)
def test_size_counts_what_items_hold(make):
    for size, reads in (3.5, 3), (2.5, 6):
        source, calls = counted(3, make)
        pipe = source.in_memory_cache(size)
        assert len(list(pipe)) == len(list(pipe)) == 3
        assert len(calls) == reads


def test_a_view_is_kept_without_the_rest_of_its_storage():
    pipe = IterableWrapper(torch.zeros(4, MB)[:, :2].unbind(), deepcopy=False).in_memory_cache(size=1)
    assert len(list(pipe)) == 4 and pipe._is_loaded()


def test_later_stages_edit_no_kept_item():
    def edit(item):
        item["nested"][0]["tensor"] += 1
        item["array"] += 1
        item["object"].payload += b"!"
        return item["x"], item["nested"][0]["tensor"].item(), item["array"].item(), item["object"].payload

    item = {"x": -1, "nested": ({"tensor": torch.zeros(1)},), "array": numpy.zeros(1), "object": Sample(b"")}
    pipe = IterableWrapper([item]).in_memory_cache().map(operator.neg, "x").map(edit)
    assert list(pipe) == list(pipe) == list(pipe) == [(1, 1, 1, b"!")]


def test_an_open_file_is_refused():
    with pytest.raises(TypeError, match="in_memory_cache cannot copy a BufferedReader"):
        list(IterableWrapper([__file__]).open_files("b").in_memory_cache())


def test_overflow_loses_nothing_of_an_input_whose_order_changes():
    rng = random.Random(0)
    source = IterableWrapper([30]).flatmap(lambda count: rng.sample(range(count), count))
    pipe = source.map(lambda index: (index, bytes(MB // 10))).in_memory_cache(size=1)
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
