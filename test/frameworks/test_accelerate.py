"""Accelerate. It keeps global state, so each test runs in forks."""

import functools

import pytest
from torch.utils.data import DataLoader

from support.training import (
    SAMPLES,
    Model,
    assert_sharded,
    barrier,
    in_ranks,
    labelled,
    make_loader,
    numbers,
    our_warnings,
    recipes,
)
from torchdata.datapipes.iter import IterableWrapper


def loaders(page, epoch):
    """The page's own loader, and then others in its place: whether each has a length, and the steps to resume from."""
    yield True, [epoch - 1]
    for source, sized in ("chain", True), ("chain", False), ("samples", True), ("samples", False):
        page.make_loader = functools.partial(make_loader, source=source, sized=sized, then=labelled)
        # From the last, since a resumed run writes the later checkpoints anew.
        yield sized, [epoch + 1, epoch]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_accelerate_recipe(accelerate, shards, ranks):
    page, epoch = recipes(), 8 // ranks

    def run(resume_from=None):
        model = Model()
        page.train_with_accelerate(accelerate.Accelerator(cpu=True), model, shards, 2 * epoch, resume_from)
        barrier()
        return model.seen

    def train():
        runs = []
        with our_warnings() as texts:
            for sized, steps in loaders(page, epoch):
                assert not sized or len(page.make_loader(shards)) == epoch
                runs.append(whole := run())
                for step in steps:
                    assert run(f"saved/checkpoint-{step}") == whole[step:], (len(runs), step)
        assert not texts
        return runs

    for runs in zip(*in_ranks(ranks, train), strict=True):
        assert_sharded(runs, 2)


def read(loader):
    return [number for batch in loader for number in batch.tolist()]


def refusal(loader):
    """The text of the error that comes in place of the first batch, each time that it is asked for."""
    for _ in range(2):
        with pytest.raises(RuntimeError, match="DataLoader2") as caught:
            next(iter(loader))
    return str(caught.value)


def unsharded():
    return IterableWrapper(range(SAMPLES)).map_or_skip(abs)


@pytest.mark.parametrize("source", ["chain", "samples"])
def test_a_prepared_torch_loader_is_right_or_refused_on_every_rank(accelerate, shards, source):
    def prepared(pipe, workers=0, **options):
        options = accelerate.DataLoaderConfiguration(**options)
        return accelerate.Accelerator(cpu=True, dataloader_config=options).prepare(
            DataLoader(pipe, 2, num_workers=workers)
        )

    def train():
        in_order = functools.partial(numbers, shards, source, shuffle=False)
        assert "sharded twice" in refusal(prepared(in_order()))
        assert "sharded twice" in refusal(prepared(in_order(), 1))
        assert "no sharding point" in refusal(prepared(unsharded(), 2))
        assert "one shuffle seed" in refusal(prepared(numbers(shards, source), dispatch_batches=False))
        assert "all of this pipe's samples" in refusal(prepared(in_order(), 2, dispatch_batches=False))
        with pytest.raises(RuntimeError, match="sharded twice"):
            read(prepared(in_order(), use_stateful_dataloader=True))
        loaders = prepared(unsharded(), use_stateful_dataloader=True), prepared(in_order(), dispatch_batches=False)
        return [read(loader) for loader in (prepared(unsharded()), *loaders)]

    for first, second in zip(*in_ranks(2, train), strict=True):
        assert sorted(first + second) == list(range(SAMPLES))


def test_skipping_batches(accelerate, shards):
    def train():
        prepare = accelerate.Accelerator(cpu=True).prepare
        loader = prepare(DataLoader(numbers(shards, "chain", shuffle=False), 2))
        assert read(accelerate.skip_first_batches(loader, 3)) == read(loader)[6:]
        loader = prepare(DataLoader(numbers(shards, "chain"), 2))
        assert sorted(read(loader)) == list(range(SAMPLES))
        return refusal(accelerate.skip_first_batches(loader, 3))

    assert "skipping 3 batches" in in_ranks(1, train)[0]
