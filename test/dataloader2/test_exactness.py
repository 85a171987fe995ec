"""Order depends on the seed and the layout alone, and where it cannot, the loader says so."""

import dataclasses
import itertools
import logging
import multiprocessing
import os
import pickle
import time
from collections import Counter

import pytest
import torch

from support.loaders import Local, Rotating, augment, load, numbers, resumed_after, take, workers
from support.resources import wait_until
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2._resume import values
from torchdata.datapipes.iter import FileLister, InMemoryCacheHolder, IterableWrapper, IterDataPipe, SampleMultiplexer

CYCLES = {
    "shuffle": numbers(12).shuffle().cycle(4),
    "two levels": numbers(6).shuffle().cycle(2).shuffle(buffer_size=3).batch(2).in_batch_shuffle().unbatch().cycle(2),
}


def with_dropout(item):
    torch.rand(1)
    return item


def epochs(pipe, service, step=int):
    torch.manual_seed(0)
    with DataLoader2(pipe, reading_service=service) as loader:
        loader.seed(1)
        return [list(map(step, loader)) for _ in range(2)]


@pytest.mark.parametrize("name", CYCLES)
def test_other_draws_do_not_change_later_passes(name):
    pipe = CYCLES[name]
    assert epochs(pipe.map(with_dropout), workers()) == epochs(pipe, workers())
    assert epochs(pipe, None, with_dropout) == epochs(pipe, None)


def test_later_passes_keep_the_order_of_plain_iteration():
    first, second = epochs(CYCLES["shuffle"], None)
    torch.manual_seed(0)
    plain = list(numbers(12).shuffle().cycle(6))
    assert first[12:] + second[12:] == plain


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("name", CYCLES)
@pytest.mark.parametrize("stop", [3, 15])
def test_a_cycle_resumes_whatever_the_loop_draws(name, service, stop):
    with DataLoader2(CYCLES[name].map(abs), reading_service=service, save_graph=True) as loader:
        items = map(with_dropout, loader)
        take(items, stop)
        state, rest = loader.state_dict(), list(items)
    assert list(map(with_dropout, DataLoader2.from_state(state, service))) == rest


def test_a_cycle_after_a_stage_of_the_main_process():
    pipe = Local(IterableWrapper(range(12)).shuffle().sharding_filter().shuffle().map(augment)).cycle(3)
    items = epochs(pipe, workers(), tuple)[0]
    passes = [items[start : start + 12] for start in (0, 12, 24)]
    assert all(sorted(item[0] for item in each) == list(range(12)) for each in passes)
    assert len({tuple(item[0] for item in each) for each in passes}) == 3
    assert len({item[1] for item in items}) == 36
    rest, loader = resumed_after(17, pipe, workers())
    assert list(loader) == rest


def slowly(item):
    time.sleep(0.002)
    return item


def after_leaving_early(pipe, pause, **options):
    with load(pipe, **options) as loader:
        loader.seed(1)
        take(iter(loader), 6)
        time.sleep(pause)
        return take(iter(loader), 20)


@pytest.mark.parametrize(
    "pipe",
    [
        SampleMultiplexer({numbers(50).cycle(): 1, numbers(50).map(str).cycle(): 1}, seed=0).map(slowly),
        numbers(24).shuffle().map(slowly).in_memory_cache(),
    ],
)
def test_how_far_the_workers_read_ahead_changes_no_later_epoch(pipe):
    assert after_leaving_early(pipe, 0, worker_prefetch_cnt=1, main_prefetch_cnt=0) == after_leaving_early(pipe, 0.2)


@dataclasses.dataclass(slots=True)
class Calls:
    count: int = 0

    def __call__(self, item):
        self.count += 1
        return self.count


def test_a_users_variable_that_depends_on_it_is_named():
    with pytest.warns(UserWarning, match=r"read ahead.*Mapper\.fn\.count"):
        after_leaving_early(numbers(1000).map(Calls()), 0.1)


def test_a_variable_that_changes_once_an_epoch_is_not(recwarn):
    assert min(after_leaving_early(Rotating(1000).sharding_filter(), 0.1)) >= 2000
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def samples(shard):
    return [(shard, bytes([index]) * 20_000) for index in range(20)]


