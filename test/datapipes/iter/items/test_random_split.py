import pickle
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.cases.items import numbers
from support.sources import Counting

HALVES = {"a": 1, "b": 1}


@given(st.integers(0, 60), st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(any), st.integers(0, 9))
@example(10, [7, 2, 1], 0)
@example(3, [8, 2], 1)
def test_parts_hold_every_item_once_and_whole_shares_exactly(total, tenths, seed):
    parts = numbers(total).random_split({key: weight / 10 for key, weight in enumerate(tenths)}, seed)
    contents = [list(part) for part in parts]
    assert sorted(item for content in contents for item in content) == list(range(total))
    shares = [Fraction(weight * total, sum(tenths)) for weight in tenths]
    assert all(len(content) < share + 1 for content, share in zip(contents, shares, strict=True))
    if all(share.denominator == 1 for share in shares):
        assert list(map(len, parts)) == list(map(len, contents)) == shares
    else:
        with pytest.raises(TypeError, match="Lengths of the split cannot be known in advance"):
            len(parts[0])


@pytest.mark.parametrize(("total", "weights"), [(90, (0.7, 0.3)), (3, (0.1, 0.1, 0.1)), (100, (0.07, 0.93))])
def test_rounding_does_not_hide_a_length(total, weights):
    parts = numbers(total).random_split(dict(enumerate(weights)), 0)
    assert sum(map(len, parts)) == total


def test_a_target_is_the_same_part():
    assert list(numbers(40).random_split(HALVES, 3, target="b")) == list(numbers(40).random_split(HALVES, 3)[1])


def test_parts_without_a_seed_do_not_overlap():
    a, b = numbers(100).random_split(HALVES, None)
    assert sorted([*a, *b]) == list(range(100))
    a.override_seed(None)
    assert sorted([*a, *b]) == list(range(100))


def test_override_seed_acts_on_all_parts_from_the_next_pass():
    a, b = pickle.loads(pickle.dumps(numbers(40).random_split(HALVES, 0)))
    before = list(a)
    running = iter(a)
    first = next(running)
    assert b.override_seed(1) is b
    assert [first, *running] == before
    assert list(a) == list(numbers(40).random_split(HALVES, 1, target="a")) != before


def test_starting_one_part_invalidates_the_other():
    a, b = map(iter, numbers(40).random_split(HALVES, 0))
    next(a), next(b)
    with pytest.raises(RuntimeError, match="iterator has been invalidated"):
        next(a)


def test_a_source_longer_than_declared_is_an_error():
    with pytest.raises(ValueError, match="more items than its `total_length` of 4"):
        list(Counting().random_split(HALVES, 0, total_length=4, target="a"))


def test_no_length_is_claimed_once_the_source_is_sharded():
    source = numbers(40).sharding_filter()
    part = source.random_split(HALVES, 0, target="a")
    source.apply_sharding(2, 0)
    with pytest.raises(TypeError, match="the source has 20 items"):
        len(part)
