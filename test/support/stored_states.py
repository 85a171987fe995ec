"""Writes the states that later releases must still resume. Run it once for each new format version.

usage, in `test/`: python -m support.stored_states
"""

import os
import pickle
import tempfile

from support.loaders import Rotating, augment, dispatched, take, workers
from support.programs import ROOT
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2, InProcessReadingService
from torchdata.dataloader2._resume.state import FORMAT_VERSION
from torchdata.datapipes.iter import FileLister, TarSamples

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
    with DataLoader2(pipeline(), reading_service=service) as loader:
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
        name: DataLoader2(pipe.map_or_skip(odd_key).map(augment), reading_service=workers(count), save_graph=False)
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        stored = {name: state_and_later_epochs(service) for name, service in SERVICES.items()}
        stored |= {name: own_state_and_later_epochs(name) for name in ("ledger", "source")}
    # Never over one that exists: users hold states like it.
    with path(FORMAT_VERSION).open("xb") as file:
        pickle.dump(stored, file, 4)
