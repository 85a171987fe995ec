"""torchdata's own StatefulDataLoader over our pipes."""

import copy
import warnings

import pytest
import torch

from support.training import assert_sharded, in_ranks, numbers, our_warnings, recipes

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (1, 2)])
@pytest.mark.parametrize("source", ["chain", "samples"])
def test_the_recipe(shards, source, ranks, workers):
    def run(saved=None):
        steps = recipes().epochs_with_stateful_loader(numbers(shards, source), 2, saved, workers)
        return [(batch.tolist(), copy.deepcopy(state)) for batch, state in steps]

    def train():
        with our_warnings() as texts:
            batches, states = zip(*run(), strict=True)
            for step in 3, 8 // ranks, 8 // ranks + 1:
                assert tuple(batch for batch, _ in run(states[step - 1])) == batches[step:], step
        assert not texts
        return batches

    assert_sharded(in_ranks(ranks, train), 2)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("source", ["chain", "samples"])
def test_a_resume_under_a_new_seed_is_reported(shards, source, shuffle):
    torch.manual_seed(0)
    torch.rand(1)
    first, second = (StatefulDataLoader(numbers(shards, source, shuffle=shuffle), None) for _ in range(2))
    items = iter(first)
    for _ in range(5):
        next(items)
    second.load_state_dict(first.state_dict())
    with our_warnings() as texts:
        is_exact = list(second) == list(items)
    assert (is_exact, len(texts)) == (not shuffle, shuffle)
    assert all("under a new seed" in text for text in texts)


def with_worker(shards, method):
    return StatefulDataLoader(numbers(shards, "chain"), None, num_workers=1, multiprocessing_context=method)


def test_a_resume_with_spawned_workers_is_reported(shards):
    first, second = with_worker(shards, "fork"), with_worker(shards, "spawn")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="under a new seed"):
        next(iter(second))


def test_a_resume_with_forked_workers_is_reported(shards):
    torch.manual_seed(0)
    first, second, third = (with_worker(shards, "fork") for _ in range(3))
    items = iter(first)
    next(items)
    state = first.state_dict()
    second.load_state_dict(copy.deepcopy(state))
    assert list(second) != list(items)
    third.load_state_dict(state)
    with warnings.catch_warnings():
        # The worker inherits the filter, and so its warning comes back as an error.
        warnings.filterwarnings("error", ".*under a new seed")
        with pytest.raises(UserWarning, match="under a new seed"):
            list(third)
