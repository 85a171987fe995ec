import os
import pickle
import threading
import warnings

import pytest
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper

from support.loaders import START_METHODS, Local, load, numbers, rotated, take, until_error, with_pid, workers
from torchdata.dataloader2 import (
    CheckpointableReadingServiceInterface,
    DataLoader2,
    InProcessReadingService,
    MultiProcessingReadingService,
    PauseIteration,
    PrototypeMultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from torchdata.dataloader2.adapter import CacheTimeout, Shuffle
from torchdata.dataloader2.graph import list_dps, traverse_dps
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

SERVICES = {
    "none": None,
    "in process": InProcessReadingService(),
    "prefetching": InProcessReadingService(3),
    "workers": workers(),
    "on demand": workers(worker_prefetch_cnt=0, main_prefetch_cnt=0),
}
every_service = pytest.mark.parametrize("service", SERVICES.values(), ids=list(SERVICES))
pausing_service = pytest.mark.parametrize("service", list(SERVICES.values())[1:], ids=list(SERVICES)[1:])


@every_service
def test_epochs_are_whole_after_a_whole_one_and_after_a_break(service):
    with DataLoader2(numbers(11), reading_service=service) as loader:
        assert list(loader) == list(range(11))
        take(iter(loader), 3)
        assert list(loader) == list(range(11))


@every_service
def test_a_new_iterator_invalidates_the_old(service):
    with DataLoader2(numbers(10), reading_service=service) as loader:
        old = iter(loader)
        next(old)
        new = iter(loader)
        with pytest.raises(RuntimeError, match="iterator has been invalidated"):
            next(old)
        assert list(new) == list(range(10))
        assert list(new) == []


@every_service
def test_shutdown_at_any_time_and_twice(service):
    DataLoader2(numbers(10), reading_service=service).shutdown()
    loader = DataLoader2(numbers(1000), reading_service=service)
    items = iter(loader)
    next(items)
    loader.shutdown()
    loader.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        next(items)
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


@every_service
def test_map_style_and_wrapped_pipes(service):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no sharding point")
        assert list(DataLoader2(SequenceWrapper("abc"), reading_service=service)) == list("abc")
    assert list(DataLoader2(_IterDataPipeSerializationWrapper(numbers(5)), reading_service=service)) == list(range(5))


@every_service
def test_a_fork_is_whole_after_an_abandoned_epoch(service):
    left, right = numbers(10).fork(2)
    with DataLoader2(left.zip(right), reading_service=service) as loader:
        abandoned = iter(loader)
        next(abandoned)
        items = iter(loader)
        first = next(items)
        del abandoned
        assert [first, *items] == [(item, item) for item in range(10)]


def test_a_held_traceback_does_not_end_the_next_pass_over_a_fork():
    failures = [ZeroDivisionError()]

    def fail_once(item):
        if item == 2 and failures:
            raise failures.pop()
        return item

    left, right = IterableWrapper(range(10)).fork(2)
    loader = DataLoader2(left.mux(right.map(fail_once)))
    _, error = until_error(loader)
    items = iter(loader)
    first = take(items, 2)
    error.__traceback__ = None
    assert first + list(items) == rotated([range(10)] * 2)


def test_the_loader_works_on_copies():
    pipe, service = numbers(6).shuffle(), workers()
    for _ in range(2):
        assert sorted(DataLoader2(pipe, Shuffle(False), service)) == list(range(6))
    assert pipe._enabled
    assert sorted(pipe) == list(range(6))


@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
@pytest.mark.parametrize("method", START_METHODS)
def test_lambdas_and_local_classes(method):
    offset = 100

    class Doubled(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            yield from (2 * item for item in self.source)

    pipe = Doubled(numbers(4)).map(lambda item: item + offset)
    with load(pipe, 1, method, worker_init_fn=lambda pipe, _: pipe.map(lambda item: -item)) as loader:
        assert list(loader) == [-100, -102, -104, -106]
        assert list(pickle.loads(loader.state_dict()["serialized_datapipe"])) == [100, 102, 104, 106]


def test_an_unpicklable_stage_is_named():
    with pytest.raises(TypeError, match=r"cannot pickle IterableWrapperIterDataPipe\.iterable.*generator"):
        DataLoader2(IterableWrapper(item for item in "ab").map(str).batch(2))


def test_each_copy_of_a_graph_gets_its_own_locks():
    pipe = Local(numbers(2))
    pipe.lock = threading.Lock()
    with pipe.lock:
        assert not DataLoader2.from_state(DataLoader2(pipe, save_graph=True).state_dict(), None).datapipe.lock.locked()


def test_no_pipe():
    assert list(DataLoader2([1, 2], save_graph=True)) == [1, 2]
    with pytest.raises(RuntimeError, match="provide datapipe"):
        iter(DataLoader2(None))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"worker_prefetch_cnt": -1},
        {"main_prefetch_cnt": -1},
        {"timeout": 0},
        {"worker_init_fn": 3},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        MultiProcessingReadingService(**{"num_workers": 1, **options})


def test_deprecated_ways_to_make_a_service():
    with pytest.warns(UserWarning, match="InProcessReadingService"):
        service = MultiProcessingReadingService(0)
    assert list(DataLoader2(numbers(2).map(with_pid), reading_service=service)) == [(0, os.getpid()), (1, os.getpid())]
    with pytest.warns(UserWarning, match="deprecated"):
        assert type(PrototypeMultiProcessingReadingService(2)) is MultiProcessingReadingService


@pytest.mark.parametrize("sizes", [(2, 9, 9), (9, 2, 5), (1, 8, 0, 300), (0, 0)])
def test_uneven_workers_are_read_in_rotation(sizes):
    shares = [[(worker, index) for index in range(size)] for worker, size in enumerate(sizes)]
    with load(IterableWrapper(shares).sharding_filter().flatmap(), len(sizes)) as loader:
        assert [list(loader), list(loader)] == [rotated(shares)] * 2


def test_a_non_replicable_pipe_and_all_after_it_stay_here():
    with load(Local(numbers(6).map(with_pid)).map(with_pid)) as loader:
        items = list(loader)
    assert [item for (item, _), _ in items] == list(range(6))
    assert {pid for _, pid in items} == {os.getpid()}
    assert len({pid for (_, pid), _ in items} - {os.getpid()}) == 2


def test_two_replicable_branches_are_refused():
    with pytest.raises(RuntimeError, match=r"Local cannot be replicated.*there are 2"):
        iter(load(Local(numbers(3)).zip(numbers(3))))


def shard_by_hand(pipe, info):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(info.num_workers, info.worker_id)
    return pipe


def negate(pipe, info, seed_generator):
    return pipe.map(int.__neg__)


@pytest.mark.parametrize(
    "service",
    [
        InProcessReadingService(2, shard_by_hand, negate),
        workers(3, worker_init_fn=shard_by_hand, worker_reset_fn=negate),
    ],
)
def test_hooks_may_return_new_pipes(service):
    with DataLoader2(IterableWrapper(range(7)), reading_service=service) as loader:
        assert [list(loader), list(loader)] == [list(range(0, -7, -1)), list(range(7))]


def test_a_hook_that_returns_nothing_is_named():
    def forgetful(pipe, info):
        pass

    with pytest.raises(TypeError, match="forgetful must return a DataPipe"):
        list(load(numbers(3), worker_init_fn=forgetful))


@pausing_service
def test_limit_counts_from_the_call_and_lasts_until_cleared(service):
    with DataLoader2(numbers(20).prefetch(2), reading_service=service) as loader:
        items = iter(loader)
        next(items)
        items.limit(3)
        assert [list(items), list(items)] == [[1, 2, 3], []]
        items.resume()
        assert list(items) == [4, 5, 6]
        items.limit(0)
        items.resume()
        assert list(items) == []
        items.resume()
        items.limit(None)
        assert list(items) == list(range(7, 20))


@pausing_service
def test_a_new_epoch_while_paused_is_whole(service):
    with DataLoader2(numbers(20), reading_service=service) as loader:
        items = iter(loader)
        items.limit(2)
        assert list(items) == [0, 1]
        assert list(loader) == list(range(20))


def test_pause_without_support_and_resume_without_pause_warn():
    with pytest.warns(UserWarning, match="doesn't support `limit`"):
        iter(DataLoader2(numbers(3))).limit(5)
    with pytest.warns(UserWarning, match="not paused"):
        iter(DataLoader2(numbers(3), reading_service=InProcessReadingService())).resume()


class Noting(Local):
    def __init__(self, source, name, log):
        self.source, self.name, self.log = source, name, log

    def is_replicable(self):
        return True

    def note(self, event):
        with self.log.open("a") as file:
            print(f"{event}:{self.name}", file=file)

    def pause(self):
        self.note("pause")

    def resume(self):
        self.note("resume")

    def shutdown(self):
        self.note("shutdown")


@pytest.mark.parametrize("service", [InProcessReadingService(), workers(1)])
def test_pipes_pause_from_the_output_and_resume_from_the_source(service, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdata.dataloader2._workers.handle._EXIT_SECONDS", 30)
    log = tmp_path / "log"
    with DataLoader2(Noting(Noting(numbers(9), "first", log), "last", log), reading_service=service) as loader:
        items = iter(loader)
        items.limit(5)
        assert len(list(items)) == 5
        items.resume()
        assert len(list(items)) == 4
    in_workers = ["shutdown:last", "shutdown:first"] if hasattr(service, "num_workers") else []
    assert log.read_text().split() == ["pause:last", "pause:first", "resume:first", "resume:last", *in_workers]


class Recording(ReadingServiceInterface):
    calls = []  # noqa: RUF012

    def __init__(self, name=""):
        self.name = name

    def initialize(self, datapipe):
        self.calls.append(f"initialize{self.name}")
        return datapipe

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        self.calls.append(f"start{self.name}")
        return iter_reset_fn

    def finalize_iteration(self):
        self.calls.append(f"end{self.name}")

    def finalize(self):
        self.calls.append(f"finalize{self.name}")


def test_calls_to_services():
    Recording.calls.clear()
    loader = DataLoader2(numbers(2), reading_service=SequentialReadingService(Recording("1"), Recording("2")))
    assert Recording.calls == []
    iter(loader)
    list(loader)
    del loader
    assert " ".join(Recording.calls) == "initialize1 initialize2 start1 start2 end2 end1 end2 end1 finalize2 finalize1"


class Negating(Recording):
    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        return lambda pipe: pipe.map(int.__neg__)


@pytest.mark.parametrize("then", [(), (InProcessReadingService(),), (workers(),)])
def test_a_services_function_is_applied_once_where_the_graph_runs(then):
    with DataLoader2(numbers(3), reading_service=SequentialReadingService(Negating(), *then)) as loader:
        assert list(loader) == [0, -1, -2]


class Pausing:
    colour = "blue"

    def __iter__(self):
        self.left = ["a", PauseIteration, "b", StopIteration]
        return self

    def __next__(self):
        item = self.left.pop(0)
        if isinstance(item, type):
            raise item
        return item


class OwnIterable(Recording):
    def initialize(self, datapipe):
        return Pausing()

    def initialize_iteration(self, seed_generator):
        pass


def test_a_service_may_return_any_iterable_which_may_pause():
    Recording.calls.clear()
    loader = DataLoader2(numbers(1), reading_service=OwnIterable())
    items = iter(loader)
    assert items.colour == "blue"
    assert (list(items), Recording.calls) == (["a"], [])
    assert (list(items), Recording.calls) == (["b"], ["end"])


class Counting(CheckpointableReadingServiceInterface):
    """Keeps its own position."""

    done = 0

    def initialize(self, datapipe):
        self.datapipe = datapipe
        return self

    def __iter__(self):
        for item in list(self.datapipe)[self.done :]:
            self.done += 1
            yield item

    def checkpoint(self):
        return bytes([self.done])

    def restore(self, datapipe, serialized_state):
        (self.done,) = serialized_state
        return self.initialize(datapipe)


@pytest.mark.filterwarnings("ignore:Recording doesn't support")
@pytest.mark.parametrize("service", [Counting(), SequentialReadingService(Recording(), Counting())])
def test_a_checkpointable_service_restores_its_own_position(service):
    loader = DataLoader2(numbers(9), reading_service=service, save_graph=True)
    take(iter(loader), 4)
    state = loader.state_dict()
    assert list(DataLoader2.from_state(state, service)) == [4, 5, 6, 7, 8]
    with pytest.raises(TypeError, match="non-checkpointable"):
        iter(DataLoader2.from_state(state, InProcessReadingService()))


def test_shuffle_adapter():
    ordered = list(range(50))
    assert list(DataLoader2(numbers(50).shuffle(), Shuffle(False))) == ordered
    assert list(DataLoader2(numbers(50).shuffle().set_shuffle(False), Shuffle(None))) == ordered
    assert list(DataLoader2(numbers(50).shuffle(), iter([Shuffle(False), Shuffle(True)]))) != ordered
    with pytest.warns(UserWarning, match="added at its end"):
        added = list(DataLoader2(numbers(50), Shuffle(True)))
    assert added != ordered == sorted(added)


def test_cache_timeout_adapter(tmp_path):
    pipe = IterableWrapper([str(tmp_path / "a")]).on_disk_cache().map(with_pid).end_caching(same_filepath_fn=True)
    adapted = list_dps(traverse_dps(DataLoader2(pipe.map(str), CacheTimeout(7)).datapipe))
    assert [stage.timeout for stage in adapted if type(stage) is type(pipe)] == [7]
    with pytest.raises(ValueError, match="timeout"):
        CacheTimeout()
