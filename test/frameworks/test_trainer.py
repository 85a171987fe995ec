"""transformers' Trainer. It keeps global state, so each test runs in forks."""

import functools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch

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
from torchdata.dataloader2 import DataLoader2, TrainerMixin
from torchdata.datapipes.iter import IterableWrapper

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}


def run(page, shards, step=None, model=None, **options):
    """The batches of the page's recipe, resumed from this step's checkpoint."""
    model = model or Model()
    page.train_with_transformers(model, shards, step and f"saved/checkpoint-{step}", **QUIET, **options)
    barrier()
    return model.seen


def saved_state(step):
    return json.loads(Path(f"saved/checkpoint-{step}/trainer_state.json").read_text())


@pytest.mark.parametrize(("ranks", "accumulated"), [(1, 2), (2, 1)])
def test_the_recipe(transformers, shards, ranks, accumulated):
    def train():
        page, runs = recipes(), []
        with our_warnings() as texts:
            for source, steps in (None, [8, 3]), ("sized", [4]), ("unsized", [8, 5, 4]):
                options = {"gradient_accumulation_steps": accumulated, "max_steps": 8 if source == "unsized" else -1}
                if source is not None:
                    page.make_loader = lambda folder, sized=source == "sized": make_loader(
                        folder, "chain", sized, then=labelled
                    )
                runs.append(whole := run(page, shards, **options))
                # From the last, since a resumed run writes the later checkpoints anew.
                for step in steps:
                    assert run(page, shards, step, **options) == whole[step * accumulated :], (source, step)
                if source != "unsized":
                    assert [saved_state(step)["epoch"] for step in range(1, 9)] == [step / 4 for step in range(1, 9)]
                    assert {saved_state(step)["max_steps"] for step in range(1, 9)} == {8}
        assert not texts
        return runs

    for runs in zip(*in_ranks(ranks, train), strict=True):
        assert_sharded(runs, 2)


def in_batches_of(size, folder):
    loader = DataLoader2(numbers(folder, "samples").batch(size).collate().map(labelled), save_graph=False)
    loader.seed(0)
    return loader


@pytest.mark.parametrize("max_steps", [-1, 14])
def test_resuming_with_other_batch_sizes_loses_no_sample(transformers, shards, max_steps):
    def train():
        page, seen, step = recipes(), [], 0
        # The second run is stopped after the last batch of an epoch that it began in the middle.
        for size, accumulated, steps in (2, 1, 5), (5, 1, 2), (1, 3, 2), (3, 1, None):
            page.make_loader = functools.partial(in_batches_of, size)
            batches = run(page, shards, step or None, gradient_accumulation_steps=accumulated, max_steps=max_steps)
            seen += batches[: steps and steps * accumulated]
            step += steps or len(batches)
        return [number for batch in seen for number in batch], step, saved_state(step)

    ((seen, step, state),) = in_ranks(1, train)
    assert Counter(seen[:SAMPLES]) == Counter(seen[SAMPLES : 2 * SAMPLES]) == Counter(range(SAMPLES))
    assert step == state["max_steps"]
    if max_steps < 0:
        assert (len(seen), state["epoch"]) == (2 * SAMPLES, 2)
    else:
        assert step == max_steps


def test_resuming_on_other_ranks_loses_no_sample(transformers, shards):
    before = in_ranks(1, lambda: run(recipes(), shards))[0][:5]
    after = in_ranks(2, lambda: run(recipes(), shards, 5))
    seen = Counter(number for batches in (before, *after) for batch in batches for number in batch)
    assert seen == dict.fromkeys(range(SAMPLES), 2)


@pytest.mark.parametrize(("moment", "step"), [("on_pre_optimizer_step", 2), ("on_step_end", 3), ("on_step_begin", 3)])
def test_a_checkpoint_from_preemption(transformers, shards, moment, step):
    def train():
        page, options = recipes(), {"gradient_accumulation_steps": 2, "save_strategy": "no"}
        page.make_loader = functools.partial(in_batches_of, 2)
        whole, model = run(page, shards, **options), Model()
        # In place of SIGTERM and its timer, which only set this flag.
        callback = pytest.importorskip("transformers.trainer_jit_checkpoint").JITCheckpointCallback
        hook = getattr(callback, moment)

        def preempted(self, *args, **kwargs):
            self.jit_manager.is_checkpoint_requested = len(model.seen) == 6
            return hook(self, *args, **kwargs)

        setattr(callback, moment, preempted)
        run(page, shards, model=model, enable_jit_checkpoint=True, **options)
        return run(page, shards, step, **options), whole[2 * step :]

    ((rest, expected),) = in_ranks(1, train)
    assert rest == expected != []


def test_a_state_from_the_end_of_a_plain_loop_resumes(transformers, shards):
    """The recipe of release 0.1.0 saved such a state: after an epoch's last batch, and before the loader's end."""

    def train():
        page = recipes()
        page.make_loader = functools.partial(in_batches_of, 2)
        whole, loader = run(page, shards), page.make_loader(shards)
        batches = iter(loader)
        for _ in range(8):
            next(batches)
        torch.save(loader.state_dict(), "saved/checkpoint-8/loader.pt")
        return run(page, shards, 8) == whole[8:]

    assert in_ranks(1, train) == [True]


def test_what_the_mixin_refuses(transformers, shards):
    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    def train(data, resume=False, **options):
        args = transformers.TrainingArguments("saved", num_train_epochs=1, save_steps=1, **QUIET, **options)
        Trainer(model := Model(), args, train_dataset=data).train(resume)
        return len(model.seen)

    def check():
        batches = [labelled(torch.tensor([number])) for number in range(4)]
        with pytest.raises(TypeError, match="needs a DataLoader2"):
            train(batches)
        with pytest.raises(ValueError, match="is 3, but the loader has more"):
            train(DataLoader2(IterableWrapper(batches).set_length(3)))
        Path("saved/checkpoint-2/loader.pt").unlink()
        with pytest.raises(FileNotFoundError, match="ignore_data_skip"):
            train(DataLoader2(IterableWrapper(batches)), True)
        return train(DataLoader2(IterableWrapper(batches)), True, ignore_data_skip=True)

    assert in_ranks(1, check) == [4]


def test_a_bare_pipe_is_refused(transformers, shards):
    def train():
        model = Model()
        args = transformers.TrainingArguments("saved", max_steps=4, save_strategy="no", **QUIET)
        with pytest.raises(RuntimeError, match="sharded twice"):
            transformers.Trainer(model, args, train_dataset=numbers(shards, "chain").map(labelled)).train()
        return model.seen

    assert in_ranks(2, train) == [[], []]
