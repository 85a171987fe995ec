"""With default settings each sample comes once, over all workers and ranks, or an error comes first."""

import itertools
import random
import sys
import warnings
from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from support.loaders import augment, dispatched, numbers, take, with_pid, workers
from support.ranks import on_ranks
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2, DistributedReadingService
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer, TarSamples
from torchdata.datapipes.map import SequenceWrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*not supported by pickle")


def first(pair):
    return pair[0]


def key_number(sample):
    return int(checked_key(sample).replace("-", ""))


def sources(rng, paths):
    """Pipes by name, each with its samples."""
    count = rng.randint(1, 40)
    plain, other = IterableWrapper(range(count)), IterableWrapper(range(100, 109))
    files = [range(50 * n, 50 * n + rng.randint(0, 20)) for n in range(rng.randint(1, 4))]
    in_tar = [100_000 * shard + sample for shard in range(2) for sample in range(7)]
    return {
        "unsharded": (plain.shuffle(), range(count)),
        "sharded": (plain.shuffle().sharding_filter(), range(count)),
        "cycled": (plain.shuffle().sharding_filter().cycle(2), [*range(count)] * 2),
        "dispatched": (dispatched(plain.shuffle().sharding_filter()), range(count)),
        "files": (IterableWrapper(files).shuffle().sharding_filter().flatmap(), list(itertools.chain(*files))),
        "tar": (TarSamples(paths, shuffle=True).map(key_number), in_tar),
        "windows": (TarSamples(paths, shuffle=True).map(key_number).shuffle().in_windows(4), in_tar),
        "mixed": (SampleMultiplexer({plain.sharding_filter(): 1, other.sharding_filter(): 2}), [*plain, *other]),
        "half sharded": (plain.sharding_filter().concat(other), [*plain, *other]),
    }


STAGES = [
    lambda pipe: pipe.shuffle(buffer_size=5),
    lambda pipe: pipe.batch(3).unbatch(),
    lambda pipe: pipe.map_or_skip(abs),
    lambda pipe: pipe.prefetch(2),
    lambda pipe: pipe.in_memory_cache(),
    lambda pipe: pipe.bucketbatch(2, batch_num=2).unbatch(),
    lambda pipe: pipe.zip(IterableWrapper([0]).cycle()).map(first),
    lambda pipe: pipe.enumerate().map(lambda pair: pair[1]),
]


@pytest.mark.parametrize("seed", range(27))
def test_any_pipeline_on_any_layout(seed, tmp_path):
    rng = random.Random(seed)
    name, (pipe, samples) = list(sources(rng, write_shards(tmp_path, 2, 7)).items())[seed % 9]
    for stage in rng.sample(STAGES, rng.randint(0, 3)):
        pipe = stage(pipe)
    ranks, count = seed // 9 + 1, rng.randint(0, 3)

    def run(rank):
        with warnings.catch_warnings(), DataLoader2(pipe, num_workers=count) as loader:
            warnings.simplefilter("ignore")
            try:
                return [list(loader), list(loader)], loader.stats()["left_over"]
            except ValueError as error:
                return str(error)

    results = on_ranks(run, ranks)
    if ranks > 1 and name in ("unsharded", "half sharded"):
        assert all("nothing divides the items of IterableWrapper" in each for each in results)
        return
    missing = 0
    for epoch in zip(*(epochs for epochs, _ in results), strict=True):
        seen = Counter(itertools.chain(*epoch))
        assert len(set(map(len, epoch))) == 1 and seen <= Counter(samples) and len(samples) - seen.total() < ranks
        missing += len(samples) - seen.total()
    assert missing == sum(left_over for _, left_over in results)


def processes(pipe, **options):
    with DataLoader2(pipe.map(with_pid), num_workers=2, **options) as loader:
        items, pids = zip(*loader, strict=True)
    return list(items), len(set(pids))


@pytest.mark.parametrize(
    "pipe",
    [
        IterableWrapper(range(6)),
        IterableWrapper(range(6)).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED),
        numbers(3).mux(IterableWrapper("abc")),
        numbers(4).zip(IterableWrapper("abcd")),
        numbers(4).zip(IterableWrapper("abcd").filter(str.isalpha)),
        numbers(2).zip_longest(IterableWrapper("abcd")),
    ],
)
def test_what_the_workers_would_repeat_runs_in_one_with_one_warning(pipe):
    with pytest.warns(UserWarning, match=r"one worker.*sharding_filter\(\).*allow_unsharded") as caught:
        assert processes(pipe) == (list(pipe), 1)
    assert [warning.category for warning in caught].count(UserWarning) == 1
    assert processes(pipe, allow_unsharded=True)[1] == 2


@pytest.mark.filterwarnings("error:.*sharding point")
@pytest.mark.parametrize(
    "pipe",
    [
        numbers(4).zip(IterableWrapper(["constant"] * 4)),
        numbers(4).zip(IterableWrapper([1]).cycle()),
        numbers(4).zip_with_map(SequenceWrapper("abcd"), abs),
        numbers(4).zip_with_iter(IterableWrapper(range(4)), abs),
    ],
)
def test_a_constant_or_a_table_needs_no_sharding_point(pipe):
    assert processes(pipe) == (list(pipe), 2)


