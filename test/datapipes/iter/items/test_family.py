"""What holds for all in-memory pipes."""

import pickle
import random

import numpy
import pytest
import torch

from support.cases import items, maps
from support.cases.items import negated, numbers
from support.sources import Counting
from torchdata.datapipes.iter import IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper
from torchdata.datapipes.utils.traverse import traverse_dps

every_pipe = pytest.mark.parametrize("case", items.CASES + maps.CASES, ids=lambda case: case.name)


@every_pipe
def test_construction_draws_from_no_global_generator(case, request):
    def states():
        return pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    case.build(request)
    assert states() == before


@every_pipe
def test_no_attribute_hides_a_functional_form(case, request):
    pending = [traverse_dps(case.build(request))]
    while pending:
        for pipe, inputs in pending.pop().values():
            assert not vars(pipe).keys() & IterDataPipe.functions.keys()
            pending.append(inputs)


def stop(*_):
    raise StopIteration


async def stop_later(_):
    raise StopIteration


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().flatmap(stop),
        lambda: numbers().shuffled_flatmap(stop),
        lambda: numbers().map_batches(stop, 2),
        lambda: numbers().threadpool_map(stop),
        lambda: numbers().async_map_batches(stop_later, 2),
        lambda: numbers().max_token_bucketize(5, stop),
        lambda: numbers().bucketbatch(2, sort_key=stop),
        lambda: numbers().zip_with_iter(numbers(), abs, stop),
        lambda: numbers().zip_with_map(SequenceWrapper("a"), stop),
        lambda: numbers().to_map_datapipe(stop),
    ],
)
def test_stop_iteration_in_a_users_function_does_not_pass_for_the_end(build):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(build())


@pytest.mark.parametrize(
    "build",
    [
        lambda source: source.threadpool_map(abs),
        lambda source: source.async_map_batches(negated, 2),
        lambda source: source.enumerate(),
        lambda source: source.repeat(2),
        lambda source: source.cycle(2),
        lambda source: source.round_robin_demux(2)[0],
        lambda source: numbers().zip_longest(source),
        lambda source: numbers().mux_longest(source),
        lambda source: SampleMultiplexer({source: 1}),
    ],
)
def test_unknown_length_names_the_source_without_one(build):
    with pytest.raises(TypeError, match=r"'Counting'.*instance doesn't have valid length$"):
        len(build(Counting()))
