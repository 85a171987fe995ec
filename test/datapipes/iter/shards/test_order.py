"""The plans and the order of the sharded sources, as arithmetic alone."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from support.made_up import Job, made_up


def random_source(rng, **options):
    counts = [rng.choice([0, 1, 7, rng.randint(1, 300)]) for _ in range(rng.randint(0, 30))] + [rng.randint(1, 50)]
    unit = rng.choice([1, 1, 0, 16, [rng.choice([0, 1, 5]) for _ in counts]])
    options = {"shuffle": rng.random() < 0.85, "buffer_size": rng.choice([None, 1, 7, 100]), **options}
    source = made_up(counts, unit=unit, sample_bytes=rng.choice([100, 10**5, 10**7]), **options)
    members = list(range(sum(counts)))
    while rng.random() < 0.4 and len(members) > 3:
        if rng.random() < 0.5:
            chosen = sorted(rng.sample(range(len(members)), rng.randint(1, len(members))))
            source, members = source.select(chosen), [members[number] for number in chosen]
            continue
        parts = source.split(first := rng.randint(1, len(members) - 1), len(members) - first, seed=rng.randrange(9))
        found = [sorted(Job().items(part, [part.total])) for part in parts]
        assert options.get("epoch_size") or (len(found[0]), sorted(found[0] + found[1])) == (first, members)
        source, members = parts[side := rng.randrange(2)], found[side]
    return source, members


@pytest.mark.parametrize("seed", range(150))
def test_any_counts_subsets_stops_and_layouts_give_each_sample_once(seed):
    rng = random.Random(seed)
    (source, members), job, seen = random_source(rng), Job(seed), []
    for _ in range(rng.randint(0, 5)):
        workers = rng.randint(1, 7)
        seen += job.items(source, [rng.randint(0, len(members) // workers // 2 + 1) for _ in range(workers)])
        assert json.loads(json.dumps(job.plan)) == job.plan
    assert sorted(seen + job.items(source, [None] * rng.randint(1, 7))) == members


@pytest.mark.parametrize("seed", range(40))
def test_a_worker_goes_on_exactly_from_any_cursor(seed):
    rng = random.Random(seed)
    (source, members), job = random_source(rng), Job(seed)
    pipe, steps = rng.choice([source, source.cycle()]), len(members) + 5
    first = job.run(pipe, stops := [rng.randrange(steps // 3 + 1) for _ in range(3)])
    second = job.run(pipe, [steps - stop for stop in stops])
    assert [a + b for a, b in zip(first, second, strict=True)] == Job(seed).run(pipe, [steps] * 3)


@pytest.mark.parametrize("seed", range(60))
def test_an_endless_source_loses_and_repeats_nothing_over_changes_of_layout(seed):
    rng = random.Random(seed)
    (source, members), job, seen = random_source(rng), Job(seed), Counter()
    for _ in range(rng.randint(1, 4)):
        workers = rng.randint(1, 9)
        seen.update(job.items(source.cycle(), [rng.randint(0, len(members) // workers + 2) for _ in range(workers)]))
    # One worker reads all that is left of the passes that have begun before it begins another.
    passes = max(seen.values(), default=0) + 30 // len(members) + 4
    seen.update(job.items(source.cycle(), [passes * len(members) - seen.total()]))
    assert seen == dict.fromkeys(members, passes)


@pytest.mark.parametrize("seed", range(30))
def test_short_epochs_use_up_each_pass_before_the_next(seed):
    rng = random.Random(seed)
    source, plan, seen = made_up([rng.randint(1, 90) for _ in range(9)], unit=rng.choice([0, 1, 8])), None, Counter()
    for epoch in range(12):
        source.epoch_size, workers = rng.randint(1, 200), rng.randint(1, 5)
        plan = source.plan(epoch, workers, plan)
        seen.update(item for worker in range(workers) for _, item in source.read(plan, worker, (0,)))
        times = [seen[number] for number in range(source.total)]
        assert max(times) - min(times) <= 1


def labels_in_batches(source, workers, label_of):
    samples = Job().run(source, [0] * (workers - 2) + [6400] * 2)[-2:]
    return np.mean([len(set(batch)) for batch in label_of(np.reshape(samples, (-1, 64)))])


@pytest.mark.parametrize(("shards", "count"), [(1024, 1250), (128, 10_000), (5000, 10_000)])
def test_shards_that_are_sorted_by_class_mix_nearly_as_under_a_full_shuffle(shards, count):
    source = made_up([count] * shards, sample_bytes=110_000)
    # A full shuffle gives 62 of the 1,000 labels.
    assert labels_in_batches(source, 64, lambda samples: samples * 1000 // (shards * count)) >= 56


def test_streams_are_read_32_at_a_time():
    source = made_up([1000] * 640, unit=0, sample_bytes=110_000)
    assert labels_in_batches(source, 2, lambda samples: samples // 1000) >= 30


def test_a_round_fits_its_budget_and_has_long_runs():
    source = made_up([10_000] * 300, sample_bytes=8000)
    for numbers in itertools.islice(source.rounds(source.plan(0, 16, None), 5, 0), 20):
        runs = 1 + np.count_nonzero(np.diff(np.sort(numbers)) > 1)
        assert len(numbers) * 8000 <= 48 << 20 and len(numbers) * 8000 / runs > 500_000


def test_each_sample_is_as_likely_before_its_neighbour_as_after_it():
    source = made_up([4000], sample_bytes=100)
    places = np.argsort([Job(seed).items(source, [None]) for seed in range(20)])
    assert 0.45 < np.mean(places[:, 1:] > places[:, :-1]) < 0.55


def test_any_sample_may_be_held_out_even_from_a_trillion():
    held = {sample for seed in range(60) for sample in Job().items(made_up([40]).split(0.9, 0.1, seed=seed)[1], [4])}
    assert len(held) > 36
    total = 10**12
    large, small = made_up([10**7] * 10**5, shuffle=False).split(0.7, 0.3)
    ends = [[item for _, item in part.read(part.plan(0, 1, None), 0, (part.total - 99,))] for part in (large, small)]
    assert sorted(ends[0] + ends[1])[-100:] == list(range(total - 100, total))


def test_a_plan_stays_small_however_often_the_layout_changes():
    rng, source = random.Random(0), made_up([10_000] * 1000)
    plan = source.plan(0, 500, None)
    for _ in range(30):
        cursors = [(rng.randrange(300),) for _ in range(plan["workers"])]
        plan = source.divide_rest(plan, cursors, rng.randint(400, 500))
    assert len(plan["left"]) < 8 * 500


def test_a_position_means_the_same_samples_for_good():
    job, source = (
        Job(7),
        made_up([40, 1, 0, 7500, 13, 300], unit=[1, 1, 1, 1, 0, 50], buffer_size=500).split(0.9, 0.1)[0],
    )
    job.run(source, [10, 0, 310])
    assert job.items(source, [5, 1000])[::200] == [3822, 2166, 3135, 961, 2062, 7568]
