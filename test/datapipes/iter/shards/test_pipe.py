import copy
import itertools
import os
import pickle
import random
import warnings
from collections import Counter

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


@pytest.mark.parametrize("seed", range(20))
def test_no_sample_is_lost_or_repeated_over_changes_of_layout(folder, seed):
    rng = random.Random(seed)
    options = {"buffer_size": rng.choice([1, 3, 20, 1000]), "epoch_size": rng.choice([None, None, 100, 400])}
    pipe, epoch = TarSamples(folder, shuffle=rng.random() < 0.8, **options), rng.randrange(3)

    def rest(cuts, number):
        part = share(pipe, len(cuts[-1]), number)
        part.seek(seed, epoch, cuts)
        assert part.position() == cuts[-1][number]
        return part

    delivered, cuts = [], []
    for last_layout in [False] * rng.randint(1, 4) + [True]:
        cuts.append([0] * rng.randint(1, 6))
        for number in range(len(cuts[-1])):
            uninterrupted, own = keys(rest(cuts, number)), []
            for last_stop in False, True:
                part = rest(cuts, number)
                count = None if last_layout and last_stop else rng.randint(0, len(uninterrupted) // 3 + 1)
                own += keys(itertools.islice(part, count))
                assert part.position() == len(own)
                cuts[-1][number] = len(own)
            assert own == uninterrupted[: len(own)]
            delivered += own
    assert Counter(delivered) == Counter(keys(rest([[0]], 0)))
    assert options["epoch_size"] or sorted(delivered) == KEYS


def test_seeds_and_epochs_fix_the_order(folder):
    pipe = TarSamples(folder, shuffle=True, buffer_size=20)

    def order(seed, epoch):
        pipe.set_seed(random.getrandbits(60)).seek(seed, epoch, [])
        return tuple(keys(pipe))

    assert order(1, 0) == order(1, 0)
    assert len({order(1, 0), tuple(keys(pipe)), tuple(keys(pipe)), order(1, 1), order(1, 2), order(2, 0)}) == 6
    assert keys(pipe.set_seed(5)) == keys(pipe.set_seed(5)) != keys(pipe.set_seed(6))
    assert keys(pipe.set_shuffle(False)) == KEYS


def test_a_position_means_the_same_samples_for_good(folder):
    pipe = share(TarSamples(folder, shuffle=True, buffer_size=20), 2, 1)
    pipe.seek(7, 3, [[10, 0, 31], [4, 9]])
    assert keys(pipe)[::12] == ["003-00022", "003-00020", "000-00035", "003-00069", "003-00047"]


def test_unseeded_it_follows_torchs_seed(folder):
    pipe = TarSamples(folder, shuffle=True)
    orders = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        orders.append(keys(copy.deepcopy(pipe)))
    assert orders[0] == orders[1] != orders[2]


def test_later_cycles_agree_between_workers_and_draw_nothing(folder):
    parts = [share(TarSamples(folder, shuffle=True), 3, number) for number in range(3)]
    for part in parts:
        part.seek(1, 2, [[5, 5, 5]])
        list(part)
    before = torch.get_rng_state(), random.getstate()
    assert sorted(key for part in parts for key in keys(part)) == KEYS
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_torchs_dataloader_shards_and_reshuffles_it(folder, workers):
    loader = DataLoader(TarSamples(folder).map(checked_key), batch_size=None, shuffle=True, num_workers=workers)
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == KEYS


@pytest.mark.parametrize("driver", ["seek", "passes", "set_epoch", "persistent"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_short_epochs_go_on_where_the_last_ended(tmp_path, driver):
    pipe = TarSamples(write_shards(tmp_path, 5, 12), shuffle=True, buffer_size=8, epoch_size=20)
    loader = DataLoader(
        pipe.map(checked_key), batch_size=None, num_workers=2, persistent_workers=driver == "persistent"
    )
    epochs = []
    for epoch in range(6):
        if driver == "seek":
            pipe.seek(3, epoch, [])
        elif driver != "passes":
            pipe.set_epoch(epoch)
        epochs.append(keys(pipe) if driver in ("seek", "passes") else list(loader))
    assert len(pipe) == 20 and {len(each) for each in epochs} == {20}
    first, second = sum(epochs[:3], []), sum(epochs[3:], [])  # noqa: RUF017
    assert len(set(first)) == len(set(second)) == 60
    assert set(epochs[0]) != set(epochs[3])


def test_short_epochs_warn_in_torchs_workers_without_set_epoch(folder):
    def fail_on_warnings(worker):
        warnings.simplefilter("error")

    pipe = TarSamples(folder, epoch_size=5).map(checked_key)
    with pytest.raises(UserWarning, match="set_epoch"):
        list(DataLoader(pipe, num_workers=1, worker_init_fn=fail_on_warnings, multiprocessing_context="fork"))


def test_the_fingerprint_lets_data_move(tmp_path):
    def fingerprint(place, counts=(3, 4), **options):
        names = {f"{number}.tar": count for number, count in enumerate(counts)}
        return TarSamples(place, counts=names, **{"shuffle": True, **options}).fingerprint()

    here = fingerprint("data/{0..1}.tar")
    assert here == fingerprint("https://host/other/{0..1}.tar?token=1", cache=tmp_path, cache_bytes=1 << 30)
    changes = {
        "shards": fingerprint("data/{0..1}.tar", (4, 3)),
        "buffer_size": fingerprint("data/{0..1}.tar", buffer_size=5),
        "epoch_size": fingerprint("data/{0..1}.tar", epoch_size=5),
    }
    for name, other in changes.items():
        assert [key for key in here if here[key] != other[key]] == [name]
    assert fingerprint("data/{1,0}.tar", (3, 3)) != fingerprint("data/{0,1}.tar", (3, 3))
    assert fingerprint("data/{0..1}.tar", shuffle=False)["shuffle"] is False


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


def test_a_position_for_another_number_of_shares_is_refused(folder):
    with pytest.raises(ValueError, match="1 shares, but got a position for 2"):
        TarSamples(folder).seek(0, 0, [[0, 0]])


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
