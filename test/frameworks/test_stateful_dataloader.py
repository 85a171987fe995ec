"""torchdata's own StatefulDataLoader over our pipes."""

import copy
import pickle

import pytest
import torch

from support.training import SAMPLES, assert_sharded, in_ranks, numbers
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
# The `__del__` of its iterator fails if the iterator's constructor has raised.
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:Exception ignored in.*_Stateful")


def epochs(shards, source, workers, saved=None):
    """Each batch of two epochs with its state. The order is fixed by `set_epoch`, or else by the generator."""
    pipe, generator, steps = numbers(shards, source), torch.Generator(), []
    loader = StatefulDataLoader(pipe, batch_size=2, num_workers=workers, generator=generator)
    first, state = saved or (0, {})
    loader.load_state_dict(state)
    for epoch in range(first, 2):
        (pipe.datapipe.set_epoch if source == "samples" else generator.manual_seed)(epoch)
        steps += [(batch.tolist(), (epoch, copy.deepcopy(loader.state_dict()))) for batch in loader]
    return steps


@pytest.mark.parametrize(("source", "ranks", "workers"), [("chain", 1, 0), ("chain", 2, 0), ("samples", 1, 2)])
def test_a_fixed_order_resumes(shards, source, ranks, workers):
    def train():
        batches, states = zip(*epochs(shards, source, workers), strict=True)
        for step in 3, 8 // ranks + 1:
            assert tuple(batch for batch, _ in epochs(shards, source, workers, states[step - 1])) == batches[step:]
        return batches

    assert_sharded(in_ranks(ranks, train), 2)


def resumed(make, steps):
    """A loader that has loaded the state from after `steps` items, and the items that were left then."""
    first, second = make(), make()
    items = iter(first)
    for _ in range(steps):
        next(items)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    return second, list(items)


def seed_something_else(worker_id):
    torch.manual_seed(worker_id)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_init_fn": seed_something_else}])
@pytest.mark.parametrize("source", ["chain", "samples"])
def test_a_resume_under_a_new_seed_is_refused(shards, source, options):
    # The saved epoch's seed is the generator's first draw, and the resumed one's is not.
    torch.manual_seed(0)
    loader, _ = resumed(lambda: StatefulDataLoader(numbers(shards, source), None, **options), 5)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"under a new seed.*DataLoader2"):
            iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_that_needs_no_seed(shards, workers):
    loader, rest = resumed(lambda: StatefulDataLoader(numbers(shards, "chain", False), None, num_workers=workers), 5)
    assert list(loader) == rest
    loader, _ = resumed(lambda: StatefulDataLoader(numbers(shards, "chain"), None, num_workers=workers), 0)
    assert sorted(loader) == list(range(SAMPLES))


def test_workers_and_ranks_without_a_sharding_point_are_refused():
    def read(workers=0):
        with pytest.raises(RuntimeError, match="2 workers or ranks would each yield all"):
            iter(StatefulDataLoader(IterableWrapper(range(4)).map_or_skip(abs), num_workers=workers))

    read(2)
    in_ranks(2, read)


class PicklesItsInput(IterDataPipe):
    def __init__(self, sources):
        self.sources = sources

    def __iter__(self):
        yield from self.sources[0]

    def __getstate__(self):
        return {"sources": pickle.dumps(self.sources)}


def test_the_check_finds_a_shuffle_inside_a_pipe_that_pickles_its_input():
    def make():
        return StatefulDataLoader(PicklesItsInput([IterableWrapper(range(20)).shuffle()]).map_or_skip(abs), None)

    with pytest.raises(RuntimeError, match="under a new seed"):
        iter(resumed(make, 5)[0])
