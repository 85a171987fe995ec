import pickle

import numpy
import pytest

from support.sources import Counting
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper


def test_the_converter_loads_once_and_only_when_needed():
    source = Counting("ab")
    pipe = source.set_length(2).to_map_datapipe(lambda letter: (letter, ord(letter)))
    assert (len(pipe), source.pulled) == (2, 0)
    assert (pipe["a"], pipe["b"], source.pulled) == (97, 98, 2)
    with pytest.raises(IndexError, match="'c' is invalid"):
        pipe["c"]


def test_the_length_of_an_unsized_source_costs_one_warning():
    pipe = Counting("ab").enumerate().to_map_datapipe()
    with pytest.warns(UserWarning, match="Data from prior DataPipe") as caught:
        assert len(pipe) == len(pipe) == 2
    assert len(caught) == 1


def test_a_duplicate_key_is_an_error():
    with pytest.raises(ValueError, match="Found duplicate key 1"):
        IterableWrapper([(1, "a"), (1, "b")]).to_map_datapipe()[1]


def test_later_stages_edit_no_kept_value():
    pipe = SequenceWrapper([{"x": 1}]).to_iter_datapipe().map(str, "x").map(repr, "x")
    assert list(pipe) == list(pipe) == [{"x": "'1'"}]
    cached = SequenceWrapper(["ab"]).map(list).in_memory_cache().map(list.pop)
    assert cached[0] == cached[0] == "b"


@pytest.mark.parametrize(
    ("item", "error", "phrase"),
    [
        (1, TypeError, "Cannot convert dictionary update element"),
        ((1, 2, 3), ValueError, "dictionary update sequence element has length 3"),
    ],
)
def test_items_must_be_pairs(item, error, phrase):
    with pytest.raises(error, match=phrase):
        IterableWrapper([item]).to_map_datapipe()[0]


@pytest.mark.parametrize("error", [KeyError, IndexError])
def test_a_failed_load_is_neither_the_end_of_the_data_nor_kept(error):
    source = Counting([(0, "a")], error("bad row"))
    pipe = source.set_length(2).to_map_datapipe()
    with pytest.raises(RuntimeError, match="bad row"):
        list(pipe)
    source.items, source.error = [(0, "a"), (1, "b")], None
    assert list(pipe) == ["a", "b"]


@pytest.mark.parametrize(("indices", "expected"), [([], []), (numpy.array([2, 0]), ["c", "a"]), (None, list("abc"))])
def test_indices_to_iterate_over(indices, expected):
    pipe = SequenceWrapper("abc").to_iter_datapipe(indices)
    assert (len(pipe), list(pipe)) == (len(expected), expected)


def test_a_spent_iterator_of_indices_is_an_error_and_not_an_empty_pass():
    pipe = SequenceWrapper("abc").to_iter_datapipe(iter([2, 0]))
    assert list(pipe) == ["c", "a"]
    with pytest.raises(RuntimeError, match="used up `indices`"):
        list(pipe)


def test_the_cache_reads_each_index_once():
    calls = []
    pipe = SequenceWrapper("ab").map(calls.append).in_memory_cache()
    assert list(pipe) == list(pipe) == [None, None]
    assert calls == ["a", "b"]


@pytest.mark.parametrize(
    "pipe", [SequenceWrapper("ab").in_memory_cache(), IterableWrapper("ab").enumerate().to_map_datapipe()]
)
def test_loaded_values_are_not_pickled(pipe):
    before = pipe.__getstate__().keys()
    assert pipe[1] == "b"
    assert pipe.__getstate__().keys() == before
    assert pickle.loads(pickle.dumps(pipe))[1] == "b"


def test_unzip_skips_columns_and_does_not_end_at_a_short_item():
    first, third = SequenceWrapper([(1, 2, 3), (4, 5)]).unzip(3, columns_to_skip=[1])
    assert list(first) == [1, 4]
    with pytest.raises(ValueError, match="without a column 2"):
        list(third)


def test_a_missing_key_shows_no_credentials():
    with pytest.raises(IndexError, match=r"host/a\.tar") as caught:
        IterableWrapper([]).to_map_datapipe()["https://host/a.tar?sig=hunter2"]
    assert "hunter2" not in str(caught.value)
