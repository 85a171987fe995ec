import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from support.loaders import Rotating, augment, dispatched, numbers, take, until_error, workers
from support.ranks import on_ranks
from torchdata.dataloader2 import DataLoader2, DistributedReadingService, SequentialReadingService
from torchdata.dataloader2.random import dist_share_seed
from torchdata.datapipes.iter import IterableWrapper

SERVICES = {
    "ranks": DistributedReadingService(60),
    "ranks and workers": SequentialReadingService(DistributedReadingService(60), workers()),
}
every_service = pytest.mark.parametrize("service", SERVICES.values(), ids=list(SERVICES))


def shuffled(count):
    return IterableWrapper(range(count)).shuffle()


PIPES = {
    "one point": shuffled(24).sharding_filter().shuffle(),
    "two points": shuffled(24)
    .sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
    .sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING),
    "dispatched": dispatched(shuffled(24).sharding_filter()),
}


@every_service
@pytest.mark.parametrize("name", PIPES)
def test_each_sample_once_and_rank_0s_seed_fixes_all_epochs(name, service):
    def run(rank):
        runs = []
        for seed in None, 3 + rank, 3:
            torch.manual_seed(rank)
            with DataLoader2(PIPES[name], reading_service=service) as loader:
                if seed is not None:
                    loader.seed(seed)
                runs.append([tuple(loader) for _ in range(2)])
        return runs

    results = on_ranks(run)
    assert all(runs[1] == runs[2] and len({*runs[0], *runs[1]}) == 4 for runs in results)
    for first, second in zip(*results, strict=True):
        assert all(sorted(left + right) == list(range(24)) for left, right in zip(first, second, strict=True))


@every_service
def test_uneven_ranks_stop_together_and_len_knows_it(service):
    def run(rank):
        with DataLoader2(numbers(14).batch(2), reading_service=service) as loader:
            return [len(loader), *(len([dist.all_reduce(torch.ones(1)) for _ in loader]) for _ in range(2))]

    assert on_ranks(run, 3) == [[2, 2, 2]] * 3


@every_service
def test_when_one_rank_leaves_an_epoch_early_the_others_end_it(service):
    def run(rank):
        with DataLoader2(numbers(40), reading_service=service) as loader:
            first = take(iter(loader), 3) if rank else list(loader)
            take(iter(loader), 2)
            return len(first), len(list(loader))

    assert on_ranks(run) == [(3, 20), (3, 20)]


@every_service
def test_a_dead_rank_is_an_error_on_the_others(service):
    def run(rank):
        with DataLoader2(numbers(1000), reading_service=service) as loader:
            return str(until_error(rank and item > 20 and os.kill(os.getpid(), signal.SIGKILL) for item in loader)[1])

    survivor, dead = on_ranks(run)
    assert "another rank has died" in survivor
    assert dead is None


@every_service
def test_an_exception_on_one_rank_ends_the_epoch_on_all(service, tmp_path):
    def fail_once(item):
        if item == 11 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyError(item)
        return item

    def run(rank):
        with DataLoader2(numbers(20).map(fail_once), reading_service=service) as loader:
            taken, error = until_error(loader)
            return len(taken), type(error), "failed on rank 1" in str(error), len(list(loader))

    assert on_ranks(run) == [(5, RuntimeError, True, 10), (5, KeyError, False, 10)]


@pytest.mark.parametrize("hook", ["worker_init_fn", "worker_reset_fn"])
def test_a_rank_that_cannot_start_its_epoch(hook, tmp_path):
    def fail_once(pipe, *_):
        if dist.get_rank() == 1 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyError
        return pipe

    def run(rank):
        service = SequentialReadingService(DistributedReadingService(30), workers(1, **{hook: fail_once}))
        with DataLoader2(numbers(20), reading_service=service) as loader:
            error = until_error(item for _ in [1] for item in loader)[1]
            return "failed on rank 1" in str(error), len(list(loader))

    assert on_ranks(run) == [(True, 10), (False, 10)]


def test_a_stalled_rank_times_out():
    def run(rank):
        pipe = IterableWrapper([0, 60 * rank]).map(time.sleep).fullsync(timeout=6)
        return str(until_error(pipe)[1])

    waiting, stalled = on_ranks(run)
    assert "rank 1 got no item within 6 seconds" in stalled
    assert "fullsync" in waiting


def test_dist_share_seed():
    assert (
        on_ranks(lambda rank: [dist_share_seed(seed * (1 - rank)) for seed in (5, 2**64 - 1)]) == [[5, 2**64 - 1]] * 2
    )


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        iter(DataLoader2(numbers(1), reading_service=DistributedReadingService()))
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(numbers(1).fullsync())


@every_service
@pytest.mark.parametrize("seed", [None, 3])
def test_each_rank_resumes(service, seed):
    def run(rank):
        torch.manual_seed(rank)
        with DataLoader2(
            Rotating(25).shuffle().sharding_filter().shuffle().map(augment), reading_service=service, save_graph=True
        ) as loader:
            if seed is not None:
                loader.seed(seed)
            stream = ((item, loader.state_dict(), torch.get_rng_state()) for _ in range(3) for item in loader)
            items, states, torch_states = zip(*stream, strict=True)
        for stop in 0, 6, 11, 16:
            torch.set_rng_state(torch_states[stop])
            with DataLoader2.from_state(states[stop], service) as loader:
                assert [*loader, *loader] == list(items[stop + 1 : 24 if stop < 11 else 36])
        return len(items)

    assert on_ranks(run) == [36, 36]


def saved_on_two_ranks():
    def run(rank):
        torch.manual_seed(rank)
        with DataLoader2(
            shuffled(24).sharding_filter(), reading_service=SERVICES["ranks and workers"], save_graph=True
        ) as loader:
            items = iter(loader)
            return take(items, 5), loader.state_dict(), list(items)

    return on_ranks(run)


def test_a_state_of_another_rank_or_of_all_resumes_this_one():
    saved = saved_on_two_ranks()

    def run(rank):
        states = saved[1 - rank][1], {**saved[0][1], **saved[1][1]}
        return [list(DataLoader2.from_state(state, SERVICES["ranks and workers"])) for state in states]

    assert on_ranks(run) == [[rest] * 2 for _, _, rest in saved]


def test_an_epoch_restarts_on_another_number_of_ranks():
    (first, _, _), (second, state, _) = saved_on_two_ranks()

    def run(rank):
        with pytest.raises(ValueError, match="saved by 2 ranks, and this job has 3"):
            DataLoader2.from_state(state, SERVICES["ranks"])
        return list(DataLoader2.from_state(state, SERVICES["ranks"], restart_epoch=True))

    shares = on_ranks(run, 3)
    assert sorted(item for share in shares for item in share) == list(range(24))
    # The same shuffle, divided in another way.
    assert [share[0] for share in shares] == [*first[:2], second[0]]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no `torch.distributed.checkpoint.save`")
def test_through_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint

    def new_loader(rank):
        # Even the graphs differ.
        pipe = IterableWrapper(range(100 * rank, 100 * rank + 24)).sharding_filter().shuffle().map(augment)
        return DataLoader2(pipe, reading_service=SERVICES["ranks and workers"])

    def run(rank):
        with new_loader(rank) as loader:
            items = iter(loader)
            take(items, 5)
            checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
            rest = list(items)
        with new_loader(rank) as loader:
            checkpoint.load({"loader": loader}, checkpoint_id=tmp_path)
            return list(loader) == rest, len(rest)

    assert on_ranks(run) == [(True, 7)] * 2