def test_a_cache_that_fills_in_one_worker_only_loses_no_shard():
    pipe = IterableWrapper(range(5)).shuffle().sharding_filter().flatmap(samples).in_memory_cache(1)
    with load(pipe) as loader, pytest.warns(UserWarning, match="has filled in some workers"):
        counts = [Counter(shard for shard, _ in loader) for _ in range(4)]
    assert counts == [dict.fromkeys(range(5), 20)] * 4


def test_a_loop_that_stops_at_the_length_keeps_the_cache():
    with load(numbers(12).shuffle().in_memory_cache()) as loader:
        assert take(iter(loader), len(loader)) == list(loader)


class OwnCache(InMemoryCacheHolder):
    pass


class CallableDict(dict):
    def __call__(self, item):
        self.count = getattr(self, "count", 0) + 1
        return self.count


@pytest.mark.parametrize(
    "pipe", [numbers(4).map(Calls()), numbers(4).map(CallableDict()), OwnCache(numbers(9).shuffle())]
)
def test_what_earlier_epochs_changed_is_restored(pipe):
    list(loader := DataLoader2(pipe, save_graph=True))
    next(items := iter(loader))
    assert list(DataLoader2.from_state(loader.state_dict(), None)) == list(items)


class Growing(IterDataPipe):
    def __init__(self):
        self.seen = []

    def __iter__(self):
        self.seen += range(300_000)
        yield len(self.seen)


class Rows(IterDataPipe):
    def __init__(self, count):
        self.rows = [{"id": index, "text": "a row"} for index in range(count)]

    def __iter__(self):
        yield from self.rows[:3]


@pytest.mark.parametrize("count", [100, 100_000])
def test_plain_rows_are_not_pickled_at_each_epoch(count, monkeypatch):
    list(loader := DataLoader2(Rows(count), save_graph=False))
    encoded, encode = [], values.encode
    monkeypatch.setattr(values, "encode", lambda value: (encoded.append(value), encode(value))[1])
    list(loader)
    loader.state_dict()
    assert not [value for value in encoded if isinstance(value, list)]
    loader.datapipe.rows[0]["text"] = "edited"
    loader.state_dict()
    assert [value for value in encoded if isinstance(value, list)]


class Descriptor(IterDataPipe):
    def __init__(self):
        self.fd, self.epoch = None, 0

    def __iter__(self):
        self.fd, self.epoch = self.fd or os.getpid(), self.epoch + 1
        yield from [(self.epoch, self.fd == os.getpid())] * 2


class DeclaredDescriptor(Descriptor):
    def state_dict(self):
        return {"epoch": torch.tensor(self.epoch)}

    def load_state_dict(self, state):
        self.epoch = int(state["epoch"])


@pytest.mark.parametrize(("kind", "is_searched"), [(Descriptor, True), (DeclaredDescriptor, False)])
def test_declared_state_replaces_the_search_which_is_logged(kind, is_searched, caplog):
    with DataLoader2(kind(), reading_service=workers(1), save_graph=False) as loader:
        list(loader)
        state = loader.state_dict()
    with DataLoader2(kind(), reading_service=workers(1), save_graph=False) as loader, caplog.at_level(logging.INFO):
        loader.load_state_dict(state)
        assert list(loader) == [(2, not is_searched)] * 2
    assert ("Descriptor.epoch, Descriptor.fd" in caplog.text) == is_searched


def test_a_failed_start_loses_nothing_of_earlier_epochs():
    with load(Rotating(2), 1) as loader:
        list(loader)
        (worker,) = multiprocessing.active_children()
        worker.kill()
        wait_until(lambda: not worker.is_alive())
        with pytest.raises(RuntimeError, match="SIGKILL"):
            iter(loader)
        state = pickle.loads(pickle.dumps(loader.state_dict()))
        assert sorted(loader) == sorted(DataLoader2.from_state(state, workers(1))) == [2000, 2001]


def test_an_epoch_that_differs_from_its_length_is_reported_once():
    with load(numbers(40).header(10).set_length(10)) as loader, pytest.warns(UserWarning, match="10.*had 20") as caught:
        assert (len(loader), sum(1 for _ in loader), sum(1 for _ in loader)) == (10, 20, 20)
    assert [warning.category for warning in caught].count(UserWarning) == 1
    with load(numbers(40).set_length(10)) as loader, pytest.warns(UserWarning, match="had more items"):
        take(iter(loader), len(loader))
        iter(loader)


