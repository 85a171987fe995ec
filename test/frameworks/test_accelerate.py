"""Accelerate and transformers' Trainer. Both keep global state, so each test runs in forks."""

import functools
import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from support.training import SAMPLES, assert_sharded, in_ranks, make_loader, numbers, our_warnings, recipes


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
    with our_warnings() as texts:
        seen = [number for batch in loader for number in batch.tolist()]
    return seen, texts


@pytest.mark.parametrize("source", ["chain", "samples"])
def test_a_prepared_torch_loader_is_reported_where_it_goes_wrong(accelerate, shards, source):
    def train():
        torch.manual_seed(torch.distributed.get_rank())
        prepare = accelerate.Accelerator(cpu=True).prepare
        dispatched = read(prepare(DataLoader(numbers(shards, source), 2)))
        options = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        prepare = accelerate.Accelerator(cpu=True, dataloader_config=options).prepare
        sliced = read(prepare(DataLoader(numbers(shards, source), 2)))
        in_order = read(prepare(DataLoader(numbers(shards, source, shuffle=False), 2)))
        loader = prepare(DataLoader(numbers(shards, source, shuffle=False), 2, num_workers=2, worker_init_fn=strict))
        with pytest.raises(UserWarning, match="each repeats the others' data"):
            list(loader)
        return dispatched, sliced, in_order

    dispatched, sliced, in_order = (
        (len(set(first[0] + second[0])), " ".join(first[1])) for first, second in zip(*in_ranks(2, train), strict=True)
    )
    assert dispatched[0] == SAMPLES // 2
    assert dispatched[1].count("sharded twice") == 1
    assert sliced[0] < SAMPLES
    assert sliced[1].count("one shuffle seed") == 1
    assert in_order == (SAMPLES, "")


def strict(_):
    warnings.simplefilter("error", UserWarning)


def test_skipping_batches(accelerate, shards):
    def train():
        torch.manual_seed(0)
        prepare = accelerate.Accelerator(cpu=True).prepare
        for shuffle in False, True:
            loader = prepare(DataLoader(numbers(shards, "chain", shuffle=shuffle), 2))
            whole, texts = read(loader)
            assert not texts
            rest, texts = read(accelerate.skip_first_batches(loader, 3))
            assert (rest != whole[6:]) == ("skipping 3 batches" in " ".join(texts)) == shuffle
        with pytest.raises(AttributeError, match="drop_last"):
            accelerate.skip_first_batches(make_loader(shards, "chain", True), 3)
        return True

    assert in_ranks(1, train) == [True]


def test_a_trainer_with_the_bare_pipe_is_reported(transformers, shards):
    def train():
        model = Model()
        args = transformers.TrainingArguments(
            "saved", per_device_train_batch_size=2, max_steps=4, save_strategy="no", **QUIET
        )
        with our_warnings() as texts:
            transformers.Trainer(model, args, train_dataset=numbers(shards, "chain").map(labelled)).train()
        return " ".join(texts)

    assert "sharded twice" in in_ranks(2, train)[0]
