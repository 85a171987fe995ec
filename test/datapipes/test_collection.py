"""A pass or a stream that the garbage collector ends, in whatever thread it happens to run, makes no thread wait."""

import asyncio
import gc
import threading
from contextlib import contextmanager

import pytest

from support.http_server import Resource, http_server
from support.programs import python
from support.resources import no_leaks
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.flow import relay
from torchdata.datapipes.iter.flow.shared_branches import guard_branch_points

pytestmark = pytest.mark.timeout(60)
DATA = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def only_collections_that_are_asked_for():
    gc.disable()
    yield
    gc.enable()


def leave_in_a_cycle(value):
    cycle = [value]
    cycle.append(cycle)


@contextmanager
def collecting_as_threads_start(monkeypatch):
    """Collects in each new thread before it reports that it runs, which its starter waits for."""
    bootstrap = threading.Thread._bootstrap_inner
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "_bootstrap_inner", lambda self: (gc.collect(), bootstrap(self)))
        yield


def test_a_stream_is_collected_while_another_starts_its_threads(request, monkeypatch):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(24 << 16))
    pipe = IterableWrapper([http_server(request).add("/a", Resource(DATA))] * 2).read_from_http()
    with no_leaks(only_files=True):
        dropped, kept = (stream for _, stream in pipe)
        leave_in_a_cycle(dropped)
        del dropped
        with collecting_as_threads_start(monkeypatch):
            assert kept.read() == DATA


def test_python_exits_while_a_thread_of_a_stream_holds_its_lock(request):
    program = f"""
import threading
from torchdata.datapipes._io.sources import source_of
from torchdata.datapipes.iter import IterableWrapper

((_, stream),) = IterableWrapper([{http_server(request).add("/a", Resource(DATA))!r}]).read_from_http()
holder = threading.Thread(target=source_of(stream)._file._cancelled._cond.acquire)
holder.start()
holder.join()
"""
    assert python("-c", program, timeout=40).stderr == ""


def through_threads(items, call, _):
    return items.threadpool_map(call, max_workers=1)


def through_prefetch(items, call, monkeypatch):
    monkeypatch.setattr(relay, "_PATIENCE_SECONDS", 3600)
    return items.map(call).prefetch(2)


def through_coroutines(items, call, _):
    async def leave_a_call_running(batch):
        asyncio.get_running_loop().run_in_executor(None, call, 1)
        return batch

    return items.async_map_batches(leave_a_call_running, 1)


@pytest.mark.filterwarnings("ignore:Local function")
@pytest.mark.parametrize("through", [through_threads, through_prefetch, through_coroutines])
def test_a_pass_is_collected_by_a_thread_that_its_call_waits_for(through, monkeypatch):
    began, collected, waited = threading.Event(), threading.Event(), []

    def call(item):
        if item == 1:
            began.set()
            waited.append(collected.wait(10))
        return item

    with no_leaks():
        items = iter(through(IterableWrapper([0, 1]), call, monkeypatch))
        assert next(items) == 0
        assert began.wait(20)
        leave_in_a_cycle(items)
        del items
        gc.collect()
        collected.set()
    assert waited == [True]


@pytest.mark.filterwarnings("ignore:Local function", "ignore:Some child")
def test_an_old_branch_is_collected_by_a_thread_that_the_new_pass_waits_for():
    finished = []

    def collect_in_a_thread(item):
        (thread := threading.Thread(target=gc.collect)).start()
        thread.join(10)
        finished.append(not thread.is_alive())
        return item

    left, right = IterableWrapper(range(3)).map(collect_in_a_thread).fork(2)
    guard_branch_points([left, right])
    with no_leaks():
        next(old := iter(left))
        leave_in_a_cycle(old)
        del old
        assert (list(left), list(right)) == ([0, 1, 2], [0, 1, 2])
    assert all(finished)
