"""What schedulers, limits and other builds of Python do to a job."""

import ctypes
import multiprocessing
import os
import resource
import select
import signal
import sys
import time

import pytest
import torch
from torch.utils.data import get_worker_info

from support.loaders import ENDLESS, Local, load, numbers, take, until_error, with_pid
from torchdata.dataloader2._workers import arena, bootstrap, linux
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_fork(function):
    """What `function` returns in a forked process."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join(10)
        process.kill()


def test_workers_outlast_a_sigterm_to_the_job():
    with load(numbers(ENDLESS).map(with_pid), worker_prefetch_cnt=0, main_prefetch_cnt=0) as loader:
        for _, pid in take(items := iter(loader), 2):
            os.kill(pid, signal.SIGTERM)
        assert [item for item, _ in take(items, 20)] == list(range(2, 22))


def terminate_a_fork(_):
    if (pid := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_stages_own_fork_does_not():
    assert list(load(numbers(1).map(terminate_a_fork), 1)) == [-signal.SIGTERM]


def suspend_the_job(item):
    if item == 1:
        job = os.getpgrp()
        if os.fork() == 0:
            os.setsid()
            os.killpg(job, signal.SIGSTOP)
            time.sleep(5.5)
            os.killpg(job, signal.SIGCONT)
            os._exit(0)
        os.wait()
        time.sleep(0.2)
    return item


def test_time_spent_suspended_is_no_timeout():
    def job():
        os.setsid()
        return list(load(numbers(3).map(suspend_the_job), 1, timeout=5))

    assert in_fork(job) == [0, 1, 2]


def address_space():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * resource.getpagesize()


def test_under_a_limit_on_address_space_the_loader_takes_a_small_share():
    def job():
        before = address_space()
        resource.setrlimit(resource.RLIMIT_AS, (limit := before + 64 * 2**30,) * 2)
        with load(numbers(6).map(lambda _: torch.ones(10**5)), 3) as loader:
            return len(list(loader)), (address_space() - before) / limit < 0.1

    assert in_fork(job) == (6, True)


def test_blocks_stay_warm_after_many_were_held(monkeypatch):
    released = []
    monkeypatch.setattr(arena, "_release_pages", lambda *span: released.append(span))
    writer = arena.Writer(arena.create())
    writer.free([writer.write([b"x"], 1).offset for _ in range(100)])
    released.clear()
    for _ in range(100):
        writer.free([writer.write([b"x"], 1).offset])
    assert not released


class Tagged(torch.Tensor):
    pass


def slices(_):
    whole = torch.arange(1e6)
    tagged = whole.as_subclass(Tagged)[5:8]
    tagged.tag = "kept"
    return whole[:0], tagged, whole[5:8].requires_grad_(), torch.nn.Parameter(whole[5:8])


def test_a_slice_leaves_its_storage_behind():
    (got,) = load(numbers(1).map(slices), 1)
    for tensor, sent in zip(got, slices(0), strict=True):
        assert (type(tensor), tensor.tolist(), tensor.requires_grad) == (type(sent), sent.tolist(), sent.requires_grad)
        assert tensor.untyped_storage().nbytes() <= 12
    assert got[1].tag == "kept"


def test_a_python_without_the_two_calls_in_os(monkeypatch):
    for name in "memfd_create", "pidfd_open":
        monkeypatch.delattr(os, name, raising=False)
    file, pidfd = arena.create(), linux.pidfd_open(os.getpid())
    assert "memfd:" in os.readlink(f"/proc/self/fd/{file.fileno()}")
    assert not os.get_inheritable(file.fileno())
    assert "pidfd" in os.readlink(f"/proc/self/fd/{pidfd}")
    os.close(pidfd)


def test_without_a_pidfd_a_death_is_seen_while_the_link_is_held_open(monkeypatch):
    def die_holding_the_link(pipe, _):
        ready, _ = os.pipe()
        # Forked by the C library, so that no hook closes the link.
        if ctypes.PyDLL(None).fork() == 0:
            select.select([ready], [], [], 4)
        os._exit(3)

    monkeypatch.setattr(linux, "pidfd_open", lambda _: None)
    with pytest.raises(RuntimeError, match="exit code 3"):
        list(load(numbers(1), 1, worker_init_fn=die_holding_the_link, timeout=3.5))


def test_a_closed_descriptor_is_not_taken_for_the_parents_death(monkeypatch):
    def job():
        monkeypatch.setattr(bootstrap, "_ORPHAN_SECONDS", 0)
        bootstrap._end_with_parent(1000)
        time.sleep(0.3)
        return "alive"

    assert in_fork(job) == "alive"


@pytest.mark.parametrize("pipe", [numbers(ENDLESS), Local(numbers(ENDLESS)).prefetch(2)])
def test_an_iterator_that_a_fork_inherits_says_so(pipe):
    with load(pipe) as loader:
        next(items := iter(loader))
        taken, message = in_fork(lambda: (lambda taken, error: (taken, str(error)))(*until_error(items)))
        assert (taken, "a fork cannot read" in message) == ([], True)
        assert next(items) == 1


class ShardsByWorkerInfo(IterDataPipe):
    def __iter__(self):
        info = get_worker_info()
        for item in range(info.id, 6, info.num_workers):
            yield item, info.seed == torch.initial_seed(), info.dataset is self

    def __len__(self):
        return 6


def test_torchs_worker_info_answers_on_request(recwarn):
    with load(ShardsByWorkerInfo(), torch_worker_info=True) as loader:
        assert list(loader) == list(loader) == [(item, True, True) for item in range(6)]
        with pytest.raises(TypeError, match="torch_worker_info"):
            len(loader)
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    assert list(load(IterableWrapper([0]).map(lambda _: get_worker_info()), 1)) == [None]
