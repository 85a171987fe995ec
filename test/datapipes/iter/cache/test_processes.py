"""One cache folder, shared by real processes."""

import errno
import fcntl
import io
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from torchdata.datapipes.iter import IterableWrapper

FORK = multiprocessing.get_context("fork")


def cached(names, fn, timeout=60):
    return (
        IterableWrapper(names).on_disk_cache("c/{}".format).map(fn).end_caching(same_filepath_fn=True, timeout=timeout)
    )


def fetch(name):
    return name, b"whole"


@contextmanager
def stalled_download(name, before=lambda: None):
    """A process that has written half of `name`."""
    halfway = FORK.Event()

    class Stalling(io.BytesIO):
        def read(self, size):
            if self.tell():
                before()
                halfway.set()
                time.sleep(100)
            return super().read(size)

    process = FORK.Process(target=lambda: list(cached([name], lambda name: (name, Stalling(bytes(1 << 21))))))
    process.start()
    try:
        assert halfway.wait(60)
        yield process
    finally:
        process.kill()
        process.join()


def test_each_entry_is_made_once_by_many_processes():
    names = list(range(40))
    start = FORK.Barrier(8)

    def logged(name):
        with open("log", "a") as log:
            log.write(f"{name}\n")
        return fetch(name)

    def work():
        start.wait(60)
        assert [Path(path).read_bytes() for path in cached(names, logged)] == [b"whole"] * len(names)

    processes = [FORK.Process(target=work, daemon=True) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert sorted(map(int, Path("log").read_text().split())) == sorted(map(int, os.listdir("c"))) == names


def test_sigkill_mid_download_leaves_no_short_file_and_no_lock():
    with stalled_download("a") as process:
        assert [path.stat().st_size for path in Path("c").glob(".torchdata-*")] == [1 << 20]
    assert process.exitcode == -signal.SIGKILL
    assert not os.path.exists("c/a")
    assert [Path(path).read_bytes() for path in cached(["a"], fetch, timeout=0)] == [b"whole"]
    assert os.listdir("c") == ["a"]


def test_a_child_of_the_killed_writer_does_not_keep_the_lock():
    read_end, write_end = os.pipe()

    def leave_a_child():
        if os.fork() == 0:
            os.close(write_end)
            os.read(read_end, 1)
            os._exit(0)

    try:
        with stalled_download("a", leave_a_child):
            pass
        assert list(cached(["a"], fetch, timeout=5)) == ["c/a"]
    finally:
        os.close(write_end)
        os.close(read_end)


def test_a_slow_writer_holds_up_only_its_own_entry():
    list(cached(["done"], fetch))
    pipe = cached(["done", "new", "slow"], fetch)
    pipe.set_timeout(0.2)
    with stalled_download("slow"):
        paths = iter(pipe)
        assert [next(paths), next(paths)] == ["c/done", "c/new"]
        with pytest.raises(TimeoutError, match=r"OnDiskCache Exception.*c/slow"):
            next(paths)


def test_a_file_system_without_locks(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with stalled_download("a"):
        assert [Path(path).read_bytes() for path in cached(["a"], fetch, timeout=0)] == [b"whole"]
        assert len(list(Path("c").glob(".torchdata-*"))) == 1
