"""A run that resumes from any of Lightning's checkpoints sees what the unbroken run saw after it."""

import functools
import logging
import math
from types import SimpleNamespace

import pytest
import torch

from support.training import always, assert_sharded, in_ranks, make_loader, our_warnings, recipes, world_size
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning", "ignore::FutureWarning")


def plain(batch):
    return list(map(plain, batch)) if isinstance(batch, list) else batch if batch is None else batch.tolist()


@functools.cache
def lightning():
    """Imported here, and not by each process that merely collects the tests."""
    # Earlier releases, which are all that install beside torch 2.0, miscount their own steps on resuming.
    pl = pytest.importorskip("pytorch_lightning", minversion="2.5.3")
    for name in "pytorch_lightning", "lightning_fabric":
        logging.getLogger(name).setLevel(logging.ERROR)

    class Model(pl.LightningModule):
        def __init__(self, make, save_to=None, estimates=False, fails_at=None):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.make, self.save_to, self.estimates, self.fails_at = make, save_to, estimates, fails_at
            self.seen, self.saved, self.loaders = [], {}, []

        def train_dataloader(self):
            made = self.make()
            self.loaders += getattr(made, "flattened", made if isinstance(made, list) else [made])
            return made

        def on_after_batch_transfer(self, batch, _):
            if self.training and ("transfer", len(self.seen)) == self.fails_at:
                raise InterruptedError
            return batch

        def training_step(self, batch, _):
            if ("step", len(self.seen)) == self.fails_at:
                raise InterruptedError
            self.seen.append(plain(batch))
            return self.weight.sum()

        def configure_optimizers(self):
            if self.estimates:
                assert self.trainer.estimated_stepping_batches > 0
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def save(self, moment):
            if self.save_to is not None:
                path = self.saved[moment, len(self.seen)] = self.save_to / f"{moment}-{len(self.seen)}.ckpt"
                self.trainer.save_checkpoint(path)

        def on_train_batch_end(self, *_):
            self.save("step")

        def on_train_epoch_end(self):
            self.save("epoch")

    class Validated(Model):
        def val_dataloader(self):
            return [torch.zeros(1)]

        def validation_step(self, *_):
            pass

        def on_validation_end(self):
            self.save("validation")

    class Launched(pytest.importorskip("lightning_fabric.plugins.environments").LightningEnvironment):
        main_port = 0

        def teardown(self):
            pass

    return SimpleNamespace(pl=pl, Model=Model, Validated=Validated, Launched=Launched)


def placement():
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    if world_size() > 1:
        options.update(strategy="ddp", devices=world_size(), plugins=[lightning().Launched()])
    return options


def fit(model, resume_from=None, **options):
    options = {"max_epochs": -1 if "max_steps" in options else 3, **options}
    trainer = lightning().pl.Trainer(enable_checkpointing=False, num_sanity_val_steps=0, **placement(), **options)
    try:
        trainer.fit(model, ckpt_path=resume_from)
    except BaseException:
        model.save("error")
        raise
    else:
        model.save("fit")
    finally:
        for loader in model.loaders:
            loader.shutdown()
    return model


def resume_everywhere(make, folder, validates=False, estimates=False, **options):
    """The unbroken run, once all runs resumed from around the end of its first epoch have been found to match it."""
    kind = functools.partial(lightning().Validated if validates else lightning().Model, make, estimates=estimates)
    folder.mkdir(exist_ok=True)
    whole = fit(kind(folder), **options)
    end = min(step for moment, step in whole.saved if moment == "epoch")
    chosen = {key: path for key, path in whole.saved.items() if key[1] in (end - 1, end) or key == ("step", end + 2)}
    assert {("step", end - 1), ("step", end), ("epoch", end)} <= set(chosen)
    rests = {key: fit(kind(), path, **options).seen for key, path in chosen.items()}
    assert rests == {key: whole.seen[key[1] :] for key in chosen}, (folder.name, options)
    return whole


DATA = [("chain", True), ("chain", False), ("samples", True), ("samples", False)]
SETTINGS = [
    {},
    {"limit_train_batches": 3},
    {"validates": True},
    {"max_steps": 11, "limit_train_batches": 3},
    {"max_steps": 20},
    {"validates": True, "val_check_interval": 2, "limit_train_batches": 4},
]


ONE_RANK = [(*data, each) for data in DATA for each in SETTINGS[:2]] + [
    (*data, each) for data in DATA[1:3] for each in SETTINGS[2:]
]


@pytest.mark.parametrize(("source", "sized", "settings"), ONE_RANK, ids=str)
def test_one_rank(shards, tmp_path, source, sized, settings):
    whole = resume_everywhere(lambda: make_loader(shards, source, sized), tmp_path, **settings)
    if not settings:
        assert_sharded([whole.seen], 3)
        assert whole.trainer.num_training_batches == (8 if sized else math.inf)