def test_an_endless_stream_of_which_nothing_comes_out_names_the_stage():
    seen = itertools.count()
    pipe = numbers(3).cycle().shuffle(buffer_size=2000).filter(lambda _: next(seen) > 10_000)
    with pytest.raises(RuntimeError, match=r"Filter\(<lambda>\) has yielded nothing in 1000 passes"):
        next(iter(DataLoader2(pipe)))


def test_a_large_buffer_over_a_short_cycle_is_no_stall(recwarn):
    next(iter(DataLoader2(numbers(3).cycle().filter(bool).shuffle(buffer_size=2000).filter(bool))))
    assert not recwarn


def test_a_seeded_run_without_workers_goes_on_with_the_same_later_passes():
    (loader := DataLoader2(CYCLES["shuffle"], save_graph=True)).seed(1)
    list(loader)
    take(items := iter(loader), 20)
    state, later = loader.state_dict(), [list(items), list(loader)]
    torch.manual_seed(99)
    loader = DataLoader2.from_state(state, None)
    assert [list(loader), list(loader)] == later


class StatefulOnceRun(IterDataPipe):
    def __init__(self, is_broken=False):
        self.is_broken = is_broken

    def __iter__(self):
        self.epoch = getattr(self, "epoch", 0) + 1
        yield from [self.epoch] * 2

    def state_dict(self):
        return 1 / 0 if self.is_broken else {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("service", [None, workers(1)])
def test_a_state_dict_that_answers_only_once_the_pipe_has_run(service):
    rest, resumed = resumed_after(1, StatefulOnceRun(), service)
    assert list(resumed) == rest == [1]
    (third := DataLoader2(StatefulOnceRun(), reading_service=service)).load_state_dict(resumed.state_dict())
    assert list(third) == [2, 2]


@pytest.mark.parametrize(
    ("pipe", "words"),
    [(Growing(), "Growing.seen had changed"), (StatefulOnceRun(is_broken=True), r"state_dict\(\).*it raised")],
)
def test_a_value_that_could_not_be_saved_is_refused(pipe, words):
    list(loader := DataLoader2(pipe))
    with pytest.raises(ValueError, match=words):
        DataLoader2(pipe).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize(
    "ending", [lambda pipe: pipe, lambda pipe: pipe.cycle(2), lambda pipe: pipe.concat(numbers(2))]
)
def test_a_file_that_arrives_or_is_renamed_after_the_epoch_began_is_noticed(service, ending, tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    pipe = ending(FileLister(str(tmp_path)).sharding_filter())
    next(iter(loader := DataLoader2(pipe, reading_service=service)))
    for change, words in (
        (lambda: (tmp_path / "0").touch(), "had 3 entries, and has 4"),
        ((tmp_path / "a").unlink, "other names"),
    ):
        change()
        (resumed := DataLoader2(pipe, reading_service=service)).load_state_dict(loader.state_dict())
        with pytest.raises(ValueError, match=f"FileLister.*{words}"):
            iter(resumed)


def test_a_folder_is_listed_once_in_each_epoch(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    listed, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda *arguments, **options: listed.append(1) or walk(*arguments, **options))
    with DataLoader2(FileLister(str(tmp_path)).shuffle()) as loader:
        assert [len([loader.state_dict() for _ in loader]) for _ in range(3)] == [1, 1, 1]
    assert len(listed) == 3


def test_under_other_workers_a_variable_is_restored_if_all_had_it_alike_and_else_refused():
    def resumed(pipe, **options):
        with load(pipe) as loader:
            list(loader)
        with DataLoader2.from_state(loader.state_dict(), workers(3), **options) as loader:
            return sorted(loader)

    assert resumed(Rotating(5).sharding_filter()) == list(range(2000, 2005))
    with pytest.raises(ValueError, match=r"2 workers.*cannot be restored.*Mapper\.fn\.count.*fast_forward=True"):
        resumed(numbers(5).map(Calls()))
    assert resumed(numbers(5).map(Calls()), fast_forward=True) == [1, 1, 1, 2, 2]
