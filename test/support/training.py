"""Small data sets for the tests of training frameworks. A sample is its own number."""

import gc
import os
import re
import sys
import types
import warnings
from contextlib import contextmanager

import torch

from support.programs import ROOT
from support.ranks import on_ranks
from support.shards import write_tar
from torchdata.dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from torchdata.datapipes.iter import FileLister, TarSamples

SAMPLES = 16


def write_numbers(folder):
    for shard in range(4):
        write_tar(folder / f"{shard}.tar", [(f"{n}.cls", b"%d" % n) for n in range(4 * shard, 4 * shard + 4)])
    return str(folder)


def number(sample):
    return int(sample[".cls"].read())


def numbers(folder, source, shuffle=True, **options):
    """All samples, sharded: from the "chain" of tar pipes, or from TarSamples."""
    if source == "chain":
        files = FileLister(folder, "*.tar").shuffle().set_shuffle(shuffle).sharding_filter().open_files("b")
        return files.load_from_tar().webdataset().map(number).shuffle(buffer_size=4).set_shuffle(shuffle)
    return TarSamples(f"{folder}/*.tar", shuffle=shuffle, buffer_size=4, **options).map(number)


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


def always(_):
    return True


def world_size():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def make_loader(folder, source, sized, workers=0, save_graph=True, then=None, **options):
    """Batches of two, so an epoch has 8 steps on one rank and 4 on two."""
    pipe = numbers(folder, source, **options).batch(2).collate()
    pipe = pipe if then is None else pipe.map(then)
    if not sized:
        pipe = pipe.filter(always)
    elif source == "chain":
        pipe = pipe.set_length(SAMPLES // 2 // world_size())
    services = [DistributedReadingService(timeout=60)] if world_size() > 1 else []
    services += [MultiProcessingReadingService(workers)] if workers else []
    service = SequentialReadingService(*services) if services else None
    loader = DataLoader2(pipe, reading_service=service, save_graph=save_graph)
    loader.seed(1)
    return loader


def act_as_launched(rank):
    """Set what `torchrun` would, in a rank of `on_ranks`, whose process group exists already."""
    size = str(world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def assert_sharded(runs, epochs):
    """In each epoch, the ranks' batches hold every sample once; and no two epochs have the same order."""
    steps = SAMPLES // 2 // len(runs)
    assert [len(run) for run in runs] == [epochs * steps] * len(runs)
    orders = [[n for run in runs for batch in run[e * steps :][:steps] for n in batch] for e in range(epochs)]
    assert [sorted(order) for order in orders] == [list(range(SAMPLES))] * epochs
    assert len(set(map(tuple, orders))) == epochs


def recipes():
    """The functions that docs/frameworks.md defines, as a module, so that they pickle."""
    module = sys.modules["recipes"] = types.ModuleType("recipes")
    page = (ROOT / "docs" / "frameworks.md").read_text()
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)), vars(module))
    return module


def in_ranks(count, function):
    """`function()` on each of `count` launched ranks; or, for 1, in a fork that has no process group."""

    def launched(rank):
        # The frameworks collect garbage often, which would copy every page of the fork.
        gc.freeze()
        if count == 1:
            torch.distributed.destroy_process_group()
        else:
            act_as_launched(rank)
        return function()

    # The first optimizer imports much of torch. Done here, it is done once and not in every fork.
    torch.optim.SGD([torch.zeros(1)], lr=1)
    return on_ranks(launched, count)


@contextmanager
def our_warnings():
    """A list that, after the block, has the texts of this package's warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if re.search(r"torchdata.(datapipes|dataloader2)", each.filename)]
