"""Runs the in-memory pipes on seeded input. As a program, it does so on whichever torchdata it finds."""

import functools
import json
import operator
import random
import warnings

import torch

from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

ROUNDS = 40
COLUMNS = [(None, None), (1, None), (0, 2), (1, -1), ([2, 0], None), ([0, 1, 2], None), ((0, 1), [2]), ([1, 2], -1)]


def numbers(rng):
    return IterableWrapper(range(rng.randint(0, 40)))


def words(rng):
    return IterableWrapper([f"{n % 10}" * rng.randint(0, 9) for n in range(rng.randint(0, 40))])


def rows(rng):
    return IterableWrapper([rng.choice([tuple, list])(rng.sample(range(99), 3)) for _ in range(7)])


def nested(rng):
    values = [[1, (2, [3]), "ab", [4, 5]], ((), 6, [7], 8), {0: 8, 1: {"y": 9}, 2: {"z": 11}, 3: 12}]
    return IterableWrapper(rng.sample(values, 3))


def some_indices(rng):
    return rng.choice([rng.randint(1, 3), rng.sample(range(4), rng.randint(1, 3))])


def shown(*values):
    return repr(values)


async def shown_later(*values):
    return repr(values)


def split(rng):
    weights = {name: rng.choice([1, 2, 0.1, 0.7, rng.random()]) for name in "abc"[: rng.randint(1, 3)]}
    total = rng.randint(2, 40)
    # torchdata 0.9 can fail on the last item, so the source stops one short.
    return IterableWrapper(range(total - 1)).random_split(weights, rng.randrange(99), total)


def bucketbatch(rng):
    sort_key = rng.choice([None, functools.partial(sorted, key=len)])
    size, flag = functools.partial(rng.randint, 1, 3), functools.partial(rng.choice, [False, True])
    return words(rng).bucketbatch(size(), flag(), size(), size(), sort_key, flag())


def zip_with_iter(rng):
    keys = rng.sample(range(8), 8)
    options = (rng.choice([False, True]), rng.choice([None, 3, 5, 6]), rng.choice([None, operator.add]))
    return IterableWrapper(range(6)).zip_with_iter(IterableWrapper(keys), abs, None, *options)


SCENARIOS = {
    "add_index": lambda rng: numbers(rng).map(lambda n: {"n": n}).add_index("at"),
    "async_map_batches": lambda rng: rows(rng).async_map_batches(
        shown_later, rng.randint(1, 8), *rng.choice(COLUMNS), flatten=rng.choice([False, True])
    ),
    "bucketbatch": bucketbatch,
    "cycle": lambda rng: numbers(rng).shuffle().cycle(rng.randint(0, 3)),
    "drop": lambda rng: nested(rng).drop(some_indices(rng)),
    "enumerate": lambda rng: words(rng).enumerate(rng.randint(-3, 3)),
    "flatmap": lambda rng: rows(rng).flatmap(shown, rng.choice(COLUMNS)[0]),
    "flatmap without fn": lambda rng: rows(rng).map(str, 0).flatmap(None, rng.choice([None, 0, [0], [2, 1]])),
    "flatten": lambda rng: nested(rng).flatten(some_indices(rng)),
    "header": lambda rng: numbers(rng).header(rng.choice([None, 0, 1, 7, 99])),
    "in_batch_shuffle": lambda rng: numbers(rng).shuffle().batch(rng.randint(1, 30)).in_batch_shuffle(),
    "map_batches": lambda rng: rows(rng).map_batches(reversed, rng.randint(1, 8), rng.choice(COLUMNS)[0]),
    "max_token_bucketize": lambda rng: words(rng).max_token_bucketize(
        rng.randint(9, 20), len, rng.randint(0, 2), rng.choice([None, 6]), rng.randint(1, 9), rng.choice([False, True])
    ),
    "mux_longest": lambda rng: numbers(rng).mux_longest(words(rng), numbers(rng)),
    "random_split": split,
    "repeat": lambda rng: numbers(rng).repeat(rng.randint(2, 4)),
    "round_robin_demux": lambda rng: numbers(rng).round_robin_demux(rng.randint(1, 4)),
    "rows2columnar": lambda rng: rows(rng).batch(rng.randint(1, 4)).rows2columnar(list("abcd")).map(sorted_items),
    "SampleMultiplexer": lambda rng: SampleMultiplexer(
        {numbers(rng): rng.uniform(0.1, 5) for _ in range(rng.randint(1, 4))}, rng.randrange(99)
    ),
    "shard_expand": lambda rng: IterableWrapper(
        rng.choices(["a{0..11}", "{008..101}-{1..2}", "{a}{98..100}", "{x}"], k=2)
    ).shard_expand(),
    "shuffled_flatmap": lambda rng: numbers(rng).shuffle().shuffled_flatmap(range, None, rng.randint(1, 45)),
    "slice": lambda rng: nested(rng).slice(some_indices(rng)),
    "slice with a stop": lambda rng: rows(rng).slice(rng.randint(0, 2), rng.choice([-1, 3]), rng.choice([None, 2])),
    "threadpool_map": lambda rng: rows(rng).threadpool_map(shown, *rng.choice(COLUMNS), rng.randint(1, 9)),
    "to_map_datapipe": lambda rng: words(rng).enumerate().to_map_datapipe().to_iter_datapipe(),
    "unzip": lambda rng: rows(rng).unzip(3, columns_to_skip=rng.sample(range(3), rng.randint(0, 2))),
    "zip_longest": lambda rng: numbers(rng).zip_longest(words(rng), fill_value="-"),
    "zip_with_iter": zip_with_iter,
    "zip_with_map": lambda rng: words(rng).zip_with_map(SequenceWrapper("abcdefghi"), len, keep_key=rng.random() < 0.5),
}


def sorted_items(columns):
    return sorted(columns.items())


def one_pass(pipe):
    items = []
    try:
        for item in pipe:
            items.append(repr(item))
    except (BufferError, KeyError) as error:
        items.append(type(error).__name__)
    return items


def outcomes(name):
    """For each round, two passes over each of the scenario's pipes."""
    results = []
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for seed in range(ROUNDS):
            torch.default_generator.manual_seed(seed)
            built = SCENARIOS[name](random.Random(seed))
            pipes = built if isinstance(built, list) else [built]
            results.append([one_pass(pipe) for pipe in pipes * 2])
    return results


if __name__ == "__main__":
    print(json.dumps({name: outcomes(name) for name in SCENARIOS}))
