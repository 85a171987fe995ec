import itertools

import pytest

from support.cases.items import numbers
from support.sources import Counting


def test_endless_cycle():
    pipe = numbers(2).cycle()
    assert list(itertools.islice(pipe, 5)) == [0, 1, 0, 1, 0]
    with pytest.raises(TypeError, match="instance cycles forever, and therefore doesn't have valid length"):
        len(pipe)


def test_endless_cycle_over_nothing_ends():
    with pytest.warns(UserWarning, match="source is empty"):
        assert list(numbers(0).cycle()) == []


def test_endless_cycle_over_a_used_up_iterator_raises():
    running = iter(Counting(iter("ab")).cycle())
    assert next(running) + next(running) == "ab"
    with pytest.raises(RuntimeError, match="can be read only once"):
        next(running)


def test_endless_cycle_goes_on_after_passes_that_are_empty_by_chance():
    calls = itertools.count()
    pipe = numbers(1).filter(lambda _: next(calls) % 600 == 0).cycle()
    assert list(itertools.islice(pipe, 4)) == [0] * 4
