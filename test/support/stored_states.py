"""Writes the states that later releases must still resume. Run it once for each new format version.

usage, in `test/`: python -m support.stored_states
"""

import itertools
import os
import pickle
import tempfile
from operator import itemgetter

import torch

from support.loaders import Rotating, augment, dispatched, take, workers
from support.programs import ROOT
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2, InProcessReadingService
from torchdata.dataloader2._resume.state import FORMAT_VERSION
from torchdata.datapipes.iter import FileLister, Mix, TarSamples

SERVICES = {"in process": InProcessReadingService(), "workers": workers(2)}


def path(version):
    return ROOT / "test" / "dataloader2" / "states" / f"format-{version}.pickle"


def write_data():
    write_shards(".", 4, 10)


def pipeline(buffer=8, batch=2):
    samples = FileLister(".", "*.tar").shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset()
    pipe = samples.shuffle(buffer_size=buffer).map(checked_key).zip(dispatched(Rotating(40))).enumerate().header(30)
    return pipe.map(augment).batch(batch).map(list)


def state_and_later_epochs(service):
    with DataLoader2(pipeline(), reading_service=service, save_graph=True) as loader:
        loader.seed(1)
        list(loader)
        items = iter(loader)
        take(items, 7)
        return loader.state_dict(), [list(items), list(loader)]


def own_loaders(count):
    """Loaders whose states hold no graph, which format 2 brought."""
    chain = FileLister(".", "*.tar").shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset()
    source = TarSamples(".", shuffle=True, buffer_size=8)
    pipes = {"ledger": (chain.shuffle(buffer_size=3), 2), "source": (source, count)}
    return {
        name: DataLoader2(pipe.map_or_skip(odd_key).map(augment), reading_service=workers(count))
        for name, (pipe, count) in pipes.items()
    }


def odd_key(sample):
    key = checked_key(sample)
    return key if key[-1] != "4" else 1 / 0


def own_state_and_later_epochs(name):
    """Saved twice, the source under another number of workers each time."""
    state = None
    for count in 3, 2:
        with own_loaders(count)[name] as loader:
            loader.seed(1)
            if state is not None:
                loader.load_state_dict(state)
            take(items := iter(loader), 13)
            state, epochs = loader.state_dict(), [list(items), list(loader)]
    return state, epochs


# For each pipeline: the options of its `TarSamples`, the stages after that, and the steps before its state is taken.
AFTER_A_SOURCE = {
    "replayed": ({}, lambda source: source.shuffle(buffer_size=5), 13),
    "cycle": ({}, lambda source: source.cycle(), 95),
    "cycle of two": ({"epoch_size": 25}, lambda source: source.header(99).cycle(2), 30),
    "in a short epoch": ({"epoch_size": 30}, lambda source: source, 11),
    "between short epochs": ({"epoch_size": 15}, lambda source: source, 0),
}


def loader_after_a_source(name):
    options, stages, _ = AFTER_A_SOURCE[name]
    pipe = stages(TarSamples(".", shuffle=True, buffer_size=8, **options)).map(checked_key)
    return DataLoader2(pipe, reading_service=workers(2), save_graph=False)


def state_and_next_items(name):
    """`format-2-sources.pickle` has these by name, as the release that wrote format 2 gave them."""
    with loader_after_a_source(name) as loader:
        loader.seed(1)
        list(itertools.islice(loader, 50))
        items = iter(loader) if (steps := AFTER_A_SOURCE[name][2]) else loader
        take(items, steps)
        return loader.state_dict(), list(itertools.islice(items, 30))


def tokens(sample):
    return list(checked_key(sample).encode())


def packed_blend(count, weight):
    first, second = TarSamples(".", shuffle=True, buffer_size=8).split(0.7, 0.3, seed=1)
    rows = Mix({"a": (first, weight), "b": (second, 1)}).map(tokens).pack_sequences(16, window=10)
    return DataLoader2(rows.map(itemgetter("input_ids")).map(torch.Tensor.tolist), num_workers=count)


def blend_state_and_next_rows():
    """What `format-3-blend.pickle` has. The last state comes after a change of workers and weights."""
    with packed_blend(3, 1) as first, packed_blend(2, 3) as second:
        first.seed(1)
        take(iter(first), 40)
        second.load_state_dict(first.state_dict())
        take(rows := iter(second), 1)
        return second.state_dict(), take(rows, 100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        stored = {name: state_and_later_epochs(service) for name, service in SERVICES.items()}
        stored |= {name: own_state_and_later_epochs(name) for name in ("ledger", "source")}
    # Never over one that exists: users hold states like it.
    with path(FORMAT_VERSION).open("xb") as file:
        pickle.dump(stored, file, 4)
