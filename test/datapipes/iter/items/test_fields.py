from collections import OrderedDict

import pytest

from torchdata.datapipes.iter import IterableWrapper


def one(item):
    return IterableWrapper([item])


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (one((1, 2, 3)).drop(-1), (1, 2)),
        (one({-1: "a", 0: "b"}).drop(-1), {0: "b"}),
        (one([1, 2, 3]).slice([0, -1]), [1, 3]),
        (one([1, 2]).slice([]), []),
        (one(((1, 2), (3, 4))).flatten(0), (1, 2, (3, 4))),
        (one(((1, 2), (3, 4))).flatten(-1), ((1, 2), 3, 4)),
        (one(((1, 2),)).flatten([]), ((1, 2),)),
        (one({"": {"a": 1}, "b": {"c": 2}}).flatten(""), {"a": 1, "b": {"c": 2}}),
    ],
)
def test_a_selection_is_obeyed(pipe, expected):
    assert list(pipe) == [expected]


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (one((1, 2)).drop([0, 5]), r"given \[5\].*2 positions"),
        (one((1, 2)).drop(-3), r"given \[-3\]"),
        (one([1, 2]).drop("a"), r"given \['a'\]"),
        (one({"a": 1}).slice(["a", "b"]), r"given \['b'\].*keys \['a'\]"),
        (one({"a": 1}).slice(0), r"given \[0\]"),
        (one({0: 1}).slice(0, 2), "no `stop` or `step` for dicts"),
        (one(7).drop(0), "got int"),
        (one("ab").slice(1), "got str"),
        (one(7).flatten(), "got int"),
        (one({"a": [1]}).flatten("a"), "cannot open the list at 'a'"),
        (one({"a": {"b": 1}, "b": 2}).flatten(), "'b' twice"),
        (one({"a": {"c": 1}, "b": {"c": 2}}).flatten(), "'c' twice"),
    ],
)
def test_what_cannot_be_done_is_refused(pipe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(pipe)


@pytest.mark.filterwarnings("error")
def test_flatten_keeps_a_value_named_like_its_parent():
    assert list(one({"a": {"a": 1, "b": 2}}).flatten()) == [{"a": 1, "b": 2}]


def test_a_map_edits_each_repeat_once():
    pipe = IterableWrapper([{"x": 1}]).repeat(3).map(lambda x: x + 1, input_col="x")
    assert list(pipe) == [{"x": 2}] * 3


def test_add_index_numbers_a_repeated_dict_apart():
    numbered = list(one(OrderedDict()).repeat(3).add_index())
    assert numbered == [{"index": 0}, {"index": 1}, {"index": 2}]
    assert type(numbered[0]) is OrderedDict


def test_add_index_needs_dicts():
    with pytest.raises(NotImplementedError, match="We only support adding index to row or batch in dict type"):
        list(one(1).add_index())
