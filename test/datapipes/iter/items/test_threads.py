import operator
import threading

import pytest

from support.cases.items import numbers
from support.sources import Counting
from torchdata.datapipes.iter import IterableWrapper


def test_calls_overlap_and_order_is_kept():
    second_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_done.wait(20)
        second_done.set()
        return number

    assert list(numbers().threadpool_map(work, max_workers=2)) == list(range(6))


@pytest.mark.parametrize(("input_col", "output_col"), [(["b", "a"], None), (["a", "b"], "c"), (("a", "b"), ["a"])])
def test_dict_columns_are_those_of_map(input_col, output_col):
    source = IterableWrapper([{"a": 1, "b": 5}])
    arguments = (operator.sub, input_col, output_col)
    assert list(source.threadpool_map(*arguments)) == list(source.map(*arguments))


def test_reading_ahead_is_bounded_and_a_break_ends_the_threads():
    source, before = Counting(), set(threading.enumerate())
    for number in source.threadpool_map(abs, scheduled_tasks=4, thread_name_prefix="mine"):
        assert source.pulled == number + 5
        assert any(thread.name.startswith("mine") for thread in threading.enumerate())
        if number == 20:
            break
    assert set(threading.enumerate()) <= before


def test_a_break_cancels_calls_that_have_not_begun():
    begun, never = [], threading.Event()

    def work(number):
        begun.append(number)
        never.wait(0.1 if number else 0)

    next(iter(Counting().threadpool_map(work, scheduled_tasks=200, max_workers=1)))
    assert len(begun) < 100


@pytest.mark.parametrize(
    "pipe",
    [
        Counting([1, 2, 3], ZeroDivisionError()).threadpool_map(abs),
        IterableWrapper([6, 3, 2, 0, 1]).threadpool_map(lambda divisor: 6 // divisor),
    ],
    ids=["source", "function"],
)
def test_an_error_comes_after_earlier_items_and_ends_the_threads(pipe):
    before = set(threading.enumerate())
    running = iter(pipe)
    assert [next(running) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        next(running)
    assert set(threading.enumerate()) <= before
