"""The stored form of a state, and what happens to one that does not fit."""

import io
import pickle
import pickletools
import zlib

import pytest
import torch

from support import stored_states
from support.loaders import Rotating, augment, dispatched, load, numbers, take, workers
from support.programs import python
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2._resume.state import FORMAT_VERSION
from torchdata.dataloader2.adapter import Adapter
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

SHUFFLED = IterableWrapper(range(20)).shuffle().sharding_filter()


def saved_after(count, loader):
    """A state, the items before it, and those after."""
    with loader:
        items = iter(loader)
        before = take(items, count)
        return loader.state_dict(), before, list(items)


@pytest.fixture
def saved():
    return saved_after(7, load(SHUFFLED))


def test_a_new_process_resumes(tmp_path):
    state, _, rest = saved_after(9, load(dispatched(Rotating(30)).shuffle(buffer_size=4).map(augment)))
    torch.save(state, tmp_path / "state.pt")
    program = "from support.loaders import *; state = torch.load('state.pt', weights_only=False)\n"
    program += "print(list(DataLoader2.from_state(state, workers())))"
    assert python("-c", program, cwd=tmp_path).stdout.strip() == repr(rest)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", stored_states.SERVICES)
def test_stored_states_still_resume(version, name, tmp_path, monkeypatch):
    state, epochs = pickle.loads(stored_states.path(version).read_bytes())[name]
    assert state["format_version"] == version
    monkeypatch.chdir(tmp_path)
    stored_states.write_data()
    with DataLoader2.from_state(state, stored_states.SERVICES[name]) as loader:
        assert [list(loader), list(loader)] == epochs


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["ledger", "source"])
def test_stored_states_without_a_graph_still_resume(version, name, tmp_path, monkeypatch):
    state, epochs = pickle.loads(stored_states.path(version).read_bytes())[name]
    monkeypatch.chdir(tmp_path)
    stored_states.write_data()
    with stored_states.own_loaders(2)[name] as loader:
        loader.load_state_dict(state)
        found = [list(loader), list(loader)]
    if (name, version) == ("source", 2):
        # The rest of the saved epoch has the same samples. A seed now gives another order, and other random numbers.
        assert [key for key, *_ in found[0]] == [key for key, *_ in epochs[0]]
        assert sorted(key for key, *_ in found[1]) == sorted(key for key, *_ in epochs[1])
    else:
        assert found == epochs