def test_ranks_that_would_read_the_same_data_are_refused_unless_that_is_declared():
    def outcome(pipe, **options):
        try:
            with DataLoader2(pipe, **options) as loader:
                return len(list(loader))
        except ValueError as error:
            return next(words for words in ("num_workers", "sharding_filter") if words in str(error))

    def run(rank):
        (by_hand := numbers(4)).apply_sharding(2, rank)
        return [
            outcome(numbers(4)),
            outcome(numbers(4), reading_service=workers()),
            outcome(IterableWrapper("ab"), reading_service=DistributedReadingService()),
            outcome(numbers(4), allow_unsharded=True),
            outcome(IterableWrapper("abc").sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING), num_workers=2),
            outcome(numbers(4), reading_service=workers(worker_init_fn=lambda pipe, _: pipe)),
            outcome(by_hand),
        ]

    assert on_ranks(run) == [["num_workers", "num_workers", "sharding_filter", 4, 3, 4, 2]] * 2


def test_num_workers_sees_a_process_group_that_is_made_after_the_loader(tmp_path):
    loader = DataLoader2(numbers(8), num_workers=0)
    assert len(loader) == 8
    assert on_ranks(lambda rank: (len(loader), list(loader))) == [(4, [0, 2, 4, 6]), (4, [1, 3, 5, 7])]
    with pytest.raises(ValueError, match="not both"):
        DataLoader2(numbers(8), reading_service=workers(), num_workers=2)


def test_a_state_may_be_loaded_before_the_process_group_is_made(tmp_path):
    pipe = TarSamples(write_shards(tmp_path, 2, 7), shuffle=True).map(key_number)
    seen = take(iter(saver := DataLoader2(pipe, num_workers=0)), 4)
    (loader := DataLoader2(pipe, num_workers=0)).load_state_dict(saver.state_dict())
    rests = on_ranks(lambda rank: (list(loader), dist.barrier())[0])
    assert sorted(seen + rests[0] + rests[1]) == sorted(pipe)


def test_a_zip_that_would_pair_samples_at_random_is_refused(tmp_path):
    paths = write_shards(tmp_path, 2, 7)
    shuffled, stored = TarSamples(paths, shuffle=True), TarSamples(paths)
    for pipe in (
        shuffled.zip(stored),
        shuffled.cycle().zip(stored.cycle()),
        IterableWrapper(range(14)).zip(shuffled.map(repr)),
        stored.zip(numbers(14)),
    ):
        with pytest.raises(ValueError, match=r"`zip`.*join"):
            DataLoader2(pipe)
    pairs = list(DataLoader2(stored.map(key_number).zip(TarSamples(paths).map(key_number)), num_workers=2))
    assert len(pairs) == 14 and all(a == b for a, b in pairs)
    assert len(list(DataLoader2(shuffled.zip(stored.shuffle())))) == 14


def test_a_random_split_after_a_shuffle_or_a_sharding_point_is_refused(tmp_path):
    paths, whole = write_shards(tmp_path, 2, 5), IterableWrapper(range(10))
    for source, count in (
        (TarSamples(paths, shuffle=True), 0),
        (TarSamples(paths), 2),
        (whole.shuffle(), 0),
        (dispatched(whole), 2),
    ):
        with pytest.raises(ValueError, match=r"random_split comes after.*after the split"):
            list(DataLoader2(source.random_split({"a": 1, "b": 1}, 0, 10, "a"), num_workers=count))
    parts = whole.random_split({"a": 1, "b": 1}, 0)
    assert sorted(item for part in parts for item in DataLoader2(part.shuffle().sharding_filter(), num_workers=2)) == [
        *whole
    ]


def test_a_mix_whose_weights_cannot_hold_is_refused():
    pipe = SampleMultiplexer({numbers(8).cycle(): 1, numbers(1).cycle(): 1})
    with pytest.raises(ValueError, match="weights cannot hold"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        take(iter(DataLoader2(pipe, num_workers=2)), 200)


def test_a_pipeline_that_is_too_deep_is_refused_with_a_limit_that_works():
    pipe, limit = numbers(4), sys.getrecursionlimit()
    for _ in range(400):
        pipe = pipe.map(abs)
    with pytest.raises(ValueError, match=r"402 stages deep.*setrecursionlimit\(1306\)"):
        DataLoader2(pipe)
    sys.setrecursionlimit(1306 + 100)  # pytest's own frames come on top.
    try:
        assert list(DataLoader2(pipe, num_workers=2)) == [0, 1, 2, 3]
    finally:
        sys.setrecursionlimit(limit)


class Unseeded(IterDataPipe):
    def __iter__(self):
        yield from random.sample(range(30), 30)


def half(item):
    return random.random() < 0.5


@pytest.mark.parametrize(
    "ending", [lambda pipe: pipe, lambda pipe: pipe.cycle(1), lambda pipe: pipe.concat(numbers(0))]
)
def test_random_choices_before_the_sharding_point_are_the_same_everywhere(ending):
    def run(rank, count):
        random.seed(rank)
        pipes = [
            ending(pipe.sharding_filter()).map(augment)
            for pipe in (Unseeded(), IterableWrapper(range(99)).filter(half))
        ]
        return [[list(loader) for _ in range(2)] for loader in (DataLoader2(pipe, num_workers=count) for pipe in pipes)]

    for count in 0, 2:
        (shuffled, kept), (other_shuffled, other_kept) = on_ranks(partial(run, count=count))
        assert sorted(item for item, *_ in shuffled[0] + other_shuffled[0]) == list(range(30))
        assert [item for item, *_ in shuffled[0]] != [item for item, *_ in shuffled[1]]
        items, draws, _, _ = zip(*kept[0], *other_kept[0], strict=True)
        assert len(set(items)) == len(set(draws)) == len(items) > 25
