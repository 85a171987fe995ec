import itertools
import random
from collections import Counter

import pytest

from support.loaders import take
from support.made_up import Job, made_up
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, Mix, TarSamples

SIZES = {"a": [700, 500, 800], "b": [300, 100], "c": [3], "d": [250, 250]}
FIRSTS = {name: 10_000 * number for number, name in enumerate(SIZES)}


def mix(epoch_size=None, **weights):
    sources = {name: (made_up(SIZES[name], first=FIRSTS[name]), weight) for name, weight in weights.items()}
    return Mix(sources, epoch_size=epoch_size)


def times(seen, name):
    return [seen[FIRSTS[name] + number] for number in range(sum(SIZES[name]))]


@pytest.mark.parametrize("workers", [1, 4, 50, 1000])
def test_weights_hold_over_a_thousand_samples_and_sources_are_used_up_evenly(workers):
    seen = Counter(Job().items(mix(a=70, b=24.9, c=5, d=0.1), [1000 // workers] * workers))
    assert [sum(times(seen, name)) for name in "abcd"] == pytest.approx([700, 249, 50, 1], abs=5)
    assert max(times(seen, "a")) == 1 and max(times(seen, "b")) <= -(-workers // 400)
    assert min(times(seen, "c")) >= 10


@pytest.mark.parametrize("seed", range(20))
def test_other_weights_sources_and_workers_lose_and_repeat_nothing(seed):
    rng, job, seen = random.Random(seed), Job(seed), Counter()
    for _ in range(5):
        weights = {name: rng.choice([0, 1, 3, 10]) for name in rng.sample("bcd", rng.randint(0, 3))}
        seen.update(job.items(mix(a=1, **weights), [rng.randint(0, 120) for _ in range(rng.randint(1, 6))]))
    for name in SIZES:
        passes = max(times(seen, name)) + 8 + 400 * (name == "c")
        seen.update(job.items(mix(**{name: 1}), [passes * sum(SIZES[name]) - sum(times(seen, name))]))
        assert set(times(seen, name)) == {passes}


def test_each_epoch_goes_on_where_the_last_ended():
    pipe, plan, seen = mix(epoch_size=200, b=1, d=1), None, Counter()
    for epoch, workers in enumerate([1, 3, 2, 5]):
        plan = pipe.plan(epoch, workers, plan)
        seen.update(item for worker in range(workers) for _, item in pipe.read(plan, worker, (0,)))
    assert (len(pipe), seen.total(), max(seen.values())) == (200, 800, 1)
    job = Job()
    assert len(job.items(pipe, [30, 11]) + job.items(mix(epoch_size=200, b=1, a=5), [None] * 3)) == 200


def is_even(key):
    return int(key[-1]) % 2 == 0


def fails_on_four(key):
    return 1 // (key[-1] != "4") * key


@pytest.mark.parametrize("count", [0, 2])
def test_under_a_loader_with_stages_before_it(count, tmp_path):
    keys = TarSamples(write_shards(tmp_path, 2, 10), shuffle=True).map(checked_key)
    pipe = Mix({"all": (keys.map(str.split), 1), "some": (keys.filter(is_even).map_or_skip(fails_on_four), 3)})
    with DataLoader2(pipe, num_workers=count, profile=True) as loader:
        seen = take(items := iter(loader), 88)
        state, stats, rest = loader.state_dict(), loader.stats(), take(items, 30)
    assert {key[-1] for key in seen if isinstance(key, str)} == set("0268")
    assert stats["sources"]["all"] == pytest.approx({"samples": 40, "passes": 2}, rel=0.1)
    assert stats["sources"]["some"]["samples"] == pytest.approx(120, rel=0.1)
    assert "Filter(is_even)" in str(stats) and "'all' has given" in str(stats)
    with DataLoader2(pipe, num_workers=count) as loader:
        loader.load_state_dict(state)
        assert take(iter(loader), 30) == rest


def test_a_blend_of_which_nothing_comes_out_is_an_error():
    with pytest.raises(RuntimeError, match="Mix has yielded nothing"):
        next(iter(DataLoader2(Mix({"c": (made_up([3]).filter(callable), 1)}))))
    with pytest.raises(RuntimeError, match="map_or_skip gives up after 100"):
        next(iter(Mix({"a": (made_up([300]).map_or_skip(len), 1)})))


def test_a_source_with_other_data_is_refused_by_name():
    (job := Job()).run(mix(a=1, b=1), [5])
    with pytest.raises(ValueError, match=r"source 'b'.*other shards.*new name"):
        job.run(Mix({"a": (made_up(SIZES["a"]), 1), "b": (made_up([9]), 1)}), [5])


def test_its_order_stays_the_same_for_good():
    assert [item // 10_000 for item in itertools.islice(mix(a=5, b=3, d=2), 10)] == [0, 1, 0, 3, 0, 1, 0, 3, 0, 1]


@pytest.mark.parametrize(
    ("pipe", "weight", "error", "words"),
    [
        (IterableWrapper([1]), 1, TypeError, "cannot seek"),
        (made_up([3]).shuffle(), 1, TypeError, "cannot seek.*Shuffler"),
        (made_up([3]).batch(2), 1, TypeError, "cannot seek.*Batcher"),
        (made_up([3], epoch_size=2), 1, ValueError, "epoch_size"),
        (made_up([3]).select([]), 1, ValueError, "no samples"),
        (made_up([3]), -1, ValueError, "0 or more"),
        (made_up([3]), float("nan"), ValueError, "0 or more"),
        (made_up([3]), 0, ValueError, "have none"),
    ],
)
def test_bad_sources_and_weights_are_named(pipe, weight, error, words):
    with pytest.raises(error, match=f"'web'.*{words}"):
        Mix({"web": (pipe, weight)})


@pytest.mark.parametrize(("size", "weight"), [(10, 0.25), (100, 0.004)])
def test_weights_hold_over_epochs_that_are_too_short_for_them(size, weight):
    loader = DataLoader2(mix(size, a=weight, b=1 - weight))
    seen = Counter(number for _ in range(1000 // size) for number in loader)
    assert sum(times(seen, "a")) == pytest.approx(1000 * weight, abs=3)


def test_a_blend_that_loses_its_epoch_size_goes_on():
    before = list(first := DataLoader2(mix(100, a=1, b=1)))
    (second := DataLoader2(mix(a=1, b=1))).load_state_dict(first.state_dict())
    assert len({*before, *take(iter(second), 100)}) == 200


def test_a_small_part_of_a_source_with_an_epoch_size_repeats_nothing():
    train, validation = made_up([200], epoch_size=150).split(0.9, 0.1)
    assert [len(set(train)), len(list(validation)), len(set(validation))] == [150, 20, 20]
