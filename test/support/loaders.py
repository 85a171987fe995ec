"""Pipes, functions and services for the loader's tests. They are here so that spawned workers can import them."""

import io
import os
import random
import tarfile
import threading
import time
from pathlib import Path

import numpy
import torch
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes import Stage, Traits, same_count
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

START_METHODS = ["fork", "spawn", "forkserver"]
ENDLESS = 10**12


def workers(count=2, method="fork", **options):
    return MultiProcessingReadingService(count, method, **options)


def load(pipe, count=2, method="fork", **options):
    return DataLoader2(pipe, reading_service=workers(count, method, **options), save_graph=True)


def numbers(count):
    return IterableWrapper(range(count)).sharding_filter()


def dispatched(pipe):
    return pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


def rotated(shares):
    """The order in which a loader yields what its workers yield."""
    return [share[index] for index in range(max(map(len, shares))) for share in shares if index < len(share)]


def take(items, count):
    return [next(items) for _ in range(count)]


def resumed_after(count, pipe, service, **options):
    """The rest of the unbroken epoch, and a loader that should yield it."""
    with DataLoader2(pipe, reading_service=service) as loader:
        items = iter(loader)
        take(items, count)
        state, rest = loader.state_dict(), list(items)
    loader = DataLoader2(pipe, reading_service=service)
    loader.load_state_dict(state, **options)
    return rest, loader


def until_error(items):
    """The items before the error, and the error."""
    taken = []
    try:
        for item in items:
            taken.append(item)
    except Exception as error:
        return taken, error
    raise AssertionError(f"no error after {len(taken)} items")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def with_pid(item):
    return item, os.getpid()


def augment(item):
    return item, random.random(), numpy.random.normal(), torch.rand(1).item()


def tally(path, item):
    """Count a call, in a way that works across processes and leaves the function plain."""
    with open(path, "ab") as file:
        file.write(b".")
    return item


def tallied(path):
    return path.stat().st_size if path.exists() else 0


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


class Unpicklables(IterDataPipe):
    """Yields raw tarfile members with a lock each, as neither pickle nor dill can serialize them."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for path in self.paths:
            tar = tarfile.open(fileobj=io.BytesIO(Path(path).read_bytes()))  # noqa: SIM115
            for member in tar:
                yield member.name, tar.extractfile(member), threading.Lock(), (line for line in ())


def read_unpicklable(item):
    return item[0], item[1].read()


class Local(IterDataPipe):
    """Must stay in the main process."""

    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from self.source

    def __len__(self):
        return len(self.source)


class InMain(Stage):
    """Stands for `pin_memory`."""

    def is_replicable(self):
        return False

    def process_items(self, items):
        yield from items

    def declare_traits(self):
        return Traits(count=same_count, drops=False, holds=False)


class Rotating(IterDataPipe):
    """Each epoch differs from the last through a counter, a generator and a list that it reorders in place."""

    def __init__(self, count):
        self.order = list(range(count))
        self.epoch = 0
        self.rng = random.Random(1)

    def __iter__(self):
        self.epoch += 1
        self.rng.shuffle(self.order)
        for item in self.order:
            yield item + 1000 * self.epoch
