from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from support.loaders import load, numbers
from torchdata.dataloader2.graph import find_dps, list_dps, remove_dp, replace_dp, traverse_dps
from torchdata.dataloader2.linter import _check_shuffle_before_sharding
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, Mapper


@pytest.fixture
def diamond():
    source = IterableWrapper(range(3))
    near, far = source.map(str), source.map(abs)
    farther = far.collate(collate_fn=float)
    return SimpleNamespace(source=source, near=near, far=far, farther=farther, output=farther.concat(near))


def test_find_matches_the_exact_type_depth_first(diamond):
    assert find_dps(traverse_dps(diamond.output), Mapper) == [diamond.far, diamond.near]


def test_list_is_breadth_first_and_excludes_all_upstream(diamond):
    graph = traverse_dps(diamond.output)
    assert list_dps(graph) == [diamond.output, diamond.farther, diamond.near, diamond.far, diamond.source]
    assert list_dps(graph, diamond.near) == [diamond.output, diamond.farther, diamond.far]
    assert list_dps(graph, [diamond.near, diamond.farther]) == [diamond.output]


def test_replace_reaches_every_reader_and_may_wrap_the_old_pipe(diamond):
    graph = replace_dp(traverse_dps(diamond.output), diamond.source, diamond.source.header(1))
    assert graph == traverse_dps(diamond.output)
    assert list(diamond.output) == [0.0, "0"]
    assert replace_dp(graph, diamond.output, diamond.near) == traverse_dps(diamond.near)


class Holder(IterDataPipe):
    def __init__(self, *held):
        self.held = held


class Slotted:
    __slots__ = ("pipe",)

    def __init__(self, pipe):
        self.pipe = pipe


@pytest.mark.parametrize(
    "hold",
    [
        lambda pipe: [pipe, pipe],
        lambda pipe: {"a": (1, {pipe})},
        lambda pipe: {pipe: 0.5},
        lambda pipe: namedtuple("Entry", "pipe weight")(pipe, 1),
        lambda pipe: SimpleNamespace(pipe=pipe),
        Slotted,
        lambda pipe: partial(list, pipe),
        lambda pipe: pipe.reset,
    ],
)
def test_replace_in_containers(hold):
    old, new = IterableWrapper("a"), IterableWrapper("b")
    holder = Holder(hold(old), old)
    assert list_dps(replace_dp(traverse_dps(holder), old, new)) == [holder, new]


def test_a_reference_that_cannot_be_replaced_is_an_error():
    old, array = IterableWrapper("a"), numpy.empty(1, object)
    array[0] = old
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        replace_dp(traverse_dps(Holder(array)), old, IterableWrapper("b"))


def test_remove(diamond):
    graph = remove_dp(traverse_dps(diamond.output), diamond.near)
    assert list(diamond.output) == [0.0, 1.0, 2.0, 0, 1, 2]
    with pytest.raises(RuntimeError, match="Cannot remove the source DataPipe"):
        remove_dp(graph, diamond.source)
    with pytest.raises(RuntimeError, match="Cannot remove the receiving DataPipe"):
        remove_dp(graph, diamond.output)


def test_long_chains():
    source = pipe = IterableWrapper("a")
    for _ in range(2000):
        pipe = pipe.header(1)
    assert len(list_dps(replace_dp(traverse_dps(pipe), source, IterableWrapper("b")))) == 2001


def test_sharding_twice_for_one_group_is_refused():
    with pytest.raises(RuntimeError, match="Sharding twice"):
        iter(load(numbers(8).map(abs).sharding_filter()))
    by_rank = IterableWrapper(range(8)).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
    assert list(load(by_rank.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING))) == list(range(8))


def test_linter():
    shuffled, plain = IterableWrapper("a").shuffle(), IterableWrapper("b")
    assert _check_shuffle_before_sharding(plain)
    assert _check_shuffle_before_sharding(shuffled.map(str).sharding_filter().zip(plain))
    assert not _check_shuffle_before_sharding(plain.sharding_filter().shuffle())
    assert not _check_shuffle_before_sharding(shuffled.zip(plain).sharding_filter())
