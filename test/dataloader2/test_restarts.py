"""`max_restarts` replaces a worker, and nobody can tell from the items."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from support.loaders import Local, Rotating, augment, dispatched, is_running, load, numbers, take, with_pid
from support.resources import no_leaks, wait_until
from support.shards import checked_key, write_shards
from torchdata.datapipes.iter import IterableWrapper, TarSamples

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*It is replaced")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def on_calls(folder, calls, accident, item):
    """Have an accident at each of these calls, counted over all workers, if `folder` exists."""
    if folder.exists():
        with open(folder / "calls", "ab") as file:
            file.write(b".")
            file.flush()
            if file.tell() in calls:
                accident()
    return item


def add_a_stage(pipe, info, seed_generator):
    return pipe.map(partial(str.format, "{} {}", seed_generator.generate_seed() % 100))


def large(item):
    return torch.full((20_000,), item)


def coin(item):
    return augment(item)[1] < 0.8


def chain(paths):
    return IterableWrapper(paths).shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset()


PIPELINES = {
    "chain": lambda paths: chain(paths).shuffle(buffer_size=9).map(checked_key).map(augment),
    "source": lambda paths: TarSamples(paths, shuffle=True, buffer_size=9).map(checked_key).map(augment),
    "carried state": lambda _: Rotating(60).sharding_filter(),
    "memory cache": lambda _: numbers(60).shuffle().in_memory_cache(),
    "failing shortcut": lambda _: numbers(70).filter(coin).shuffle(buffer_size=3).map(augment),
}


def three_epochs(pipe, **options):
    with load(pipe, **options) as loader:
        loader.seed(0)
        return [list(loader) for _ in range(3)]


@pytest.mark.parametrize(
    "options", [{}, {"worker_prefetch_cnt": 0, "main_prefetch_cnt": 0}, {"worker_reset_fn": add_a_stage}]
)
@pytest.mark.parametrize("name", PIPELINES)
def test_the_items_and_their_order_stay_the_same(name, options, tmp_path):
    pipe = PIPELINES[name](write_shards(tmp_path, 4, 15)).map(
        partial(on_calls, tmp_path / "on", (1, 40, 100, 150), die)
    )
    expected = three_epochs(pipe, **options)
    (tmp_path / "on").mkdir()
    with no_leaks(), pytest.warns(UserWarning, match="(?s)SIGKILL.*replaced") as caught:
        assert three_epochs(pipe, max_restarts=4, **options) == expected
    assert any("restart 4 of 4" in str(warning.message) for warning in caught)


def test_large_items_a_thread_and_a_state(tmp_path):
    pipe = Local(numbers(60).map(partial(on_calls, tmp_path, (30,), die)).map(large)).prefetch(2)
    with load(pipe, max_restarts=1) as loader:
        assert [tensor.unique().item() for tensor in list(loader)] == list(range(60))


def test_a_worker_that_times_out_is_replaced(tmp_path):
    pipe = numbers(10).map(partial(on_calls, tmp_path, (4,), partial(time.sleep, 3600)))
    with load(pipe, timeout=1.5, max_restarts=5) as loader, pytest.warns(UserWarning, match="gave no item"):
        assert list(loader) == list(range(10))


def test_a_death_between_epochs():
    with load(Rotating(4).sharding_filter().map(with_pid), max_restarts=1) as loader:
        (_, pid), *_ = loader
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        assert sorted(item for item, _ in loader) == [2000, 2001, 2002, 2003]


def poison(item):
    return die() if item == 7 else item


@pytest.mark.parametrize("restarts", [1, 1000])
def test_a_sample_that_kills_each_time_is_an_error_that_says_so(restarts):
    with pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*sample probably kills it each time"):
        list(load(numbers(20).map(poison), max_restarts=restarts))


def test_the_budget_is_for_the_loaders_life():
    with load(numbers(10**9).map(with_pid), max_restarts=1) as loader:
        items = iter(loader)
        for _, pid in take(items, 2):
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="max_restarts=1` is used up"):
            take(items, 10**6)


def test_a_dispatcher_is_refused():
    with pytest.raises(ValueError, match=r"max_restarts.*sharding_round_robin_dispatch"):
        iter(load(dispatched(IterableWrapper("ab")), max_restarts=1))
