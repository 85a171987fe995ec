"""Whatever goes wrong in a child is a prompt error here, after which the loader gives a whole epoch."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

from support.loaders import ENDLESS, dispatched, is_running, load, numbers, take, until_error, wait_for, with_pid
from support.programs import python
from support.resources import no_leaks, wait_until
from support.shards import write_shards
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper


def once(marker, fault):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    fault()


def at_five(fault, item):
    if item == 5:
        fault()
    return item


def throw(error):
    raise error


def hook(fault, pipe, *_):
    fault()
    return pipe


def reset_in_dispatcher(fault, pipe, *_):
    if type(pipe).__name__ == "ShardingRoundRobinDispatcher":
        fault()
    return pipe


PHASES = {
    "worker init": lambda fault: load(numbers(10), worker_init_fn=partial(hook, fault)),
    "worker reset": lambda fault: load(numbers(10), worker_reset_fn=partial(hook, fault)),
    "worker item": lambda fault: load(numbers(10).map(partial(at_five, fault))),
    "worker item after dispatch": lambda fault: load(
        dispatched(IterableWrapper(range(10))).map(partial(at_five, fault))
    ),
    "worker item under prefetch": lambda fault: load(numbers(10).map(partial(at_five, fault)).prefetch(2)),
    "dispatching reset": lambda fault: load(
        dispatched(IterableWrapper(range(10))), worker_reset_fn=partial(reset_in_dispatcher, fault)
    ),
    "dispatching item": lambda fault: load(dispatched(IterableWrapper(range(10)).map(partial(at_five, fault)))),
}


@pytest.mark.parametrize("phase", PHASES)
def test_an_exception_keeps_its_type_and_its_place(phase, tmp_path):
    with no_leaks(), PHASES[phase](partial(once, tmp_path / "marker", partial(throw, KeyError("bad")))) as loader:
        taken, error = until_error(loader)
        assert taken == (list(range(5)) if "item" in phase else [])
        assert type(error) is KeyError
        assert str(error).startswith(f"Caught KeyError in {phase.split()[0]} process")
        assert "\nOriginal Traceback" in str(error)
        assert "in throw\n" in str(error)
        assert list(loader) == list(range(10))


def kill_self(number):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(partial(kill_self, signal.SIGKILL), "killed by SIGKILL.*out of memory"), (partial(os._exit, 0), "exit code 0")],
)
@pytest.mark.parametrize("phase", PHASES)
def test_a_death_names_the_process_and_the_cause(phase, fault, words, tmp_path):
    with no_leaks(), PHASES[phase](partial(once, tmp_path / "marker", fault)) as loader:
        with pytest.raises(RuntimeError, match=rf"{phase.split()[0]} process.*\(pid \d+\).*{words}"):
            list(loader)
        assert list(loader) == list(range(10))


@pytest.mark.parametrize("name", ["worker", "dispatching"])
def test_a_death_while_idle(name):
    with load(dispatched(IterableWrapper(range(4)).map(with_pid)).map(with_pid)) as loader:
        ((_, dispatcher), worker), *_ = loader
        pid = worker if name == "worker" else dispatcher
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        with pytest.raises(RuntimeError, match=f"{name} process.*pid {pid}.*SIGKILL"):
            list(loader)
        assert len(list(loader)) == 4


def test_a_slow_consumer_hears_of_a_death_before_the_buffered_items_run_out():
    with load(numbers(ENDLESS).map(with_pid)) as loader:
        items = iter(loader)
        _, pid = take(items, 1000)[0]
        os.kill(pid, signal.SIGKILL)
        # Until the last of its threads is gone, and without reaping it.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match="SIGKILL"):
            next(items)


def die_leaving_a_fork(marker):
    if os.fork() == 0:
        wait_for(marker)
    os._exit(3)


def test_a_death_is_seen_while_the_workers_own_child_lives(tmp_path):
    try:
        with pytest.raises(RuntimeError, match="exit code 3"):
            list(load(numbers(10).map(partial(at_five, partial(die_leaving_a_fork, tmp_path / "go")))))
    finally:
        (tmp_path / "go").touch()


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "script.py"
    # More than a socket holds, so that sending the graph cannot finish.
    script.write_text(
        "from support.loaders import *\nlist(load(IterableWrapper([bytes(10**7)]).sharding_filter(), 1, 'spawn'))"
    )
    last_line = python(script, check=False).stderr.splitlines()[-1]
    assert "worker process 0" in last_line
    assert "if __name__ == '__main__'" in last_line


class FailsToLoad:
    def __reduce__(self):
        return load_in, (os.getpid(),)


def load_in(pid):
    if os.getpid() != pid:
        raise ImportError("not here")
    return FailsToLoad()


def test_a_graph_that_a_new_interpreter_cannot_load():
    # This module is not importable by name.
    with pytest.raises(ImportError, match=r"Caught .*Error in worker process 0"):
        list(load(IterableWrapper([FailsToLoad()]), 1, "forkserver"))


class Picky(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} is bad")
        self.code = code


class OwnMessage(Exception):
    def __str__(self):
        return f"code {self.args[0]['code']}"


def local_error():
    class Hidden(ValueError):
        pass

    return Hidden("hidden")


@pytest.mark.parametrize(
    ("make", "kind", "attributes"),
    [
        (partial(KeyError, 12345), KeyError, {}),
        (partial(FileNotFoundError, 2, "No such file", "a.tar"), FileNotFoundError, {"errno": 2, "filename": "a.tar"}),
        (partial(json.JSONDecodeError, "bad", "{", 1), json.JSONDecodeError, {"pos": 1}),
        (partial(UnicodeDecodeError, "utf-8", b"\xff", 0, 1, "bad"), UnicodeDecodeError, {"object": b"\xff"}),
        (partial(ModuleNotFoundError, "no such module", name="x"), ModuleNotFoundError, {"name": "x"}),
        (partial(Picky, "a.jpg", code=7), Picky, {"code": 7}),
        (lambda: ValueError("held", threading.Lock()), ValueError, {}),
        (local_error, ValueError, {}),
        (StopIteration, RuntimeError, {}),
    ],
)
def test_exceptions_of_all_shapes(make, kind, attributes):
    with load(numbers(10).map(partial(at_five, lambda: throw(make())))) as loader:
        _, error = until_error(loader)
    assert isinstance(error, kind)
    assert "in worker process 1" in str(error)
    assert type(make()).__name__ in str(error)
    # The lock's address differs from call to call.
    assert ("held" if "lock" in str(make()) else str(make())) in str(error)
    assert {name: getattr(error, name) for name in attributes} == attributes


@pytest.mark.parametrize(
    ("error", "text"), [(OwnMessage({"code": 7}), "code 7"), (subprocess.CalledProcessError(3, "x"), "status 3")]
)
def test_an_exception_that_makes_up_its_message_gets_a_note(error, text):
    _, caught = until_error(load(numbers(10).map(partial(at_five, partial(throw, error)))))
    assert type(caught) is type(error)
    assert text in str(caught)
    assert "in worker process 1" in caught.__notes__[-1]


def lock_at_five(item):
    return threading.Lock() if item == 5 else item


@pytest.mark.parametrize("pipe", [numbers(10).map(lock_at_five), dispatched(numbers(10).map(lock_at_five))])
def test_an_item_that_cannot_be_pickled(pipe):
    taken, error = until_error(load(pipe))
    assert taken == list(range(5))
    assert "Cannot pickle an item (lock)" in str(error)


def test_an_item_that_cannot_be_unpickled():
    taken, error = until_error(load(numbers(10).map(lambda item: FailsToLoad() if item == 5 else item)))
    assert (taken, type(error)) == (list(range(5)), ImportError)


def test_an_item_that_is_an_exception_stays_an_item():
    with load(dispatched(IterableWrapper("ab").map(ValueError)).prefetch(2)) as loader:
        assert [item.args for item in loader] == [("a",), ("b",)]


def reject(sample):
    if sample["__key__"].endswith("001-00002"):
        raise OSError("not a JPEG")
    return sample["__key__"]


@pytest.mark.parametrize("make_loader", [DataLoader2, load])
@pytest.mark.parametrize("tail", [lambda pipe: pipe, lambda pipe: pipe.cycle(1)], ids=["fast path", "plain path"])
def test_an_error_in_a_map_names_the_shard_and_key(make_loader, tail, tmp_path):
    shards = IterableWrapper(write_shards(tmp_path, 2, 3)).sharding_filter().open_files("rb")
    with pytest.raises(OSError, match=r"(?s)not a JPEG.*the sample \S+shard-001\.tar/001-00002"):
        list(make_loader(tail(shards.load_from_tar().webdataset().map(reject))))


def stall_here():
    time.sleep(3600)


@pytest.mark.parametrize("phase", PHASES)
def test_a_timeout_shows_where_the_child_is_stuck(phase, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdata.dataloader2._workers.handle._EXIT_SECONDS", 0.1)

    def is_shown(seconds):
        with no_leaks(), PHASES[phase](partial(once, tmp_path / str(seconds), stall_here)) as loader:
            loader.reading_service.timeout = seconds
            with pytest.raises(TimeoutError, match=f"within {seconds} seconds") as caught:
                list(loader)
        return re.search(rf"(?s)Stack of {phase.split()[0]}.*stall_here", str(caught.value))

    # On a busy machine, a healthy child may be the one that runs out of time.
    assert any(map(is_shown, (1, 3, 9)))


def test_a_slow_consumer_is_no_timeout():
    with load(numbers(4), worker_prefetch_cnt=0, main_prefetch_cnt=0, timeout=5) as loader:
        items = iter(loader)
        first = next(items)
        time.sleep(5.1)
        assert [first, *items] == [0, 1, 2, 3]


def test_shutdown_from_another_thread_wakes_the_consumer(tmp_path):
    loader = load(numbers(10).map(partial(at_five, partial(wait_for, tmp_path / "never"))))
    items = iter(loader)
    take(items, 5)
    timer = threading.Timer(0.1, loader.shutdown)
    timer.start()
    with pytest.raises(RuntimeError, match="shut down"):
        next(items)
    timer.join()


def test_keyboard_interrupt_ends_the_epoch_but_not_the_loader(tmp_path):
    interrupt = partial(os.kill, os.getpid(), signal.SIGINT)
    fault = partial(once, tmp_path / "marker", lambda: (time.sleep(0.2), interrupt(), time.sleep(0.5)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with load(numbers(10).map(partial(at_five, fault))) as loader:
            with pytest.raises(KeyboardInterrupt):
                list(loader)
            assert list(loader) == list(range(10))
    finally:
        signal.signal(signal.SIGINT, previous)


def test_shutdown_from_a_signal_handler(tmp_path):
    loader = load(numbers(10).map(partial(at_five, partial(signal_parent, tmp_path / "go"))))
    previous = signal.signal(signal.SIGUSR1, lambda *_: ((tmp_path / "go").touch(), loader.shutdown()))
    try:
        with pytest.raises(RuntimeError, match="shut down"):
            list(loader)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def signal_parent(marker):
    time.sleep(0.2)
    os.kill(os.getppid(), signal.SIGUSR1)
    wait_for(marker)
