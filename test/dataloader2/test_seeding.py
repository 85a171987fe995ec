import json
import random
import sys
from contextlib import ExitStack

import numpy
import pytest
import torch

from support.loaders import augment, dispatched, workers
from support.programs import started
from torchdata.dataloader2 import DataLoader2, InProcessReadingService
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes import _generators as global_state
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer, ShardingFilter

SERVICES = {"none": None, "in process": InProcessReadingService(), "workers": workers()}
every_service = pytest.mark.parametrize("service", SERVICES.values(), ids=list(SERVICES))


def first_epochs(folder, ranks, path=()):
    folder.mkdir()
    commands = [[(folder / "store").as_uri(), rank] for rank in range(ranks)] or [[]]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started([sys.executable, "-m", "support.seeded_epochs", *own], path=path, cwd=folder))
            for own in commands
        ]
        outputs = [process.communicate(timeout=100) for process in processes]
    assert all(stdout for stdout, _ in outputs), outputs
    return [json.loads(stdout.splitlines()[-1]) for stdout, _ in outputs]


@pytest.mark.parametrize("ranks", [0, 2])
def test_the_first_seeded_epoch_is_that_of_torchdata_0_9(ranks, old_torchdata, tmp_path):
    ours = first_epochs(tmp_path / "ours", ranks)
    assert len(ours[0]) > 10
    assert ours == first_epochs(tmp_path / "old", ranks, [old_torchdata])


def test_known_values_of_the_seed_generator():
    generator = SeedGenerator(123)
    assert [generator.generate_shared_seed() for _ in range(2)] == [9025247384375923790, 16000952678483384606]
    assert generator.generate_seed() == 9025247384375923790
    assert generator.spawn(1).generate_seed() == 13444131963280986346


def test_bad_seeds():
    for refuse in SeedGenerator, DataLoader2(None).seed:
        with pytest.raises(ValueError, match="uint64"):
            refuse(2**64)
    with pytest.raises(ValueError, match="worker_id"):
        SeedGenerator(0).spawn(-1)


def epochs(pipe, service, seed=None):
    with DataLoader2(pipe, reading_service=service) as loader:
        if seed is not None:
            loader.seed(seed)
        return [tuple(loader) for _ in range(3)]


PIPES = {
    "before sharding": IterableWrapper(range(40)).shuffle().sharding_filter(),
    "after sharding": IterableWrapper(range(40)).sharding_filter().shuffle(),
    "dispatched": dispatched(IterableWrapper(range(40)).shuffle()),
    "multiplexer": SampleMultiplexer(
        {IterableWrapper(range(20)): 1, IterableWrapper(range(20, 40)): 1}
    ).sharding_filter(),
}


@every_service
@pytest.mark.parametrize("name", PIPES)
def test_epochs_differ_and_one_seed_fixes_them_all(name, service):
    seeded = epochs(PIPES[name], service, 5)
    assert seeded == epochs(PIPES[name], service, 5)
    torch.manual_seed(0)
    unseeded = epochs(PIPES[name], service)
    torch.manual_seed(0)
    assert unseeded == epochs(PIPES[name], service)
    orders = {*seeded, *unseeded, *epochs(PIPES[name], service, 6)}
    assert len(orders) == 9
    assert all(sorted(order) == list(range(40)) for order in orders)


def test_global_generators_differ_between_workers_and_epochs():
    values = [draw for epoch in epochs(PIPES["after sharding"].map(augment), workers(), 5) for _, *draw in epoch]
    assert all(len(set(column)) == 120 for column in zip(*values, strict=True))


@every_service
def test_an_unseeded_epoch_takes_one_draw_and_nothing_else_takes_any(service):
    torch.manual_seed(0)
    before = global_state.capture()
    with DataLoader2(PIPES["before sharding"].shuffle(), reading_service=service) as loader:
        assert global_state.capture() == before
        list(loader)
        after_one = global_state.capture()
        loader.seed(1)
        list(loader)
        assert global_state.capture() == after_one
    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()
    assert global_state.capture() == after_one


def test_without_a_service_or_a_seed_a_pipes_own_seed_holds():
    assert list(DataLoader2(IterableWrapper(range(20)).shuffle().set_seed(3))) == list(
        IterableWrapper(range(20)).shuffle().set_seed(3)
    )


class OwnFilter(ShardingFilter):
    pass


def test_a_subclass_of_sharding_filter_gets_one_shuffle_for_all_workers():
    assert sorted(epochs(OwnFilter(IterableWrapper(range(40)).shuffle()), workers())[0]) == list(range(40))


def test_global_state_sees_each_kind_of_draw_and_restores_it():
    # Normal values are made in pairs, so each second draw only takes the spare one.
    normals = [numpy.random.normal, lambda: random.gauss(0, 1)] * 2
    for draw in random.random, *normals, lambda: torch.rand(1).item():
        before, drawn = global_state.capture(), global_state.watch()
        assert drawn() == {}
        value = draw()
        assert len(drawn()) == 1
        assert drawn() == global_state.changed(global_state.capture(), before)
        global_state.restore(before)
        assert draw() == value


@pytest.mark.skipif(not hasattr(numpy.random, "set_bit_generator"), reason="numpy is too old")
@pytest.mark.parametrize("kind", [numpy.random.MT19937, numpy.random.PCG64])
def test_global_state_follows_another_bit_generator(kind):
    first = numpy.random.get_bit_generator()
    global_state.capture()
    numpy.random.set_bit_generator(kind(0))
    try:
        before, drawn = global_state.capture(), global_state.watch()
        value = numpy.random.rand()
        assert list(drawn()) == ["numpy"]
        global_state.restore(before)
        assert numpy.random.rand() == value
    finally:
        numpy.random.set_bit_generator(first)


@pytest.mark.parametrize(
    "pipe",
    [
        IterableWrapper(range(40)).shuffle().sharding_filter().cycle(3),
        IterableWrapper(range(40)).shuffle().cycle(3).sharding_filter(),
        IterableWrapper(range(40)).sharding_filter().shuffle().cycle(3),
        IterableWrapper(range(40)).shuffle().sharding_filter().shuffle().cycle(3),
    ],
)
def test_each_cycle_has_each_item_once_in_a_new_order(pipe):
    cycles = [epoch[start : start + 40] for epoch in epochs(pipe, workers(), 1) for start in (0, 40, 80)]
    assert all(sorted(each) == list(range(40)) for each in cycles)
    assert len(set(cycles)) == 9
