import itertools
import random
from collections import Counter
from functools import partial
from operator import itemgetter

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


class Unseen:
    """A filter of duplicates, which takes numbers that are 100 apart for equal."""

    def __init__(self, seen):
        self.seen = seen

    def __call__(self, number):
        is_new, self.seen[1 + number % 100] = not self.seen[1 + number % 100], True
        return bool(is_new)


class Shortened:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, document):
        return document[: self.rng.randint(1, 9)]


def ids(row):
    return row["input_ids"].tolist()


@pytest.mark.parametrize(
    "make_seen",
    [partial(np.zeros, size, bool) for size in (101, 2_000_000)]
    + [partial(torch.zeros, size, dtype=torch.bool) for size in (101, 2_000_000)],
    ids=["array", "large array", "tensor", "large tensor"],
)
@pytest.mark.parametrize("service", [lambda: None, partial(workers, 1)], ids=["in process", "worker"])
def test_what_a_function_remembers_lasts_from_window_to_window_and_past_a_checkpoint(make_seen, service):
    unique = made_up([120, 80], shuffle=False).filter(Unseen(make_seen()))
    rest, loader = resumed_after(50, unique, service())
    assert list(loader) == rest == list(range(50, 100))
    rows = Mix({"a": (unique, 1)}, epoch_size=200).map(tokens).map(Shortened()).pack_sequences(8, window=20).map(ids)
    rest, loader = resumed_after(30, rows, service())
    assert list(loader) == rest != []


def length_by(factor, sample):
    return {"number": sample, "length": 1 + sample * factor % 10}


def test_other_lengths_that_make_equally_large_batches_are_noticed():
    def loader(factor):
        samples = made_up([200], shuffle=False).map(partial(length_by, factor))
        return DataLoader2(samples.batch_by_length(40, len_fn=itemgetter("length"), window=200))

    take(iter(first := loader(1)), 15)
    (second := loader(3)).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other items"):
        list(second)


def test_a_restart_begins_again_only_the_source_that_has_changed():
    def loader(size):
        sources = {"a": (made_up([200]), 1), "b": (made_up([size], first=1000), 1)}
        return DataLoader2(Mix(sources).shuffle().in_windows(4))

    before = take(iter(first := loader(200)), 61)
    (second := loader(70)).load_state_dict(first.state_dict(), restart_epoch=True)
    after = take(iter(second), 144)
    assert len({number for number in before if number < 1000} & set(after)) <= 1
    assert set(range(1000, 1070)) <= set(after)


def test_windows_that_are_added_between_short_epochs_do_not_start_the_data_again():
    list(first := DataLoader2(made_up([200], epoch_size=50)))
    (second := DataLoader2(made_up([200], epoch_size=50).shuffle().in_windows(10))).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"epoch_size.*restart_epoch"):
        list(second)


def test_a_stage_may_not_drop_the_end_of_each_window():
    with pytest.raises(ValueError, match="drop_last"):
        made_up([200]).batch(16, drop_last=True).in_windows(30)
