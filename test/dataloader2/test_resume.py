"""A restored loader yields what the unbroken run would have."""

import itertools
import random
import time
from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.loaders import (
    Local,
    Rotating,
    augment,
    dispatched,
    load,
    numbers,
    resumed_after,
    take,
    tallied,
    tally,
    until_error,
    workers,
)
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2, InProcessReadingService, SequentialReadingService
from torchdata.dataloader2._resume.carry import Carry
from torchdata.datapipes import _generators as global_state
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer


class Numbering:
    def __init__(self):
        self.calls = 0
        self.rng = numpy.random.default_rng(0)

    def __call__(self, item):
        self.calls += 1
        return item, self.calls, self.rng.random()


def numbering_closure():
    calls = 0

    def number(item):
        nonlocal calls
        calls += 1
        return item, calls

    return number


def coin(item):
    return random.random() < 0.8


def is_not_fourth(item):
    return len(repr(item)) % 4 != 0


def append_mark(item):
    item.append("seen")
    return repr(item)


def listed(item):
    return [item]


def add_a_stage(pipe, info, seed_generator):
    return pipe.map(partial(tag, seed_generator.generate_seed() % 10))


def tag(value, item):
    return item, value


SOURCES = {
    "range": lambda: IterableWrapper(range(37)).shuffle(),
    "own pipe": lambda: Rotating(23),
    "mixed": lambda: SampleMultiplexer({IterableWrapper(range(9)): 1, IterableWrapper("abcdefghijk"): 2}, seed=3),
}
STAGES = {
    "shuffle": lambda pipe: pipe.shuffle(buffer_size=5),
    "augment": lambda pipe: pipe.map(augment),
    "batch": lambda pipe: pipe.batch(3),
    "filter": lambda pipe: pipe.filter(is_not_fourth),
    "random filter": lambda pipe: pipe.filter(coin),
    "object": lambda pipe: pipe.map(Numbering()),
    "closure": lambda pipe: pipe.map(numbering_closure()),
    "edit in place": lambda pipe: pipe.map(listed).repeat(2).map(append_mark),
    "memory cache": lambda pipe: pipe.in_memory_cache(),
}
SERVICES = {
    "none": lambda: None,
    "in process": InProcessReadingService,
    "prefetching": partial(InProcessReadingService, 3),
    "growing in process": partial(InProcessReadingService, reset_fn=add_a_stage),
    "workers": partial(workers, 3),
    "on demand": partial(workers, worker_prefetch_cnt=0, main_prefetch_cnt=0),
    "growing in workers": partial(workers, worker_reset_fn=add_a_stage),
}
ENDINGS = {
    "nothing": lambda pipe: pipe,
    "prefetch": lambda pipe: pipe.prefetch(4),
    "local": lambda pipe: Local(pipe).batch(2),
}


def seed_all(seed):
    for seed_globals in random.seed, numpy.random.seed, torch.manual_seed:
        seed_globals(seed)


@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
@settings(max_examples=100)
@given(
    source=st.sampled_from(sorted(SOURCES)),
    dispatch=st.booleans(),
    stages=st.lists(st.sampled_from(sorted(STAGES)), max_size=4),
    ending=st.sampled_from(sorted(ENDINGS)),
    service=st.sampled_from(sorted(SERVICES)),
    seed=st.sampled_from([None, 11]),
    stops=st.lists(st.floats(0, 0.99), min_size=1, max_size=3),
    fast_forward=st.booleans(),
)
def test_stopping_anywhere_changes_nothing(source, dispatch, stages, ending, service, seed, stops, fast_forward):
    fast_forward = (
        fast_forward and not {"object", "closure", "edit in place"} & set(stages) and "growing" not in service
    )

    def new_loader():
        pipe = dispatched(SOURCES[source]()) if dispatch else SOURCES[source]().sharding_filter()
        for name in stages:
            pipe = STAGES[name](pipe)
        seed_all(0)
        loader = DataLoader2(ENDINGS[ending](pipe), reading_service=SERVICES[service](), save_graph=True)
        if seed is not None:
            loader.seed(seed)
        return loader

    with new_loader() as loader:
        # None stands for the end of an epoch.
        expected = [item for _ in range(3) for item in [*loader, None]]
    stops = {int(share * len(expected)) for share in stops}
    loader, items = new_loader(), None
    for index, item in enumerate(expected):
        if index in stops:
            state = loader.state_dict()
            loader.shutdown()
            callers = global_state.capture()
            loader, items = DataLoader2.from_state(state, SERVICES[service](), fast_forward=fast_forward or None), None
            global_state.restore(callers)
            if item is None and index and expected[index - 1] is not None:
                continue  # Stopped after the last item: the next epoch starts at once.
        items = items or iter(loader)
        assert next(items, None) == item
        items = None if item is None else items
    loader.shutdown()


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("ending", [lambda pipe: pipe, lambda pipe: pipe.prefetch(2)], ids=["plain", "prefetch"])
def test_skipped_samples_are_hardly_decoded(service, ending, tmp_path):
    pipe = IterableWrapper(write_shards(tmp_path, 4, 500)).shuffle().sharding_filter().open_files("rb")
    pipe = pipe.load_from_tar().webdataset().filter(bool).shuffle(buffer_size=100)
    pipe = pipe.map(partial(tally, tmp_path / "decoded")).map(checked_key)
    pipe = pipe.map(augment) if service else pipe
    rest, loader = resumed_after(360, ending(pipe.batch(5).collate(collate_fn=tuple)), service, fast_forward=True)
    (tmp_path / "decoded").unlink()
    assert list(loader) == rest
    assert 200 <= tallied(tmp_path / "decoded") <= 200 + 1800 // 10


