"""Uneven ranks, groups of ranks, one rank's state for all, and set-ups that are reported."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

from support.loaders import Rotating, augment, numbers, take, tallied, tally, workers
from support.ranks import on_ranks
from torchdata.dataloader2 import DataLoader2, DistributedReadingService, SequentialReadingService
from torchdata.datapipes.iter import IterableWrapper

with_workers = pytest.mark.parametrize("count", [0, 2])


def ranked(count=0, **options):
    return SequentialReadingService(DistributedReadingService(60, **options), *[workers(count)] * bool(count))


def shards(*sizes):
    return IterableWrapper([range(100 * n, 100 * n + size) for n, size in enumerate(sizes)]).sharding_filter().flatmap()


def told(function):
    """What `function` returns, and the warnings that it gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return function(), [str(warning.message) for warning in caught if warning.category is UserWarning]


def two_epochs(pipe, service):
    with DataLoader2(pipe, reading_service=service) as loader:
        return [list(loader), list(loader)]


@with_workers
def test_keep_and_pad_see_every_sample(count):
    def run(rank):
        return [told(partial(two_epochs, shards(3), ranked(count, uneven=each))) for each in ("keep", "pad")]

    items = [[0, 1, 2]] * 2
    assert on_ranks(run) == [[(items, []), (items, [])], [([[], []], []), (items, [])]]


@with_workers
def test_each_rule_has_its_length(count):
    def run(rank):
        loaders = [
            DataLoader2(numbers(7), reading_service=ranked(count, uneven=each)) for each in ("drop", "pad", "keep")
        ]
        return [(len(loader), sum(1 for _ in loader)) for loader in loaders]

    assert on_ranks(run) == [[(3, 3), (4, 4), (4, 4)], [(3, 3), (4, 4), (3, 3)]]


@pytest.mark.parametrize(
    ("sizes", "words"), [((5,), "1 of its items"), ((100, 60), "4 of its items"), ((100, 98), None)]
)
def test_dropping_more_than_a_few_percent_is_reported_once(sizes, words):
    (_, first), (_, second) = on_ranks(
        lambda rank: told(partial(two_epochs, shards(*sizes).map(OwnGenerator()), ranked()))
    )
    assert [words in each and "uneven='keep'" in each for each in first] == [True] * bool(words)
    assert not second


@pytest.mark.parametrize(
    ("pipe", "service", "words"),
    [
        (numbers(4), None, "DistributedReadingService"),
        (numbers(4), workers(), "DistributedReadingService"),
        (IterableWrapper("ab"), ranked(), "sharding_filter"),
        (numbers(4), ranked(2), None),
    ],
)
def test_ranks_that_all_read_the_same_data_are_told_once(pipe, service, words):
    for _, messages in on_ranks(lambda rank: told(partial(two_epochs, pipe, service))):
        assert ["each rank yields all" in each and words in each for each in messages] == [True] * bool(words)


def test_process_groups_divide_the_data_and_other_ranks_need_no_loader():
    def run(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        if rank == 4:
            return None
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        service = ranked(process_group=groups[rank % 2])
        _, messages = told(partial(two_epochs, pipe, service))
        with DataLoader2(pipe, reading_service=service) as loader:
            loader.seed(1)
            first = take(iter(loader), 2)
            states = [loader.state_dict()]
        dist.broadcast_object_list(states, rank % 2, groups[rank % 2])
        return len(loader), first + list(DataLoader2.from_state(states[0], service)), "loader.seed" in messages[0]

    first, its_twin, second, twin, _ = on_ranks(run, 5)
    assert (first, second) == (its_twin, twin)
    assert (first[0], sorted(first[1] + second[1]), first[2]) == (6, list(range(12)), True)


@pytest.mark.parametrize(("options", "error"), [({"uneven": "cut"}, ValueError), ({"process_group": 3}, TypeError)])
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        DistributedReadingService(**options)


class OwnGenerator:
    def __init__(self):
        self.total = 0

    def __call__(self, item):
        self.total += len(repr(item))
        return item, self.total


@with_workers
@pytest.mark.parametrize("uneven", ["drop", "pad"])
def test_any_ranks_state_resumes_all_at_any_step(count, uneven):
    pipe = Rotating(45).shuffle().sharding_filter().map(augment).map(OwnGenerator())

    def run(rank):
        torch.manual_seed(rank)
        with DataLoader2(pipe, reading_service=ranked(count, uneven=uneven)) as loader:
            loader.seed(1)
            items, states = [], []
            for _ in range(2):
                for item in loader:
                    items.append(item)
                    states.append((len(items), loader.state_dict()))
                states.append((len(items), loader.state_dict()))
        dist.broadcast_object_list(states, 0)
        # Without workers, the generators after an epoch are the training loop's to restore.
        for done, state in (states[stop] for stop in (0, 19, 20, *[len(states) // 2 - 1] * bool(count), 30)):
            with DataLoader2.from_state(state, ranked(count, uneven=uneven)) as loader:
                rest = list(loader)
                assert rest and rest == items[done : done + len(rest)], done
                assert done + len(rest) in (len(items) // 2, len(items))
        return True

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert on_ranks(run) == [True, True]


def test_the_other_ranks_do_not_decode_everything_again(tmp_path):
    def run(rank):
        pipe = numbers(1000).shuffle(buffer_size=9).map(partial(tally, tmp_path / "decoded")).map(augment)
        with DataLoader2(pipe, reading_service=ranked(2)) as loader:
            take(items := iter(loader), 450)
            states, rest = [loader.state_dict()], list(items)
        dist.broadcast_object_list(states, 0)
        before = tallied(tmp_path / "decoded")
        dist.barrier()
        is_exact = list(DataLoader2.from_state(states[0], ranked(2))) == rest
        dist.barrier()
        return is_exact, tallied(tmp_path / "decoded") - before <= 100 + 90

    assert on_ranks(run) == [(True, True)] * 2


def test_caches_that_fill_on_one_rank_only_lose_no_shard():
    pipe = IterableWrapper(range(5)).shuffle().sharding_filter().flatmap(padded).in_memory_cache(1)

    def run(rank):
        with DataLoader2(pipe, reading_service=ranked(uneven="keep")) as loader:
            return told(lambda: [{shard for shard, _ in loader} for _ in range(5)])[0]

    assert [first | second for first, second in zip(*on_ranks(run), strict=True)] == [set(range(5))] * 5


def padded(shard):
    return [(shard, bytes([index]) * 20_000) for index in range(20)]


def test_counting_what_is_dropped_changes_no_later_epoch():
    def run(rank):
        first, second = told(partial(two_epochs, shards(100, 60).map(OwnGenerator()), ranked()))[0]
        return second[0][1] - first[-1][1]

    # Rank 0 had read one more item, "60", before the vote.
    assert on_ranks(run) == [2 + 1, 3]


def test_one_rank_stops_at_the_length_and_the_other_runs_out():
    def run(rank):
        with DataLoader2(numbers(8).map(OwnGenerator()), reading_service=ranked(1)) as loader:
            return [len(list(loader) if rank else take(iter(loader), len(loader))), len(list(loader))]

    assert on_ranks(run) == [[4, 4]] * 2