@pytest.mark.parametrize(("source", "sized"), DATA)
def test_two_ranks(shards, tmp_path, source, sized):
    def train():
        make = functools.partial(make_loader, shards, source, sized, save_graph=sized)
        if (source, sized) in DATA[1:3]:
            resume_everywhere(make, tmp_path / "limited", limit_train_batches=3, validates=True, max_epochs=2)
        whole = resume_everywhere(make, tmp_path / "whole", max_epochs=2)
        return whole.seen, whole.trainer.num_training_batches

    lightning()
    runs, totals = zip(*in_ranks(2, train), strict=True)
    assert_sharded(runs, 2)
    assert totals == (4 if sized else math.inf,) * 2


def test_two_ranks_with_workers(shards, tmp_path):
    def train():
        return resume_everywhere(lambda: make_loader(shards, "chain", False, workers=1), tmp_path, max_epochs=2).seen

    lightning()
    assert_sharded(in_ranks(2, train), 2)


def test_epochs_that_go_on_where_the_last_ended(shards, tmp_path):
    whole = resume_everywhere(lambda: make_loader(shards, "samples", True, epoch_size=8), tmp_path, max_epochs=2)
    assert_sharded([whole.seen], 1)


@pytest.mark.parametrize("options", [{}, {"max_steps": 20}])
def test_a_limit_beyond_the_data(shards, tmp_path, options):
    resume_everywhere(lambda: make_loader(shards, "chain", False), tmp_path, limit_train_batches=10, **options)


@pytest.mark.parametrize("sized", [True, False])
def test_a_run_that_is_resumed_again_and_again(shards, tmp_path, sized):
    kind = functools.partial(lightning().Validated, lambda: make_loader(shards, "chain", sized))
    options = {"accumulate_grad_batches": 2}
    whole, done, path = fit(kind(), **options).seen, 0, None
    for moment, steps in ("step", 4), ("validation", 4), ("epoch", 0), ("step", 2), ("step", 6), ("step", 2):
        run = fit(kind(tmp_path), path, **options)
        assert run.seen == whole[done:], (moment, done)
        done, path = done + steps, run.saved[moment, steps]


class Store:
    """Batches of one number. It can fail once, at the read of a given number from a given loader."""

    down_at = None

    @staticmethod
    def read(number):
        if number == Store.down_at:
            Store.down_at = None
            raise InterruptedError
        return torch.tensor(number)


def counted(mode, sized, sizes):
    """Shuffled loaders of these sizes, combined in this mode. The first has the numbers from 0, the second from 10."""
    loaders = []
    for index, size in enumerate(sizes):
        pipe = IterableWrapper(range(10 * index, 10 * index + size)).shuffle().map(Store.read)
        loaders.append(DataLoader2(pipe if sized else pipe.filter(always)))
        loaders[-1].seed(index)
    return lightning().pl.utilities.CombinedLoader(loaders, mode)


LISTS = [
    ("max_size_cycle", True, [4]),
    ("max_size_cycle", False, [4]),
    ("max_size_cycle", True, [2, 5]),
    ("max_size", True, [2, 4]),
    ("max_size", False, [2, 4]),
    ("min_size", False, [3, 5]),
    ("min_size", False, [5, 3]),
]


@pytest.mark.parametrize("data", LISTS[2:], ids=str)
@pytest.mark.parametrize("options", [{"validates": True, "max_epochs": 2}, {"max_steps": 9}], ids=str)
def test_lists_of_loaders(tmp_path, data, options):
    resume_everywhere(lambda: counted(*data), tmp_path, **options)


@pytest.mark.parametrize("data", LISTS, ids=str)
def test_an_error_anywhere_in_an_epoch_loses_no_batch(tmp_path, data):
    kind = functools.partial(lightning().Validated, lambda: counted(*data))
    whole = fit(kind(), max_epochs=2).seen
    last = len(whole) // 2 - 1
    reads = [("read", whole[step][-1]) for step in (0, 2, last)]
    for place, at in [*reads, ("transfer", 2), ("transfer", last), ("transfer", last + 1), ("step", last)]:
        Store.down_at, failed = at if place == "read" else None, kind(tmp_path, fails_at=(place, at))
        with pytest.raises(InterruptedError):
            fit(failed, max_epochs=2)
        rest = fit(kind(), failed.saved["error", len(failed.seen)], max_epochs=2).seen
        assert failed.seen + rest == whole, (place, at)


@pytest.mark.parametrize("sized", [True, False])
def test_a_run_that_resumed_after_an_error_resumes_again_from_an_epochs_last_step(tmp_path, sized):
    kind = functools.partial(lightning().Model, lambda: counted("min_size", sized, [4]))
    whole, failed = fit(kind()).seen, kind(tmp_path, fails_at=("step", 1))
    with pytest.raises(InterruptedError):
        fit(failed)
    second = fit(kind(tmp_path), failed.saved["error", 1])
    assert fit(kind(), second.saved["step", 3]).seen == whole[4:]