class Tallying:
    def __init__(self, path):
        self.path = path

    def __call__(self, item):
        return tally(self.path, item)


def late_coin(item):
    return item < 100 or coin(item)


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("divide", [IterableWrapper.functions["sharding_filter"], dispatched])
def test_a_kept_stage_that_starts_to_draw_late(service, divide):
    rest, loader = resumed_after(
        200,
        divide(Rotating(300).map((1000).__rmod__)).filter(late_coin).shuffle(buffer_size=2).map(augment),
        service,
        fast_forward=True,
    )
    assert list(loader) == rest


def sometimes(item):
    return item, numpy.random.rand() if item % 20 == 19 else None


def test_in_process_the_generators_that_have_changed_are_restored_and_no_other():
    seed_all(0)
    with DataLoader2(numbers(50).map(sometimes), save_graph=True) as loader:
        items = iter(loader)
        for _ in range(30):
            next(items)
            numpy.random.rand()
        state = loader.state_dict()
        rest = list(items)
    seed_all(1)
    before = global_state.capture()
    assert list(DataLoader2.from_state(state, None)) == rest
    assert list(global_state.changed(global_state.capture(), before)) == ["numpy"]


@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
def test_a_lambda_that_holds_a_global_generators_method():
    uniform, rand = random.uniform, numpy.random.rand
    rest, loader = resumed_after(4, numbers(10).map(lambda item: (uniform(0, 1), rand())), workers())
    assert list(loader) == rest


def test_saving_again_before_the_first_item_with_uneven_workers():
    pipe = IterableWrapper([range(1), range(1, 12)]).sharding_filter().flatmap()
    rest, loader = resumed_after(8, pipe, workers())
    iter(loader)
    (again := load(pipe)).load_state_dict(loader.state_dict())
    assert list(again) == rest == [8, 9, 10, 11]


class Mine(SequentialReadingService):
    pass


def test_a_subclass_of_the_sequential_service():
    rest, loader = resumed_after(6, numbers(10), Mine(workers()))
    assert list(loader) == rest == [6, 7, 8, 9]


def slowly(item):
    time.sleep(0.01)
    return item


@pytest.mark.parametrize("place", ["workers", "dispatcher", "after the dispatcher", "main"])
@pytest.mark.parametrize("accident", ["peek", "death"])
def test_a_memory_cache_after_an_accident(place, accident):
    pipe = IterableWrapper(range(12)).shuffle().map(slowly)
    pipe = {
        "workers": pipe.sharding_filter().in_memory_cache(),
        "dispatcher": dispatched(pipe.in_memory_cache()),
        "after the dispatcher": dispatched(pipe).in_memory_cache(),
        "main": Local(pipe.sharding_filter()).in_memory_cache().shuffle(),
    }[place]
    with load(pipe) as loader:
        next(iter(loader))
        time.sleep(0.3)  # Read-ahead fills the cache; if it has not, the outcome must be the same.
        if accident == "death" and place != "main":
            list(loader)
            items = iter(loader)
            next(items)
            loader._epoch.runner._pool.workers[0].process.kill()
            time.sleep(0.3)
            until_error(itertools.chain(items, itertools.chain.from_iterable(itertools.repeat(loader))))
        items = iter(loader)
        take(items, 4)
        assert list(DataLoader2.from_state(loader.state_dict(), workers())) == list(items)


def test_taking_a_state_at_every_step_disturbs_nothing():
    def run(save):
        seed_all(0)
        with load(numbers(60).shuffle().map(augment)) as loader:
            return [(item, save(loader))[0] for _ in range(2) for item in loader]

    assert run(DataLoader2.state_dict) == run(id)


