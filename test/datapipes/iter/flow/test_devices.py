"""Threads and the current device, with a stand-in for the accelerator."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.ranks import on_ranks
from torchdata.dataloader2 import DataLoader2, DistributedReadingService
from torchdata.datapipes.iter import IterableWrapper


class Accelerator:
    """Like `torch.cuda`: each thread starts on device 0, and asking for a device or setting it initialises."""

    def __init__(self):
        self.local, self.has_started = threading.local(), False

    def device_count(self):
        return 8

    def is_available(self):
        raise AssertionError("This call would keep forked processes from using CUDA.")

    def is_initialized(self):
        return self.has_started

    def current_device(self):
        self.has_started = True
        return getattr(self.local, "index", 0)

    def set_device(self, device):
        self.has_started = True
        self.local.index = device if isinstance(device, int) else int(str(device).partition(":")[2])


@pytest.fixture
def gpu(monkeypatch):
    accelerator = Accelerator()
    for name in "device_count", "is_available", "is_initialized", "current_device", "set_device":
        monkeypatch.setattr(torch.cuda, name, getattr(accelerator, name))
    return accelerator


def current(*_):
    return torch.cuda.current_device()


def given_and_current(item, device):
    return device, current()


def unchanged(item, device):
    return item


def pinned(device=None):
    return IterableWrapper([0]).pin_memory(device, given_and_current)


@pytest.mark.parametrize(
    "threaded",
    [
        lambda pipe: pipe.map(current).prefetch(2).prefetch(2),
        lambda pipe: pipe.threadpool_map(current),
        lambda pipe: pipe.pin_memory(pin_memory_fn=current),
        lambda pipe: pipe.map(current).pin_memory(pin_memory_fn=unchanged),
    ],
)
def test_each_pass_runs_on_the_consumers_device(gpu, threaded):
    pipe = threaded(IterableWrapper([0]))
    assert not gpu.has_started
    for index in 3, 5:
        gpu.set_device(index)
        assert list(pipe) == [index]


def test_threads_leave_an_unused_accelerator_alone(gpu):
    assert list(IterableWrapper([-1]).threadpool_map(abs).prefetch(2)) == [1]
    assert not gpu.has_started


def test_a_device_set_by_another_library_reaches_pin_memory_through_other_threads(gpu):
    gpu.local.index = 4
    assert list(pinned().map(tuple).prefetch(2)) == [(4, 4)]


def test_a_pools_own_initializer_comes_last(gpu):
    gpu.set_device(3)
    assert list(IterableWrapper([0]).threadpool_map(current, initializer=gpu.set_device, initargs=(6,))) == [6]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_another_accelerator(monkeypatch):
    xpu = Accelerator()
    monkeypatch.setattr(torch, "xpu", xpu, raising=False)
    xpu.set_device(2)
    assert list(IterableWrapper([0]).pin_memory(None, lambda _, device: (device, xpu.current_device()))) == [(2, 2)]


@pytest.mark.parametrize(("device", "index"), [(3, 3), ("cuda:3", 3), ("cuda", 1)])
def test_a_given_device(gpu, device, index):
    gpu.set_device(1)
    assert list(pinned(device)) == [(device, index)]
    assert gpu.current_device() == 1
    assert not pinned(device).is_replicable()


def test_only_the_pin_thread_has_one_intra_op_thread(gpu):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert list(IterableWrapper([0]).pin_memory(None, lambda *_: torch.get_num_threads())) == [1]
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)


def as_released(index):
    pipe = pinned(index)
    del pipe._rank
    return pickle.loads(pickle.dumps(pipe))


def test_a_released_pipe_keeps_its_device_on_one_rank_if_it_exists(gpu):
    gpu.set_device(1)
    assert (list(as_released(7)), list(as_released(8))) == ([(7, 7)], [(1, 1)])


def test_on_ranks(gpu):
    def devices(rank):
        gpu.set_device(rank + 1)
        pipe = IterableWrapper([0, 0]).sharding_filter().map(current)
        with DataLoader2(pipe, reading_service=DistributedReadingService(), save_graph=True) as loader:
            seen = list(loader)
        for device in None, rank + 5:
            states = [DataLoader2(pinned(device), save_graph=True).state_dict()]
            torch.distributed.broadcast_object_list(states)
            seen += DataLoader2.from_state(states[0], allow_unsharded=True)
        return [*seen, *as_released(7)]

    assert on_ranks(devices) == [[1, (1, 1), (5, 5), (1, 1)], [2, (2, 2), (2, 2), (2, 2)]]
