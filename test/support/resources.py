"""What this process holds, for tests of leaks."""

import gc
import multiprocessing
import os
import stat
import threading
import time
from contextlib import contextmanager, suppress


def descriptors(only_files=False):
    found = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(name))
            if not only_files or stat.S_ISREG(status.st_mode):
                found.add((int(name), status.st_ino))
    return found


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} did not hold within {seconds} s"
        time.sleep(0.01)


@contextmanager
def no_leaks(only_files=False):
    """Fail unless the threads, descriptors and child processes that the block opens are gone after it."""

    def held():
        gc.collect()
        # Test servers on loopback keep a thread per open connection.
        threads = {thread for thread in threading.enumerate() if "process_request" not in thread.name}
        return threads | descriptors(only_files) | set(multiprocessing.active_children())

    before = held()
    yield
    deadline = time.monotonic() + 10
    while leaked := held() - before:
        assert time.monotonic() < deadline, f"leaked: {leaked}"
        time.sleep(0.05)
