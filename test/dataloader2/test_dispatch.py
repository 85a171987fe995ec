import os
import time

import pytest

from support.loaders import START_METHODS, dispatched, load, numbers, rotated, take, until_error, with_pid
from torchdata.dataloader2._workers import dispatcher, pool
from torchdata.datapipes.iter import IterableWrapper


def source(count):
    return IterableWrapper(range(count))


@pytest.mark.parametrize("method", START_METHODS)
def test_one_process_deals_items_in_turn(method):
    with load(dispatched(source(9).map(with_pid)).map(with_pid), 2, method) as loader:
        take(iter(loader), 2)
        items = list(loader)
    assert [item for (item, _), _ in items] == list(range(9))
    (dealer,) = {pid for (_, pid), _ in items}
    first, second = items[0][1], items[1][1]
    assert [pid for _, pid in items] == [first, second] * 4 + [first]
    assert len({os.getpid(), dealer, first, second}) == 4


@pytest.mark.parametrize("pipe", [dispatched(numbers(9)), dispatched(source(9)).sharding_filter()])
def test_a_sharding_filter_on_the_same_branch_loses_nothing(pipe):
    assert list(load(pipe, 3)) == list(range(9))


def test_other_branches_are_sharded_as_usual():
    assert list(load(dispatched(source(9)).zip(numbers(9)), 3)) == [(item, item) for item in range(9)]


def forked_once():
    left, right = source(6).fork(2)
    return dispatched(left).zip(right)


@pytest.mark.parametrize("pipe", [dispatched(source(6)).zip(dispatched(source(6))), forked_once()])
def test_branches_run_once_up_to_where_they_join(pipe):
    assert list(load(pipe)) == [(item, item) for item in range(6)]


def test_workers_that_stop_early_do_not_hold_up_the_others():
    def keep(pipe, info):
        return pipe.header(2) if info.worker_id == 0 else pipe

    with load(dispatched(source(3000)), worker_init_fn=keep) as loader:
        assert [list(loader), list(loader)] == [rotated([[0, 2], range(1, 3000, 2)])] * 2


def test_a_worker_that_drops_its_share_is_fine_within_the_limit():
    assert list(load(dispatched(source(20000)).filter(lambda item: item % 2 == 0))) == list(range(0, 20000, 2))


@pytest.fixture
def small_backlog(monkeypatch):
    monkeypatch.setattr(dispatcher, "_BACKLOG_MOST_ITEMS", 200)
    monkeypatch.setattr(pool, "_PROBE_SECONDS", 0.05)


@pytest.mark.parametrize("ahead", [0, 2])
def test_past_the_limit_it_is_an_error_that_says_what_to_do(small_backlog, ahead):
    pipe = dispatched(source(10**9)).filter(lambda item: item % 2 == 0)
    taken, error = until_error(load(pipe, worker_prefetch_cnt=ahead, main_prefetch_cnt=0))
    assert (taken, type(error)) == ([0], BufferError)
    assert "before `sharding_round_robin_dispatch`" in str(error)


def slow_start(item):
    if item == 1:
        time.sleep(0.5)
    return item


def test_a_full_backlog_of_a_slow_worker_is_only_back_pressure(small_backlog):
    with load(dispatched(source(20000)).map(slow_start).batch(5000)) as loader:
        assert sorted(item for batch in loader for item in batch) == list(range(20000))


def test_reading_the_dealt_items_twice_is_an_error():
    with pytest.raises(RuntimeError, match="only once in an epoch"):
        list(load(dispatched(source(4)).cycle(2)))
