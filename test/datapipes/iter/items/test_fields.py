from collections import OrderedDict

import pytest

from torchdata.datapipes.iter import IterableWrapper


def one(item):
    return IterableWrapper([item])


@pytest.mark.parametrize(
    ("pipe", "expected", "warning"),
    [
        (one((1, 2)).drop([0, 5]), (2,), r"ignores \[5\]"),
        (one((1, 2)).drop(-1), (1, 2), "counted from 0"),
        (one([1, 2]).drop("a"), [1, 2], r"ignores \['a'\]"),
        (one({"a": 1}).slice(["a", "b"]), {"a": 1}, r"ignores \['b'\]"),
        (one({"a": 1}).slice(0), {"a": 1}, "not one of its keys"),
        (one(7).drop(0), 7, "leaves this int"),
        (one(7).flatten(), 7, "leaves this int"),
        (one({"a": {"b": 1}, "b": 2}).flatten(), {"b": 2}, "'b' twice"),
        (one({"a": {"c": 1}, "b": {"c": 2}}).flatten(), {"c": 2}, "'c' twice"),
    ],
)
def test_what_cannot_be_done_is_a_warning(pipe, expected, warning):
    with pytest.warns(UserWarning, match=warning):
        assert list(pipe) == [expected]


def test_slice_warns_of_arguments_that_it_ignores():
    with pytest.warns(UserWarning, match="ignores `stop`"):
        one((1, 2)).slice([0], 1)


def test_flatten_takes_the_first_position_in_a_list():
    assert list(one(((1, 2), (3, 4))).flatten([0])) == [(1, 2, (3, 4))]


@pytest.mark.filterwarnings("error")
def test_flatten_keeps_a_value_named_like_its_parent():
    assert list(one({"a": {"a": 1, "b": 2}}).flatten()) == [{"a": 1, "b": 2}]


def test_add_index_numbers_a_repeated_dict_apart():
    numbered = list(one(OrderedDict()).repeat(3).add_index())
    assert numbered == [{"index": 0}, {"index": 1}, {"index": 2}]
    assert type(numbered[0]) is OrderedDict


def test_add_index_needs_dicts():
    with pytest.raises(NotImplementedError, match="We only support adding index to row or batch in dict type"):
        list(one(1).add_index())
