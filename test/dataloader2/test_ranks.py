"""Uneven ranks, groups of ranks, one rank's state for all, and states that do not agree."""

import threading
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
            DataLoader2(numbers(7), reading_service=ranked(count, uneven=each))
            for each in ("share", "drop", "pad", "keep")
        ]
        return [(len(loader), sum(1 for _ in loader)) for loader in loaders]

    assert on_ranks(run) == [[(3, 3), (3, 3), (4, 4), (4, 4)], [(3, 3), (3, 3), (4, 4), (3, 3)]]


def test_process_groups_divide_the_data_and_other_ranks_need_no_loader():
    def run(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        if rank == 4:
            return None
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        service = ranked(process_group=groups[rank % 2])
        torch.manual_seed(rank)
        with DataLoader2(pipe, reading_service=service, save_graph=True) as loader:
            first = take(iter(loader), 2)
            states = [loader.state_dict()]
        dist.broadcast_object_list(states, rank % 2, groups[rank % 2])
        return len(loader), first + list(DataLoader2.from_state(states[0], service))

    first, its_twin, second, twin, _ = on_ranks(run, 5)
    assert (first, second) == (its_twin, twin)
    assert (first[0], sorted(first[1] + second[1])) == (6, list(range(12)))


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
@pytest.mark.parametrize("uneven", ["share", "drop", "pad"])
def test_any_ranks_state_resumes_all_at_any_step(count, uneven):
    pipe = Rotating(45).shuffle().sharding_filter().map(augment).map(OwnGenerator())

    def run(rank):
        torch.manual_seed(rank)
        with DataLoader2(pipe, reading_service=ranked(count, uneven=uneven), save_graph=True) as loader:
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
        with DataLoader2(pipe, reading_service=ranked(2), save_graph=True) as loader:
            take(items := iter(loader), 450)
            states, rest = [loader.state_dict()], list(items)
        dist.broadcast_object_list(states, 0)
        before = tallied(tmp_path / "decoded")
        dist.barrier()
        is_exact = list(DataLoader2.from_state(states[0], ranked(2), fast_forward=True)) == rest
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


def test_one_rank_stops_at_the_length_and_the_other_runs_out():
    def run(rank):
        with DataLoader2(numbers(8).map(OwnGenerator()), reading_service=ranked(1)) as loader:
            return [len(list(loader) if rank else take(iter(loader), len(loader))), len(list(loader))]

    assert on_ranks(run) == [[4, 4]] * 2


@with_workers
@pytest.mark.parametrize("sizes", [(30,), (30, 2, 0, 9), (1, 1), (5, 40, 41)])
def test_ranks_that_have_run_out_take_items_from_the_others(count, sizes):
    def run(rank):
        with DataLoader2(shards(*sizes).map(torch.tensor), num_workers=count) as loader:
            return [[int(item) for item in loader] for _ in range(2)], loader.stats()["left_over"]

    results, every = on_ranks(run, 3), set(shards(*sizes))
    assert sum(left_over for _, left_over in results) == 2 * (len(every) % 3)
    for epoch in zip(*(epochs for epochs, _ in results), strict=True):
        assert [len(each) for each in epoch] == [len(every) // 3] * 3
        assert len(every & {item for each in epoch for item in each}) == len(every) // 3 * 3


@with_workers
@pytest.mark.parametrize("stop", [2, 9])
def test_one_ranks_state_resumes_all_while_they_share(count, stop):
    def run(rank):
        pipe = shards(30, 4, 2).shuffle(buffer_size=5)
        with DataLoader2(pipe, num_workers=count) as loader:
            take(items := iter(loader), stop)
            states, rest = [loader.state_dict()], list(items)
        dist.broadcast_object_list(states, 2)
        with DataLoader2(pipe, num_workers=count) as loader:
            loader.load_state_dict(states[0])
            return len(rest), list(loader) == rest

    assert on_ranks(run, 3) == [(12 - stop, True)] * 3


@pytest.mark.parametrize("uneven", ["share", "pad"])
def test_an_item_that_cannot_go_to_another_rank_names_the_other_modes(uneven):
    def run(rank):
        with pytest.raises(TypeError, match=r"cannot be pickled.*'drop'.*'keep'"):
            list(DataLoader2(shards(4).map(lock), reading_service=ranked(uneven=uneven)))
        return True

    assert on_ranks(run) == [True, True]


def lock(item):
    return threading.Lock()


@pytest.mark.parametrize("uneven", ["share", "drop", "pad", "keep"])
def test_a_pipeline_that_writes_writes_everything(uneven, tmp_path):
    pipe = shards(7, 2).map(lambda item: (str(tmp_path / str(item)), b"")).save_to_disk("wb")
    on_ranks(lambda rank: list(DataLoader2(pipe, reading_service=ranked(uneven=uneven))))
    assert len(list(tmp_path.iterdir())) == 9


def test_every_mode_works_inside_and_after_inference_mode():
    def run(rank):
        counts = []
        for uneven in "share", "drop", "pad", "keep":
            with DataLoader2(shards(3, 1), reading_service=ranked(uneven=uneven)) as loader:
                with torch.inference_mode():
                    inside = len(list(loader))
                counts.append((inside, len(list(loader))))
        return counts

    assert on_ranks(run) == [[(2, 2), (1, 1), (3, 3), (3, 3)], [(2, 2), (1, 1), (3, 3), (1, 1)]]


def test_under_keep_no_rank_waits_for_one_that_has_stopped():
    def run(rank):
        with DataLoader2(numbers(40), reading_service=ranked(uneven="keep")) as loader:
            total = torch.tensor(len(take(items := iter(loader), 3) if rank else list(loader)))
            dist.all_reduce(total)
            return int(total), rank and next(items)

    assert on_ranks(run) == [(23, 0), (23, 7)]


def test_under_keep_each_rank_goes_on_from_its_own_step():
    def run(rank):
        with DataLoader2(shards(9, 2), reading_service=ranked(uneven="keep")) as loader:
            seen = list(loader) if rank else take(iter(loader), 5)
            dist.all_gather_object(states := [None] * 2, loader.state_dict())
        with DataLoader2(shards(9, 2), reading_service=ranked(uneven="keep")) as loader:
            loader.load_state_dict({**states[0], **states[1]})
            return seen, [list(loader) for _ in range(2 - rank)]

    assert on_ranks(run) == [([0, 1, 2, 3, 4], [[5, 6, 7, 8], [*range(9)]]), ([100, 101], [[100, 101]])]


@pytest.mark.parametrize(("steps", "words"), [((3, None), "on some ranks"), ((3, 4), "different states")])
def test_ranks_that_load_different_states_are_refused(steps, words):
    def run(rank):
        with DataLoader2(numbers(20), num_workers=0) as loader:
            states = [loader.state_dict() for _ in loader]
        with DataLoader2(numbers(20), num_workers=0) as loader:
            if steps[rank] is not None:
                loader.load_state_dict(states[steps[rank]])
            with pytest.raises(ValueError, match=words):
                iter(loader)
        return True

    assert on_ranks(run) == [True, True]
