import pickle

import pytest
import torch

from support.cases.items import numbers
from torchdata.datapipes.iter import SampleMultiplexer

shufflers = pytest.mark.parametrize(
    "build", [lambda: numbers(40).batch(20).in_batch_shuffle(), lambda: numbers(12).shuffled_flatmap(range)]
)


@shufflers
def test_a_seed_is_pending_for_one_pass(build):
    pipe = build()
    assert pipe._seed is None
    assert pipe.set_seed(0) is pipe
    assert pipe._seed == 0
    copied = pickle.loads(pickle.dumps(pipe))
    first = list(pipe)
    assert pipe._seed is None
    assert list(pipe) != first
    assert list(pipe.set_seed(0)) == list(copied) == first


@shufflers
def test_an_unseeded_pass_follows_torch(build):
    def order(seed):
        torch.manual_seed(seed)
        return list(build())

    assert order(1) == order(1) != order(2)


@shufflers
def test_a_pipe_that_is_switched_off_draws_nothing(build):
    pipe = build().set_shuffle(False)
    before = torch.get_rng_state()
    assert list(pipe) == list(pipe)
    assert torch.equal(torch.get_rng_state(), before)


def mixer(seed=None):
    return SampleMultiplexer({numbers(40): 1, numbers(40).map(str): 1}, seed)


def test_an_unseeded_mixer_takes_the_seed_on_offer():
    def order(seed):
        pipe = mixer()
        pipe._offer_seed(lambda: seed)
        return list(pipe)

    assert order(1) == order(1) != order(2)
    assert not hasattr(mixer(), "set_seed")


def test_a_seeded_mixer_does_not_draw_the_seed_on_offer():
    pipe = mixer(0)
    pipe._offer_seed(lambda: pytest.fail("drew a seed"))
    assert list(pipe) == list(mixer(0))


def test_what_a_mixer_carries_decides_its_next_pass():
    pipe, fresh = mixer(0), mixer(0)
    first = list(pipe)
    for name in pipe._carried:
        setattr(fresh, name, pickle.loads(pickle.dumps(getattr(pipe, name))))
    assert list(fresh) == list(pipe) != first


def test_a_mixer_drains_sources_of_any_weight():
    assert len(list(SampleMultiplexer({numbers(): 1, numbers(): 1e-20, numbers(): 1e-20}))) == 18