@pytest.mark.skipif(torch.__version__ < "2.5", reason="`weights_only` does not accept bytes")
def test_a_state_is_plain_data(saved):
    file = io.BytesIO()
    torch.save(saved[0], file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == saved[0]
    position = zlib.decompress(saved[0]["rank_0"]["position"])
    assert not [opcode for opcode, _, _ in pickletools.genops(position) if "GLOBAL" in opcode.name]


def test_the_position_is_small_whatever_the_buffer_holds():
    state, _, _ = saved_after(900, load(numbers(5000).map(str).shuffle(buffer_size=2000).map(augment)))
    assert len(state["rank_0"]["position"]) < 2 * 12_000


def test_a_loaded_state_comes_back_equal(saved):
    loader = DataLoader2(None, reading_service=workers())
    loader.load_state_dict(saved[0])
    assert loader.state_dict() == saved[0]
    assert saved[0]["reading_service_state"] is None


@pytest.mark.parametrize("asks_again", [False, True])
def test_a_state_loads_until_an_item_has_been_taken(saved, asks_again):
    with load(SHUFFLED) as loader:
        items = iter(loader)
        loader.load_state_dict(saved[0])
        assert list(loader if asks_again else items) == saved[2]
        with pytest.raises(RuntimeError, match="has yielded items"):
            loader.load_state_dict(saved[0])


class Negate(Adapter):
    def __call__(self, datapipe):
        return datapipe.map(int.__neg__)


def test_adapters_apply_once():
    loader = DataLoader2(numbers(3), Negate())
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [0, -1, -2]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("edit", "count", "words"),
    [
        (lambda state: {}, 3, "saved with 2 workers, and this loader has 3"),
        (lambda state: {"format_version": 99}, 2, "version 99 is newer"),
        (lambda state: {"format_version": None}, 2, "damaged"),
        (lambda state: {"rank_0": None}, 2, "damaged"),
        (lambda state: {"rank_0": {"position": flipped(state["rank_0"]["position"], 50)}}, 2, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_can_be_restarted(saved, edit, count, words):
    state, before, rest = saved
    state = {**state, **edit(state)}
    loader = load(SHUFFLED, count)
    with pytest.raises(ValueError, match=f"{words}.*restart_epoch=True"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, restart_epoch=True)
    assert list(loader) == before + rest


@pytest.mark.parametrize("key", ["randomness_state", "epoch_status"])
def test_a_state_beyond_repair_says_so(saved, key):
    with pytest.raises(ValueError, match=r"damaged.*Not even"):
        load(SHUFFLED).load_state_dict({**saved[0], "rank_0": None, key: saved[0][key][:2]}, restart_epoch=True)


def test_something_else_is_no_state():
    with pytest.raises(ValueError, match="no state of a DataLoader2"):
        DataLoader2(None).load_state_dict({"model": {}})


def test_the_old_name_for_restarting(saved):
    state, before, rest = saved
    loader = DataLoader2.from_state(state, workers())
    loader._restore_checkpoint_beginning_of_epoch()
    assert list(DataLoader2.from_state(loader.state_dict(), workers())) == list(loader) == before + rest


def test_between_epochs_a_state_fits_any_layout():
    with load(SHUFFLED) as loader:
        loader.seed(1)
        list(loader)
        after_last = loader.state_dict()
        items = iter(loader)
        before_first = loader.state_dict()
        second = list(items)
    assert [list(DataLoader2.from_state(state, workers(3))) for state in (after_last, before_first)] == [second] * 2


class Lines(IterDataPipe):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        yield from self.path.read_text()


@pytest.mark.parametrize("service", [None, workers()])
def test_a_source_that_ends_before_the_position(service, tmp_path):
    (tmp_path / "data").write_text("abcdefgh")
    state, _, _ = saved_after(
        6, DataLoader2(Lines(tmp_path / "data").sharding_filter().map(str), reading_service=service, save_graph=True)
    )
    (tmp_path / "data").write_text("abc")
    loader = DataLoader2.from_state(state, service)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"has become shorter.*restart_epoch=True"):
            iter(loader)
    loader.load_state_dict(state, restart_epoch=True)
    assert list(loader) == list("abc")


def test_a_state_of_torchdata_0_9_is_refused(old_torchdata, tmp_path):
    program = "import pickle; from torchdata import dataloader2, datapipes\n"
    program += "loader = dataloader2.DataLoader2(datapipes.iter.IterableWrapper('a'))\n"
    program += "pickle.dump(loader.state_dict(), open('old', 'wb'))"
    python("-c", program, path=[old_torchdata], cwd=tmp_path)
    with pytest.raises(ValueError, match=r"written by torchdata 0\.9\.0"):
        DataLoader2(None).load_state_dict(pickle.loads((tmp_path / "old").read_bytes()))


def test_a_state_with_keys_left_out_or_added(saved):
    state, _, rest = saved
    assert list(DataLoader2.from_state({**state, "epoch": 3}, workers())) == rest
    with pytest.raises(ValueError, match=r"keys are missing.*restart_epoch=True"):
        DataLoader2.from_state({key: value for key, value in state.items() if key != "format_version"}, workers())
    old_keys = {key: state[key] for key in ("serialized_datapipe", "reading_service_state", "randomness_state")}
    with pytest.warns(UserWarning, match="holds no position"):
        assert sorted(DataLoader2.from_state(old_keys, workers())) == list(range(20))


def test_a_state_that_is_only_a_graph():
    state = {"serialized_datapipe": pickle.dumps(numbers(3)), "reading_service_state": None}
    assert list(DataLoader2.from_state(state, workers())) == [0, 1, 2]


def test_a_stored_state_of_a_packed_blend_goes_on_with_the_same_rows(tmp_path, monkeypatch):
    state, rows = pickle.loads(stored_states.path("3-blend").read_bytes())
    monkeypatch.chdir(tmp_path)
    stored_states.write_data()
    with stored_states.packed_blend(2, 3) as loader:
        loader.load_state_dict(state)
        assert take(iter(loader), 100) == rows


@pytest.mark.parametrize("name", stored_states.AFTER_A_SOURCE)
def test_stored_states_in_the_first_order_of_tar_samples_go_on_in_it(name, tmp_path, monkeypatch):
    state, rest = pickle.loads(stored_states.path("2-sources").read_bytes())[name]
    monkeypatch.chdir(tmp_path)
    stored_states.write_data()
    for steps in 3, len(rest) - 3:
        with stored_states.loader_after_a_source(name) as loader:
            loader.load_state_dict(state)
            found, state = take(iter(loader), steps), loader.state_dict()
        expected, rest = rest[:steps], rest[steps:]
        assert found == expected or name == "between short epochs"
    if name == "between short epochs":
        # The next epoch has a new order, and the samples that it had before.
        assert len(found) == 12 and set(found) < set(
            pickle.loads(stored_states.path("2-sources").read_bytes())[name][1]
        )
