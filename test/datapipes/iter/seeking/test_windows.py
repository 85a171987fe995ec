import itertools
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from support.loaders import augment, resumed_after, take, tallied, tally, workers
from support.made_up import Job, made_up
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, Mix, Windows


class Reversed(IterDataPipe):
    """A user's stage that holds all its items, in an attribute, and declares nothing."""

    def __init__(self, source):
        self.source, self.held = source, []

    def __iter__(self):
        self.held[:] = self.source
        yield from reversed(self.held)


def is_kept(number, divisor=7):
    return number % divisor != 0


def tokens(number):
    return [number + 1] * (1 + number * 7919 % 40)


def first(item):
    return item[0]


STAGES = {
    "shuffle": lambda pipe: pipe.shuffle(buffer_size=20),
    "own": Reversed,
    "buckets": lambda pipe: pipe.bucketbatch(3, batch_num=4).unbatch(),
    "random order": lambda pipe: (
        pipe.map(augment).max_token_bucketize(3, len_fn=lambda item: item[1]).unbatch().map(first)
    ),
}


@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("seed", range(8))
def test_any_stops_sizes_and_layouts_give_each_sample_once(name, seed):
    rng, job, seen = random.Random(seed), Job(seed), []
    stages = STAGES[name](made_up([200, 150, 77]).filter(is_kept))
    for last in [False] * 4 + [True]:
        steps = [None if last else rng.randint(0, 40) for _ in range(rng.randint(1, 4))]
        seen += job.items(stages.in_windows(rng.choice([30, 30, 45])), steps)
    assert sorted(seen) == list(filter(is_kept, range(427)))
    assert len(job.plan["layouts"]) <= 1 + len(job.plan["open"])


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("stop", [1, 13, 37])
def test_a_loader_resumes_exactly_and_runs_at_most_two_windows_again(service, stop, tmp_path):
    pipe = made_up([300, 100]).map(partial(tally, path := tmp_path / "read")).map(augment).shuffle(buffer_size=30)
    rest, loader = resumed_after(stop, Reversed(pipe).in_windows(40).map(augment).batch(10), service)
    path.unlink()
    assert list(loader) == rest
    assert tallied(path) <= 400 - 10 * stop + 2 * 40


def test_random_numbers_differ_between_windows_and_leave_the_loops_generators_alone():
    pipe = made_up([100]).set_seed(0).map(augment).in_windows(40)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    _, *columns = zip(*pipe, strict=True)
    assert [len(set(column)) for column in columns] == [100] * 3
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.parametrize(
    "edited",
    [
        lambda pipe: pipe.filter(partial(is_kept, divisor=14)).map(tokens).pack_sequences(64, split=False, window=100),
        lambda pipe: (
            pipe.filter(is_kept).map(tokens).map(lambda row: row[:9]).pack_sequences(64, split=False, window=100)
        ),
        lambda pipe: pipe.filter(is_kept).map(tokens).pack_sequences(65, split=False, window=100),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not supported by pickle")
def test_a_window_that_gives_other_items_is_refused_and_a_restart_repeats_only_that_one(edited):
    source = made_up([1000], shuffle=False)
    with DataLoader2(source.filter(is_kept).map(tokens).pack_sequences(64, split=False, window=100)) as loader:
        take(iter(loader), 70)
        state = loader.state_dict()
    (loader := DataLoader2(edited(source))).load_state_dict(state)
    with pytest.raises(ValueError, match=r"window.*restart_epoch=True"):
        next(iter(loader))
    loader.load_state_dict(state, restart_epoch=True)
    found = {token - 1 for row in loader for token in row["input_ids"].tolist()}
    assert set(filter(is_kept, range(200, 1000))) <= found and not found & set(range(200))


def test_a_map_may_be_edited():
    (job := Job()).run(made_up([90]).map(abs).shuffle().in_windows(50), [20])
    assert len(job.items(made_up([90]).map(str).map(len).shuffle().in_windows(50), [None])) == 70


@pytest.mark.parametrize("split", [True, False])
def test_a_packed_blend_keeps_each_token_once_under_other_weights_and_workers(split):
    def packed(**weights):
        sources = {name: (made_up([900], first=1000 * (name == "b")), weight) for name, weight in weights.items()}
        return Mix(sources, epoch_size=700).map(tokens).pack_sequences(128, split=split, window=60)

    job = Job()
    rows = (
        job.items(packed(a=1, b=3), [7, 12, 3])
        + job.items(packed(a=1, b=0), [4])
        + job.items(packed(a=3, b=1), [None] * 2)
    )
    found = Counter(token for row in rows for token in row["input_ids"].tolist() if token)
    assert len(found) == 700 and all(count == len(tokens(token - 1)) for token, count in found.items())


def test_windows_are_added_only_where_they_change_no_earlier_stage():
    source = made_up([90]).map(tokens)
    for form in (lambda pipe: pipe.pack_sequences(64)), (lambda pipe: pipe.batch_by_length(64)):
        pipes = source, source.shuffle(), source.header(5), source.prefetch(2), IterableWrapper([[1]])
        assert [isinstance(form(pipe), Windows) for pipe in pipes] == [True, False, False, False, False]
    assert sum(map(len, source.shuffle().batch_by_length(64).in_windows(30))) == 90
    assert sum(map(len, source.batch_by_length(64, window=7).shuffle().in_windows(30))) == 90


def test_its_length_and_a_stage_that_stops_early():
    pipe = made_up([25], shuffle=False)
    assert len(pipe.batch(4).in_windows(10)) == 8
    assert list(pipe.header(2).in_windows(10)) == [0, 1, 10, 11, 20, 21]


def test_an_error_comes_after_the_items_before_it():
    items = iter(made_up([9], shuffle=False).map((5).__sub__).map((60).__floordiv__).in_windows(9))
    assert list(itertools.islice(items, 5)) == [12, 15, 20, 30, 60]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize(
    ("pipe", "words"),
    [
        (IterableWrapper([1]).shuffle(), "begins with IterableWrapper"),
        (made_up([3]).zip(made_up([3])), "begins with Zipper"),
        (made_up([3]).in_memory_cache(), "InMemoryCacheHolder"),
        (made_up([3]).prefetch(2), "Prefetcher"),
    ],
)
def test_what_cannot_run_in_windows_is_named(pipe, words):
    with pytest.raises(TypeError, match=words):
        pipe.in_windows(2)