def test_a_cycled_list_without_lengths_does_not_resume_in_mid_epoch(tmp_path):
    kind = functools.partial(lightning().Model, lambda: counted("max_size_cycle", False, [2, 5]))
    whole = fit(kind(tmp_path), max_epochs=2)
    assert fit(kind(), whole.saved["epoch", 5], max_epochs=2).seen == whole.seen[5:]
    with pytest.raises(RuntimeError, match="min_size"):
        fit(kind(), whole.saved["step", 4], max_epochs=2)


def test_a_checkpoint_of_other_loaders_is_refused(tmp_path):
    saved = fit(lightning().Model(lambda: counted("min_size", True, [2, 2]), tmp_path), max_epochs=1).saved
    with pytest.raises(RuntimeError, match="2 training loaders, and this run has 1"):
        fit(lightning().Model(lambda: counted("min_size", True, [2])), saved["epoch", 2])


@pytest.mark.parametrize("validates", [False, True])
def test_estimated_stepping_batches(shards, tmp_path, validates):
    resume_everywhere(lambda: make_loader(shards, "samples", True), tmp_path, validates, estimates=True)


def test_estimated_stepping_batches_without_a_length_is_an_error(shards, tmp_path):
    kind = functools.partial(lightning().Model, lambda: make_loader(shards, "chain", False), estimates=True)
    saved = fit(kind(tmp_path), max_steps=3, max_epochs=1).saved
    with pytest.raises(RuntimeError, match="estimated_stepping_batches"):
        fit(kind(), saved["step", 2], max_steps=3, max_epochs=1)


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("step", [5, 7, 8])
def test_checkpoints_after_fit_and_after_an_error(shards, tmp_path, sized, step):
    kind = functools.partial(lightning().Model, lambda: make_loader(shards, "chain", sized))
    rest = fit(kind(), max_steps=12).seen[step:]
    stopped, failed = fit(kind(tmp_path), max_steps=step), kind(tmp_path, fails_at=("step", step))
    with pytest.raises(InterruptedError):
        fit(failed, max_steps=12)
    assert fit(kind(), stopped.saved["fit", step], max_steps=12).seen == rest
    assert fit(kind(), failed.saved["error", step], max_steps=12).seen == rest


def test_an_epoch_that_lightning_would_give_up_is_refused(shards, tmp_path):
    kind = functools.partial(lightning().Model, lambda: make_loader(shards, "chain", True))
    whole, stopped = fit(kind()), fit(kind(tmp_path), max_steps=3)
    with pytest.raises(RuntimeError, match=r"stopped early.*max_steps"):
        fit(kind(), stopped.saved["epoch", 3])
    assert fit(kind(), stopped.saved["epoch", 3], max_steps=24).seen == whole.seen[3:]


def test_a_loader_for_each_epoch_is_not_given_the_last_ones_state(shards, tmp_path):
    def run(folder, resume_from):
        def make():
            loader = make_loader(shards, "samples", True)
            loader.seed(model.current_epoch)
            return loader

        model = lightning().Model(make, folder)
        return fit(model, resume_from, reload_dataloaders_every_n_epochs=1)

    whole = run(tmp_path, None)
    for key in ("step", 3), ("step", 8), ("epoch", 8):
        assert run(None, whole.saved[key]).seen == whole.seen[key[1] :], key


@pytest.mark.parametrize("is_older", [False, True])
def test_an_unknown_release_trains_and_does_not_resume(shards, tmp_path, monkeypatch, is_older):
    kind = functools.partial(lightning().Model, lambda: make_loader(shards, "chain", True))
    if is_older:
        monkeypatch.delattr("pytorch_lightning.loops.loop._Loop.is_resuming")
    else:
        monkeypatch.setattr("torchdata.dataloader2._lightning._progress", lambda loop: loop.renamed)
    whole = fit(kind(tmp_path), max_epochs=1)
    assert_sharded([whole.seen], 1)
    with pytest.raises(RuntimeError, match=r"from 2\.5\.3"):
        fit(kind(), whole.saved["step", 3], max_epochs=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_recipe(shards, ranks):
    class Labelled(lightning().pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch, _):
            self.seen.append(batch["labels"].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(resume_from=None):
        recipes().train_with_lightning(model := Labelled(), shards, resume_from, **placement())
        assert model.trainer.num_training_batches == 8 // ranks
        return model.seen

    def train():
        with our_warnings() as texts:
            whole = run()
            assert run("saved/step=6.ckpt") == whole[6:]
        assert not texts
        return whole

    assert_sharded(in_ranks(ranks, train), 2)
