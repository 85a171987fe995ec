"""meta-pytorch/data#1161: open tar members sit in a shuffle buffer when the next epoch starts."""

import os

import numpy as np
import pytest
from expecttest import assert_expected_inline
from torch.utils.data import DataLoader
from torch.utils.data.graph import traverse_dps as torch_traverse_dps

from support.loaders import START_METHODS, Unpicklables, load, read_unpicklable, take
from support.reset_bug import reset_with_full_buffer, with_tarfile_members
from support.shards import checked_key, payload, sample_keys, write_shards
from torchdata.dataloader2 import DataLoader2, InProcessReadingService
from torchdata.dataloader2.graph import list_dps, traverse_dps
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils import WorkerInfo, process_init_fn, process_reset_fn
from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe

KEYS = sample_keys(0, 100) + sample_keys(1, 100)


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, shards=2, samples=100)


def samples(shards):
    return FileLister(os.path.dirname(shards[0]), masks="shard*.tar").open_files("rb").load_from_tar().webdataset()


def three_epochs(loader):
    with loader:
        epochs = [list(loader) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    return epochs


@pytest.mark.filterwarnings("ignore:.*shard")
def test_reported_pipeline_as_it_was_written(shards):
    pipe = samples(shards).shuffle(buffer_size=50).header(5).map(checked_key)
    for epoch in three_epochs(load(pipe, 4)):
        assert len(epoch) >= 5 and set(epoch) <= set(KEYS[:55])


@pytest.mark.parametrize("method", START_METHODS)
def test_four_workers_reset_with_full_buffers(tmp_path, method):
    members = samples(write_shards(tmp_path, shards=2, samples=120)).sharding_filter().map(with_tarfile_members)
    pipe = members.shuffle(buffer_size=50).header(5).map(checked_key)
    keys = sample_keys(0, 120) + sample_keys(1, 120)
    for epoch in three_epochs(load(pipe, 4, method, worker_reset_fn=reset_with_full_buffer)):
        assert len(set(epoch)) == 20
        assert [keys.index(key) % 4 for key in epoch] == [0, 1, 2, 3] * 5


def test_graph_of_the_reported_pipeline_in_mid_epoch(shards):
    pipe = samples(shards).shuffle(buffer_size=50).header(5).map(checked_key)
    running = iter(pipe)
    next(running)
    assert_expected_inline(
        " < ".join(type(stage).__name__.replace("IterDataPipe", "") for stage in list_dps(traverse_dps(pipe))),
        """Mapper < Header < Shuffler < WebDataset < TarArchiveLoader < FileOpener < FileLister < IterableWrapper""",
    )


def test_reset_passes_over_a_buffer_on_which_torchs_walk_raises(shards):
    # Our own members pickle, which would hide the bug.
    pipe = Unpicklables(shards).shuffle(buffer_size=50).header(5).map(read_unpicklable)
    first = list(pipe)
    with pytest.raises(TypeError, match="pickle"):
        torch_traverse_dps(pipe)
    assert process_init_fn(pipe, WorkerInfo(4, 0)) is pipe
    orders = [list(process_reset_fn(pipe, WorkerInfo(4, 0), SeedGenerator(seed))) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    assert all(data == payload(name) for order in [first, *orders] for name, data in order)


@pytest.mark.parametrize("in_workers", [False, True])
def test_epochs_with_unpicklable_items_in_the_buffer(shards, in_workers):
    pipe = Unpicklables(shards).sharding_filter().shuffle(buffer_size=50).map(read_unpicklable)
    if in_workers:
        loader = load(pipe, worker_reset_fn=reset_with_full_buffer)
    else:
        loader = DataLoader2(pipe, reading_service=InProcessReadingService(reset_fn=reset_with_full_buffer))
    with loader:
        for _ in range(3):
            take(iter(loader), 5)
        names = [key + extension for key in KEYS for extension in (".jpg", ".json")]
        assert sorted(loader) == [(name, payload(name)) for name in names]


def test_torchs_own_loader_survives_an_abandoned_epoch(shards):
    pipe = samples(shards).sharding_filter().shuffle(buffer_size=50).map(checked_key)
    loader = DataLoader(pipe, batch_size=None, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    take(iter(loader), 5)
    assert sorted(loader) == KEYS


class Row:
    pickled = 0

    def __reduce__(self):
        Row.pickled += 1
        return Row, ()


class Table(Unpicklables):
    def __iter__(self):
        yield from range(len(self.paths))

    def __len__(self):
        return len(self.paths)


def test_epochs_lengths_and_states_pickle_no_data():
    pipe = Table([Row() for _ in range(100)]).shuffle().sharding_filter()
    with DataLoader2(pipe, reading_service=InProcessReadingService()) as loader:
        Row.pickled = 0
        for _ in range(2):
            assert sorted(loader) == list(range(len(loader)))
            loader.state_dict()
    assert Row.pickled == 0


class Catalogue(IterDataPipe):
    def __init__(self, table):
        self.table = table

    def __iter__(self):
        for source in self.table["source"]:
            yield from source


class DataModule:
    def __init__(self, validation):
        self.validation = validation

    def transform(self, item):
        return item


class Connected(IterDataPipe):
    def __init__(self, source, transform):
        self.source, self.transform, self.connection = source, transform, None

    def __getstate__(self):
        return {**super().__getstate__(), "connection": None}

    def __iter__(self):
        yield from map(self.transform, self.source)


def test_sources_in_a_table_are_sharded():
    sources = [IterableWrapper(range(start, start + 50)).shuffle().sharding_filter() for start in (0, 50)]
    table = np.zeros(2, [("weight", float), ("source", object)])
    table["source"][0], table["source"][1] = sources
    with load(Catalogue(table)) as loader:
        assert sorted(loader) == list(range(100))


def test_the_other_pipes_of_a_data_module_stay_out_of_the_graph():
    def epoch(validation):
        source = IterableWrapper(range(100)).shuffle()
        with load(Connected(source, DataModule(validation).transform).sharding_filter()) as loader:
            loader.seed(1)
            return list(loader)

    order = epoch(IterableWrapper(range(10)).shuffle().sharding_filter())
    assert order == epoch(None) and sorted(order) == list(range(100))
