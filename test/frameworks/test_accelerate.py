"""Accelerate and transformers' Trainer. Both keep global state, so each test runs in forks."""

import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from support.training import SAMPLES, assert_sharded, in_ranks, make_loader, numbers, our_warnings, recipes
from torchdata.datapipes.iter import IterableWrapper


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": self.weight.sum()}


def labelled(labels):
    return {"labels": labels}


def barrier():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


@pytest.fixture
def accelerate():
    if not hasattr(torch.cpu, "device_count"):
        pytest.skip("Accelerate cannot run several ranks on the CPU with this torch")
    return pytest.importorskip("accelerate")


@pytest.fixture
def transformers(accelerate):
    module = pytest.importorskip("transformers")
    if not module.is_torch_available():
        pytest.skip("transformers does not take this torch")
    # Its import is lazy, and the forks would each pay for it.
    assert module.Trainer
    return module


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


QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}


@pytest.mark.parametrize(("ranks", "accumulated"), [(1, 2), (2, 1)])
def test_the_trainer_recipe(transformers, shards, ranks, accumulated):
    page = recipes()

    def run(resume_from, sized):
        model, options = Model(), {} if sized else {"max_steps": 8}
        page.train_with_transformers(
            model, shards, resume_from, gradient_accumulation_steps=accumulated, **QUIET, **options
        )
        barrier()
        return model.seen

    def train():
        runs = []
        with our_warnings() as texts:
            for sized, steps in itertools.islice(loaders(page, 4), 3):
                runs.append(whole := run(None, sized))
                for step in steps:
                    assert run(f"saved/checkpoint-{step}", sized) == whole[step * accumulated :], (len(runs), step)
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


def test_a_trainer_with_the_bare_pipe_is_refused(transformers, shards):
    def train():
        model = Model()
        args = transformers.TrainingArguments("saved", max_steps=4, save_strategy="no", **QUIET)
        with pytest.raises(RuntimeError, match="sharded twice"):
            transformers.Trainer(model, args, train_dataset=numbers(shards, "chain").map(labelled)).train()
        return model.seen

    assert in_ranks(2, train) == [[], []]
