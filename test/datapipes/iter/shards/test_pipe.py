import copy
import itertools
import os
import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from support.contract import plain
from support.served_shards import keys, share
from support.shards import checked_key, sample_keys, write_shards, write_tar
from torchdata.datapipes.iter import IterableWrapper, TarSamples

COUNTS = [40, 1, 0, 75, 13, 30, 8]
KEYS = [key for shard, count in enumerate(COUNTS) for key in sample_keys(shard, count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard, count in enumerate(COUNTS):
        suffix, mode = (".tar.gz", "w:gz") if shard == 5 else (".tar", "w")
        names = [key + extension for key in sample_keys(shard, count) for extension in (".jpg", ".json")]
        write_tar(folder / f"{shard}{suffix}", names, mode)
    return folder


def test_it_yields_what_the_chain_yields(folder):
    chain = IterableWrapper(sorted(map(str, folder.glob("*.tar*")))).open_files("b").load_from_tar().webdataset()
    assert plain(list(TarSamples(folder))) == plain(list(chain))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("shares", [2, 9, 200])
def test_shares_are_even_and_their_lengths_exact(folder, shuffle, shares):
    pipe = TarSamples(folder, shuffle=shuffle, buffer_size=10)
    parts = [share(pipe, shares, number) for number in range(shares)]
    found = [keys(part) for part in parts]
    assert sorted(itertools.chain(*found)) == KEYS
    assert [len(part) for part in parts] == [len(each) for each in found]
    assert max(map(len, found)) - min(map(len, found)) <= 1


def test_ranks_and_workers_combine(folder):
    pipe = TarSamples(folder)
    expected = keys(share(pipe, 6, 1 * 3 + 2))
    pipe.apply_sharding(3, 2, SHARDING_PRIORITIES.MULTIPROCESSING)
    pipe.apply_sharding(2, 1, SHARDING_PRIORITIES.DISTRIBUTED)
    assert keys(pipe) == expected
    with pytest.raises(RuntimeError, match="cannot mix"):
        pipe.apply_sharding(2, 0)


def test_seeds_and_epochs_fix_the_order(folder):
    pipe = TarSamples(folder, shuffle=True, buffer_size=20)

    def order(seed, epoch):
        return tuple(keys(pipe.set_epoch(epoch, seed).set_seed(random.getrandbits(60))))

    assert keys(pipe.set_seed(5)) == keys(pipe.set_seed(5)) != keys(pipe) != keys(pipe.set_seed(6))
    assert (order(1, 0), tuple(keys(pipe))) == (order(1, 0), order(1, 1))
    assert len({order(1, 0), order(1, 1), order(1, 2), order(2, 0)}) == 4
    assert keys(pipe.set_shuffle(False)) == KEYS


def test_unseeded_it_follows_torchs_seed(folder):
    pipe = TarSamples(folder, shuffle=True)
    orders = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        orders.append(keys(copy.deepcopy(pipe)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_torchs_dataloader_shards_and_reshuffles_it(folder, workers):
    loader = DataLoader(TarSamples(folder).map(checked_key), batch_size=None, shuffle=True, num_workers=workers)
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == KEYS


@pytest.mark.parametrize("driver", ["seeds", "passes", "set_epoch", "persistent"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_short_epochs_go_on_where_the_last_ended(tmp_path, driver):
    pipe = TarSamples(write_shards(tmp_path, 5, 12), shuffle=True, buffer_size=8, epoch_size=20)
    loader = DataLoader(
        pipe.map(checked_key), batch_size=None, num_workers=2, persistent_workers=driver == "persistent"
    )
    epochs = []
    for epoch in range(6):
        if driver == "seeds":
            pipe.set_seed(epoch)
        elif driver != "passes":
            pipe.set_epoch(epoch)
        epochs.append(keys(pipe) if driver in ("seeds", "passes") else list(loader))
    assert len(pipe) == 20 and {len(each) for each in epochs} == {20}
    first, second = sum(epochs[:3], []), sum(epochs[3:], [])  # noqa: RUF017
    assert len(set(first)) == len(set(second)) == 60
    assert set(epochs[0]) != set(epochs[3])


def test_many_shards_pickle_small():
    counts = {f"{number:05}.tar": 10_000 for number in range(20_000)}
    pipe = TarSamples("https://host/a/long/folder/name/{00000..19999}.tar", counts=counts)
    assert len(pickled := pickle.dumps(pipe)) < 100_000
    assert len(share(pickle.loads(pickled), 8192, 0)) == 200_000_000 // 8192


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"shuffle": 1000}, TypeError, "`shuffle`"),
        ({"buffer_size": 0}, ValueError, "`buffer_size`"),
        ({"epoch_size": 0}, ValueError, "`epoch_size`"),
        ({"epoch_size": 10**30}, ValueError, "cycle"),
        ({"on_error": "skip"}, ValueError, "`on_error`"),
        ({"cache": "folder"}, ValueError, "`cache_bytes`"),
        ({"cache": "folder", "cache_bytes": 100}, ValueError, "`cache_bytes`"),
        ({"cache": "s3://bucket", "cache_bytes": 10e9}, TypeError, "local folder"),
        ({"storage_options": "anon"}, TypeError, "`storage_options`"),
    ],
)
def test_bad_arguments(folder, options, error, phrase):
    with pytest.raises(error, match=phrase):
        TarSamples(folder, **options)


def test_the_ways_to_name_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "a", "[b]{0..1}":
        os.mkdir(folder)
        write_shards(folder, 3, 1)
        for other in "sizes.json", "._shard-000.tar":
            (tmp_path / folder / other).write_text("not a shard")
    ways = ["a", "a/", "a/*", "a/*.tar", "a/shard-{000..002}.tar", "a/*0.tar::a/shard-00{1,2}.tar", "[b]{0..1}"]
    ways += [tmp_path / "a", f"file://{tmp_path}/a", ["a/shard-000.tar", "a/*[12].tar"], set(tmp_path.glob("a/s*r"))]
    for shards in ways:
        assert keys(TarSamples(shards)) == ["000-00000", "001-00000", "002-00000"], shards
    assert len(TarSamples("**/*.tar")) == 6


@pytest.mark.parametrize(
    ("shards", "error", "phrase"),
    [
        ([], ValueError, "empty"),
        (3, TypeError, "`shards`"),
        ([("a.tar", 3)], TypeError, "tuple"),
        (".", FileNotFoundError, "no shards"),
        ("*.tar", FileNotFoundError, r"no shards at \*\.tar"),
        ("missing.tar", FileNotFoundError, "missing.tar"),
        ("{0..999999999999}.tar", ValueError, "at most 5,000,000"),
        ("pipe:cat a.tar", ValueError, "runs no"),
        ("https://host/*.tar", ValueError, "HTTP has no listings"),
    ],
)
def test_bad_shards(shards, error, phrase, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=phrase):
        TarSamples(shards)


def test_short_epochs_in_torchs_workers_need_set_epoch(folder):
    pipe = TarSamples(folder, epoch_size=5).map(checked_key)
    # A look at the data must not count as an epoch's start.
    next(iter(pipe))
    with pytest.raises(RuntimeError, match="set_epoch"):
        list(DataLoader(pipe, num_workers=1, multiprocessing_context="fork"))


def test_later_passes_agree_between_workers_and_draw_nothing(folder):
    parts = [share(TarSamples(folder, shuffle=True), 3, number).set_seed(1) for number in range(3)]
    before = torch.get_rng_state(), random.getstate()
    passes = [[key for part in parts for key in keys(part)] for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == KEYS and passes[0] != passes[1]
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize(
    ("parts", "sizes"), [((0.9, 0.1), [150, 17]), ((0.2, 0, 0.3, 0.5), [33, 0, 51, 83]), ((7, 160), [7, 160])]
)
def test_a_split_is_exact_disjoint_and_the_same_under_any_shuffle_and_layout(folder, parts, sizes):
    stored = [keys(part) for part in TarSamples(folder).split(*parts, seed=1)]
    assert list(map(len, stored)) == sizes and sorted(itertools.chain(*stored)) == KEYS
    for part, expected in zip(TarSamples(folder, shuffle=True).split(*parts, seed=1), stored, strict=True):
        assert sorted(key for number in range(3) for key in keys(share(part, 3, number))) == expected
        assert [os.path.basename(key) for key in part.keys()] == expected  # noqa: SIM118
    assert keys(TarSamples(folder).split(*parts, seed=2)[0]) != stored[0]


def test_select_and_lookup(folder):
    data = TarSamples(folder, shuffle=True)
    chosen = data.select(torch.tensor([120, 3, 40, 135]))
    assert sorted(keys(chosen)) == keys(chosen[n] for n in range(4)) == [KEYS[n] for n in (3, 40, 120, 135)]
    assert keys(chosen.select([False, True, False, False])) == [KEYS[40]]
    assert keys([data[-1], data[list(data.keys())[135]], data[KEYS[50]], chosen[KEYS[3]]]) == [
        KEYS[n] for n in (-1, 135, 50, 3)
    ]
    for call, error in [
        (lambda: data[167], IndexError),
        (lambda: chosen[KEYS[4]], KeyError),
        (lambda: data.select([1, 167]), IndexError),
        (lambda: data.select([1, 1]), ValueError),
        (lambda: data.select([0.5]), TypeError),
        (lambda: data.split(0.8, 0.1), ValueError),
    ]:
        with pytest.raises(error):
            call()


def test_join_adds_fields_under_one_order_and_checks_the_keys(folder, tmp_path):
    for number, own in enumerate([KEYS[:100], KEYS[100:]]):
        write_tar(tmp_path / f"{number}.tar", [key + ".npy" for key in own])
    joined = TarSamples(tmp_path, shuffle=True).join(TarSamples(folder, shuffle=True))
    parts = joined.split(0.5, 0.5)
    samples = [sample for part in parts for number in range(2) for sample in share(part, 2, number)]
    assert {tuple(sample) for sample in [*samples, joined[5]]} == {("__key__", ".npy", ".jpg", ".json")}
    assert sorted(found := keys(samples)) == KEYS != found
    write_tar(tmp_path / "1.tar", [key + ".npy" for key in reversed(KEYS[100:])])
    with pytest.raises(ValueError, match=rf"key '{KEYS[-1]}' in one source and '{KEYS[100]}' in the other"):
        list(TarSamples(tmp_path).join(TarSamples(folder)))
    with pytest.raises(ValueError, match="100 and 167 samples"):
        TarSamples(tmp_path / "0.tar").join(TarSamples(folder))
