"""A loader leaves nothing behind, and uses little while it lasts."""

import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from support.loaders import (
    ENDLESS,
    Local,
    dispatched,
    is_running,
    load,
    numbers,
    take,
    tallied,
    tally,
    wait_for,
    with_pid,
)
from support.programs import started
from support.resources import no_leaks, wait_until
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes import Stage
from torchdata.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def ballast(item):
    return bytes(2**20)


PIPES = {
    "small": numbers(ENDLESS),
    "large": numbers(ENDLESS).map(ballast),
    "dispatched": dispatched(IterableWrapper(range(ENDLESS)).map(ballast)),
    "threads": Local(dispatched(IterableWrapper(range(ENDLESS)).prefetch(2)).prefetch(2)).prefetch(2),
}


@pytest.mark.parametrize("name", PIPES)
def test_dropping_a_loader_in_mid_epoch_leaves_nothing(name):
    with no_leaks():
        for _ in range(5):
            take(iter(load(PIPES[name])), 3)


def test_a_dropped_loader_stops_without_the_garbage_collector():
    _, pid = next(iter(load(numbers(ENDLESS).map(with_pid))))
    assert not is_running(pid)


def stubborn(item):
    if item == 2:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)
    return os.getpid()


def test_shutdown_kills_a_worker_that_ignores_all_else():
    with load(Local(numbers(10).map(stubborn)).prefetch(5)) as loader:
        pids = take(iter(loader), 2)
    assert not any(map(is_running, pids))


SCRIPT = """
import ctypes, multiprocessing, sys
from support.loaders import *

def hold_the_gil(item):
    time.sleep(0.002)
    if item == 7:
        ctypes.PyDLL(None).sleep(3600)
    return item

pipe = dispatched(IterableWrapper(range(ENDLESS))).map(hold_the_gil if "stuck" in sys.argv else abs)
loader = load(Local(pipe).prefetch(2))
items = iter(loader)
take(items, 2)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
if "train" in sys.argv:
    for _ in items:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("arguments", "number", "status"),
    [
        ([], None, 0),
        (["train"], signal.SIGINT, -signal.SIGINT),
        (["train", "stuck"], signal.SIGKILL, -signal.SIGKILL),
    ],
    ids=["end of script", "ctrl-c", "killed"],
)
def test_children_end_with_the_script(arguments, number, status):
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{SCRIPT}"
    with started([sys.executable, "-c", code, *arguments], stdin=subprocess.DEVNULL) as script:
        pids = script.stdout.readline().split()
        assert len(pids) == 3
        if number is not None:
            time.sleep(0.3)
            (os.killpg if number == signal.SIGINT else os.kill)(script.pid, number)
        assert script.wait(30) == status
        wait_until(lambda: not any(map(is_running, pids)))
        errors = script.stderr.read()
    assert errors.count("Traceback") == (number == signal.SIGINT), errors


def wake_ups(pids):
    lines = [line for pid in pids for task in Path(f"/proc/{pid}/task").iterdir() for line in (task / "status").open()]
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def test_idle_children_never_wake():
    with load(dispatched(IterableWrapper(range(ENDLESS)).map(with_pid)).map(with_pid)) as loader:
        pids = {pid for (_, dispatcher), worker in take(iter(loader), 2) for pid in (dispatcher, worker)}

        def are_still():
            before = wake_ups(pids)
            time.sleep(1.2)
            return wake_ups(pids) == before

        wait_until(are_still)


@pytest.mark.parametrize(("in_worker", "in_main", "ahead"), [(0, 0, 0), (3, 0, 6), (0, 4, 4), (10, 10, 30)])
def test_prefetch_counts_bound_the_large_items_made_ahead(in_worker, in_main, ahead, tmp_path):
    pipe = numbers(ENDLESS).map(partial(tally, tmp_path / "made")).map(ballast)
    with load(pipe, worker_prefetch_cnt=in_worker, main_prefetch_cnt=in_main) as loader:
        take(iter(loader), 6)
        wait_until(lambda: tallied(tmp_path / "made") >= 6 + ahead)
        time.sleep(0.2)
        assert tallied(tmp_path / "made") == 6 + ahead


def test_no_read_ahead_reaches_through_the_dispatcher(tmp_path):
    pipe = dispatched(IterableWrapper(range(ENDLESS)).map(partial(tally, tmp_path / "made")))
    with load(pipe, worker_prefetch_cnt=0, main_prefetch_cnt=0) as loader:
        assert take(iter(loader), 5) == [0, 1, 2, 3, 4]
        time.sleep(0.2)
        assert tallied(tmp_path / "made") == 5


def slow_from_six(marker, item):
    if item >= 6:
        wait_for(marker)
    return item


@pytest.mark.parametrize("then", ["shard", "dispatch"])
def test_a_ready_item_never_waits_on_a_slow_one(then, tmp_path):
    slow = partial(slow_from_six, tmp_path / "go")
    pipe = numbers(10).map(slow) if then == "shard" else dispatched(IterableWrapper(range(10)).map(slow))
    with load(pipe) as loader:
        items = iter(loader)
        assert take(items, 6) == list(range(6))
        (tmp_path / "go").touch()
        assert list(items) == list(range(6, 10))


class Tracked:
    alive = weakref.WeakSet()  # noqa: RUF012
    most = 0

    def __init__(self, item):
        self.alive.add(self)
        Tracked.most = max(Tracked.most, len(self.alive))


def test_a_new_epoch_never_holds_two_buffers():
    first, second = (IterableWrapper(range(150)).map(Tracked).shuffle(buffer_size=100) for _ in range(2))
    loader = DataLoader2(first.concat(second).map(id).shuffle(buffer_size=1))
    for _ in range(3):
        take(iter(loader), 160)
    assert 100 <= Tracked.most <= 110


def test_loaders_in_several_threads():
    def run(count):
        return [list(load(numbers(count))) for _ in range(5)]

    with no_leaks(), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [100, 200, 300])) == [[list(range(count))] * 5 for count in (100, 200, 300)]


def test_an_error_that_is_kept_holds_no_earlier_stage_open():
    closed = []

    class Holding(Stage):
        def process_items(self, items):
            try:
                yield from items
            finally:
                closed.append(True)

    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader2(Holding(numbers(3)).map((1).__floordiv__)))
    assert caught.value.__traceback__
    assert closed
