import asyncio
import functools
import threading

import pytest

from support.cases.items import negated, numbers
from support.programs import python
from support.sources import Counting


def test_concurrency_is_reached_and_not_passed():
    active, levels = set(), []

    async def work(number):
        active.add(number)
        levels.append(len(active))
        for _ in range(20 - number):
            await asyncio.sleep(0)
        active.remove(number)
        return number

    assert list(numbers(20).async_map_batches(work, 10, max_concurrency=3)) == list(range(20))
    assert max(levels) == 3


def test_batches_and_their_length():
    pipe = numbers(3).async_map_batches(negated, 2, flatten=False)
    assert (len(pipe), list(pipe)) == (2, [[0, -1], [-2]])
    assert list(pipe.flatten()) == [[0, -1], [-2]]


def test_partials_and_callable_objects_are_coroutine_functions_too():
    class Client:
        async def __call__(self, number):
            return -number

    for fn in (Client(), functools.partial(negated)):
        assert list(numbers(3).async_map_batches(fn, 2)) == [0, -1, -2]


def test_two_pipes_can_be_interleaved():
    first, second = (numbers(3).async_map_batches(negated, size) for size in (1, 2))
    assert list(first.zip(second)) == [(0, 0), (-1, -1), (-2, -2)]


def test_it_runs_inside_a_running_loop():
    async def notebook_cell():
        return list(numbers(3).async_map_batches(negated, 2))

    before = set(threading.enumerate())
    assert asyncio.run(notebook_cell()) == [0, -1, -2]
    assert set(threading.enumerate()) <= before


def test_a_break_leaves_no_loop_task_or_thread():
    loops, tasks = set(), []

    async def work(number):
        loops.add(asyncio.get_running_loop())
        tasks.append(asyncio.create_task(asyncio.Event().wait()))
        return await asyncio.to_thread(abs, number)

    source, before = Counting(), set(threading.enumerate())
    for number in source.async_map_batches(work, 4):
        if number == 5:
            break
    assert source.pulled == 8
    assert [loop.is_closed() for loop in loops] == [True]
    assert all(task.cancelled() for task in tasks)
    assert set(threading.enumerate()) <= before


def test_an_error_cancels_the_rest_of_its_batch():
    cleaned_up = []

    async def work(number):
        if number == 2:
            raise OSError("refused")
        try:
            await asyncio.Event().wait()
        finally:
            cleaned_up.append(number)

    with pytest.raises(OSError, match="refused"):
        list(numbers().async_map_batches(work, 4))
    assert sorted(cleaned_up) == [0, 1, 3]


def test_python_exits_quietly_in_the_middle_of_a_pass():
    script = """
import asyncio
from torchdata.datapipes.iter import IterableWrapper

async def work(number):
    return await asyncio.to_thread(abs, number)

running = iter(IterableWrapper(range(999)).threadpool_map(abs).async_map_batches(work, 4))
next(running)
"""
    assert "Traceback" not in python("-c", script).stderr