def test_a_state_can_be_taken_after_a_failure_and_after_shutdown(tmp_path):
    def fail_once(item):
        if item == 5 and not (tmp_path / "mended").exists():
            raise ValueError
        return item

    with load(numbers(9).map(fail_once)) as loader:
        until_error(loader)
    (tmp_path / "mended").touch()
    assert list(DataLoader2.from_state(loader.state_dict(), workers())) == [5, 6, 7, 8]


@pytest.mark.parametrize("seeds", [[7, None, None], [1, 2, 3]], ids=["once", "each epoch"])
def test_a_script_may_seed_again_after_loading(seeds):
    def run(loader):
        for seed in seeds:
            if seed is not None:
                loader.seed(seed)
            yield from loader

    with load(numbers(10).shuffle()) as loader:
        items = run(loader)
        take(items, 4)
        state = loader.state_dict()
        assert list(run(DataLoader2.from_state(state, workers()))) == list(items)


class SetEpoch:
    epoch = 0

    def __call__(self, pipe, info, seed_generator):
        self.epoch += 1
        pipe.source_datapipe.iterable = range(self.epoch * 10, self.epoch * 10 + 6)
        return pipe


@pytest.mark.parametrize("service", [InProcessReadingService(reset_fn=SetEpoch()), workers(worker_reset_fn=SetEpoch())])
def test_a_reset_function_that_counts_epochs(service):
    with DataLoader2(numbers(0), reading_service=service, save_graph=True) as loader:
        list(loader)
        take(iter(loader), 4)
        restored = DataLoader2.from_state(loader.state_dict(), service)
    assert [list(restored), list(restored)] == [[24, 25], list(range(30, 36))]


class Lazy(IterDataPipe):
    def __init__(self):
        self.is_open, self.name, self.counter = False, None, None

    def __iter__(self):
        if not self.is_open and self.name != "a":
            self.is_open, self.name, self.counter = True, "a", itertools.repeat(1)
        yield from itertools.islice(self.counter, 4)


def test_a_flag_is_not_restored_without_the_object_that_it_stands_for():
    loader = DataLoader2(Lazy(), save_graph=True)
    list(loader)
    next(iter(loader))
    assert list(DataLoader2.from_state(loader.state_dict(), None)) == [1, 1, 1]


def test_a_counter_from_itertools():
    counter = itertools.count(5, 2)
    carry = Carry(None, [lambda: next(counter)])
    next(counter)
    changes = carry.changes()
    next(counter)
    carry.restore(changes)
    assert next(counter) == 7


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("wrap", [Tallying, partial(partial, tally)])
@pytest.mark.parametrize("fast_forward", [None, False, True])
def test_functions_are_left_out_only_if_that_is_declared(service, wrap, fast_forward, tmp_path):
    path = tmp_path / "decoded"
    rest, loader = resumed_after(900, numbers(1000).map(wrap(path)), service, fast_forward=fast_forward)
    path.unlink()
    assert list(loader) == rest
    assert tallied(path) < 190 if fast_forward else tallied(path) == 1000


SEEN = set()


def is_new(item):
    return item not in SEEN and not SEEN.add(item)


def test_a_filter_of_duplicates_with_a_global_set():
    SEEN.clear()
    _, loader = resumed_after(60, IterableWrapper([*range(100)] * 2).filter(is_new), None)
    SEEN.clear()
    assert list(loader) == list(range(60, 100))


@pytest.mark.parametrize("seed", range(20))
def test_a_filter_that_shares_a_generator_with_the_loop_is_refused(seed):
    """Also where it happens to drop as many items as before, as it does for some of these seeds."""
    random.seed(seed)
    pipe = numbers(200).filter(coin).shuffle(buffer_size=10)
    with DataLoader2(pipe) as loader:
        for _ in zip(range(60), loader, strict=False):
            random.random()
        state = loader.state_dict()
    (loader := DataLoader2(pipe)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"replay differs.*restart_epoch=True"):
        iter(loader)


def test_a_change_too_large_to_save_is_refused_until_the_epoch_is_restarted():
    list(loader := DataLoader2(pipe := Rotating(400_000).header(3)))
    restored = DataLoader2(pipe)
    with pytest.raises(ValueError, match=r"Rotating\.order had changed.*1 MiB.*restart_epoch=True"):
        restored.load_state_dict(loader.state_dict())
    restored.load_state_dict(loader.state_dict(), restart_epoch=True)
    assert len(list(restored)) == 3
