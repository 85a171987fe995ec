"""A checkpoint meets a script that has been edited since."""

import collections
import pickle
import tracemalloc
import warnings
import zlib
from functools import partial

import numpy
import pytest
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper

from support import stored_states
from support.loaders import InMain, Rotating, augment, dispatched, numbers, take, workers
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2._resume import migration
from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe


def tag(label, item):
    return item, label


def pipeline(source, label=1, buffer=8, batch=2, edit=lambda pipe: pipe):
    pipe = source.shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset().shuffle(buffer_size=buffer)
    return edit(pipe.map(checked_key)).map(partial(tag, label)).batch(batch)


def own(pipe, service=None):
    return DataLoader2(pipe, reading_service=service)


def saved_after(count, loader):
    with loader:
        items = iter(loader)
        take(items, count)
        return loader.state_dict(), list(items)


def unpacked(state):
    return repr(state).encode() + zlib.decompressobj().decompress(state["rank_0"]["position"])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old").mkdir()
    write_shards(tmp_path / "old", 4, 10)
    return tmp_path / "old"


@pytest.mark.parametrize("save_graph", [False, True])
@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize(
    "edit", [lambda pipe: pipe.map(str), lambda pipe: pipe.map_or_skip(str), lambda pipe: pipe.threadpool_map(str)]
)
def test_maps_may_change_and_the_data_may_move(folder, save_graph, service, edit):
    loader = DataLoader2(pipeline(FileLister(str(folder))), reading_service=service, save_graph=save_graph)
    state, rest = saved_after(7, loader)
    moved = sorted(map(str, folder.rename(folder.parent / "new").iterdir()))
    with own(pipeline(IterableWrapper(moved), label=2, edit=edit), service) as loader, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loader.load_state_dict(state)
        assert loader.state_dict()["serialized_datapipe"] is None
        assert list(loader) == [[(key, 2) for key, _ in batch] for batch in rest]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch": 3}, "Batcher's batch_size was 2, and is 3"),
        ({"buffer": 9}, "Shuffler's buffer_size was 8, and is 9"),
        ({"edit": lambda pipe: pipe.shuffle()}, "Shuffler has been added"),
        ({"edit": lambda pipe: pipe.filter(bool)}, "Filter has been added"),
        ({"files": lambda paths: paths[1:]}, "list of files.*had 4 entries, and has 3"),
        ({"files": lambda paths: paths[::-1]}, "list of files.*other names"),
    ],
)
def test_a_change_of_order_is_refused_by_name(folder, options, words):
    paths, options = sorted(map(str, folder.iterdir())), dict(options)
    state, _ = saved_after(3, own(pipeline(IterableWrapper(paths))))
    loader = own(pipeline(IterableWrapper(options.pop("files", list)(paths)), **options))
    with pytest.raises(ValueError, match=f"{words}.*restart_epoch=True"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, restart_epoch=True)
    assert sum(map(len, loader)) >= 30


def test_a_map_that_gives_a_shuffle_another_seed_is_refused():
    def mix(edit):
        return edit(numbers(9).shuffle()).zip(
            IterableWrapper(range(9)).shuffle().map(str), IterableWrapper("abc").shuffle()
        )

    state, _ = saved_after(1, own(mix(lambda pipe: pipe)))
    with pytest.raises(ValueError, match="order of seeding"):
        own(mix(lambda pipe: pipe.map(str).map(str))).load_state_dict(state)


def test_between_epochs_anything_may_change():
    list(loader := own(numbers(6).batch(2)))
    edited = own(numbers(9).batch(3))
    edited.load_state_dict(loader.state_dict())
    assert len(list(edited)) == 3


def fails_on(bad, item):
    return 1 // (item not in bad) * item


def test_a_decoder_that_has_been_mended_shifts_nothing():
    state, rest = saved_after(300, own(numbers(400).map_or_skip(partial(fails_on, (298, 299))), workers(1)))
    with own(numbers(400).map_or_skip(partial(fails_on, ())), workers(1)) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=r"replay differs.*fast_forward=True"):
            iter(loader)
        loader.load_state_dict(state, fast_forward=True)
        assert list(loader) == rest
    with own(numbers(400).map(abs), workers(1)) as loader, pytest.raises(ValueError, match="dropped by MapOrSkip"):
        loader.load_state_dict(state, fast_forward=True)
        iter(loader)


class Signing:
    def __init__(self):
        self.url, self.calls = "", 0

    def __call__(self, item):
        self.url, self.calls = "https://host/a?signature=SECRET", self.calls + 1
        return self.calls


def test_the_state_holds_no_code_and_no_credential():
    def make():
        return own(IterableWrapper(["https://user:SECRET@host/a.tar?key=SECRET"] * 3).map(augment).map(Signing()))

    list(loader := make())
    state, _ = saved_after(1, loader)
    assert not any(word in unpacked(state) for word in (b"SECRET", b"augment", b"host"))
    with pytest.raises(ValueError, match=r"fn.url had changed.*may be a credential"):
        make().load_state_dict(state)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Declaring:
    def __init__(self, path):
        self.state, self.path = None, path

    def __call__(self, item):
        self.state = Bomb(self.path)
        return item

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_loading_runs_no_code(tmp_path):
    bomb, pipe = pickle.dumps(Bomb(path := tmp_path / "ran")), numbers(5).map(Declaring(tmp_path / "ran"))
    list(loader := DataLoader2(pipe, save_graph=True))
    state, _ = saved_after(2, loader)
    for edit in (
        {"serialized_datapipe": bomb},
        {"randomness_state": (None, True, bomb, bomb), "rank_0": None},
        {"rank_0": {"position": zlib.compress(bomb)}},
        {"rank_0": None, "any_rank": bomb},
    ):
        with pytest.raises(ValueError, match="damaged"):
            own(pipe).load_state_dict({**state, **edit})
    with pytest.raises(ValueError, match="was not saved"):
        own(pipe).load_state_dict(state)
    (loader := own(pipe)).load_state_dict(state, restart_epoch=True)
    assert len(list(loader)) == 5
    assert not path.exists()


def test_any_damaged_byte_of_the_position_is_a_value_error():
    state, _ = saved_after(2, own(numbers(5)))
    packed = state["rank_0"]["position"]
    for at in range(len(packed)):
        for damaged in packed[:at], packed[:at] + bytes([packed[at] ^ 255]) + packed[at + 1 :]:
            with pytest.raises(ValueError, match="damaged"):
                own(numbers(5)).load_state_dict({**state, "rank_0": {"position": damaged}})


@pytest.mark.parametrize(
    "greedy",
    [
        pickle.NONE + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little"),
        pickle.NONE + pickle.PUT + b"%d\n" % 2**24,
        pickle.BYTEARRAY8 + (2**27).to_bytes(8, "little"),
    ],
)
def test_a_few_damaged_bytes_take_little_memory(greedy):
    state, _ = saved_after(2, own(numbers(5)))
    loader, greedy = own(numbers(5)), pickle.PROTO + b"\5" + greedy + pickle.STOP
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict({**state, "rank_0": {"position": zlib.compress(greedy)}})
        assert migration.outline_of(greedy) is None
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_what_earlier_epochs_changed_follows_its_stage():
    list(loader := own(Rotating(9).map(str)))
    state, rest = saved_after(2, loader)
    (edited := own(Rotating(9).map(abs).map(str))).load_state_dict(state)
    assert list(edited) == rest


def test_a_state_without_a_graph_needs_a_pipeline():
    state, rest = saved_after(2, own(numbers(5)))
    with pytest.raises(ValueError, match="save_graph=True"):
        DataLoader2.from_state(state, None)
    (loader := DataLoader2(numbers(5))).load_state_dict(state)
    assert list(loader) == rest


class TestFormat1OnAnOwnPipeline:
    @pytest.fixture(autouse=True)
    def stored(self, tmp_path, monkeypatch):
        self.state, self.epochs = pickle.loads(stored_states.path(1).read_bytes())["workers"]
        monkeypatch.chdir(tmp_path)
        stored_states.write_data()

    def test_a_map_may_be_added_and_the_sources_that_cannot_be_compared_are_named(self):
        with own(stored_states.pipeline().map(lambda batch: batch[::-1]), workers()) as loader:
            with pytest.warns(UserWarning, match="does not record the items of FileLister or Rotating\\."):
                loader.load_state_dict(self.state)
            assert [list(loader), list(loader)] == [[batch[::-1] for batch in epoch] for epoch in self.epochs]

    @pytest.mark.parametrize(
        ("pipe", "words"),
        [
            (lambda: stored_states.pipeline(batch=3), "Batcher's batch_size was 2, and is 3"),
            (lambda: stored_states.pipeline(buffer=9), "Shuffler's buffer_size was 8, and is 9"),
            (lambda: stored_states.pipeline().shuffle(), "Shuffler has been added"),
        ],
    )
    def test_a_change_of_order_is_refused_by_name(self, pipe, words):
        with pytest.raises(ValueError, match=words):
            own(pipe(), workers()).load_state_dict(self.state)

    def test_a_stage_of_the_users_own_is_a_warning(self):
        with own(Scaling(stored_states.pipeline(), 1), workers()) as loader:
            with pytest.warns(UserWarning, match="format 1"):
                loader.load_state_dict(self.state)
            assert list(loader) == self.epochs[0]

    def test_a_list_is_in_the_state_and_so_is_compared(self):
        (_, _, settings), _ = migration.outline_of(pickle.dumps(IterableWrapper(["a.tar", "b.tar"]).shuffle()))
        assert settings["size"] == 2

    def test_reading_the_graph_runs_no_code(self, tmp_path):
        bomb = Bomb(tmp_path / "ran")
        wrapped = _IterDataPipeSerializationWrapper(IterableWrapper([bomb]))
        for graph in bomb, wrapped, wrapped.batch(2):
            migration.outline_of(pickle.dumps(graph))
        (_, (_, name, settings)) = migration.outline_of(pickle.dumps(IterableWrapper([bomb]).batch(2)))
        assert (name, settings["batch_size"]) == ("Batcher", 2)
        assert not bomb.path.exists()


class Scaling(IterDataPipe):
    def __init__(self, source, factor):
        self.source, self.factor, self.table = source, factor, numpy.full(3, numpy.nan)

    def __iter__(self):
        yield from (item * self.factor for item in self.source)


def split(seed):
    return IterableWrapper(range(20)).random_split({"train": 3, "test": 1}, seed=seed, target="train")


ROWS = [(f"/data/{index}.jpg", index % 2) for index in range(20)]
URLS = [f"https://host/get?id={index}" for index in range(20)]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (IterableWrapper(ROWS), IterableWrapper(ROWS[::-1]), "other names"),
        (IterableWrapper(URLS), IterableWrapper(URLS[::-1]), "other names"),
        (IterableWrapper(numpy.array(URLS)), IterableWrapper(numpy.array(URLS[::-1])), "other names"),
        (split(0), split(1), "seed was 0"),
        (dispatched(numbers(20).shuffle()), dispatched(numbers(20)).shuffle(), "is where"),
        (numbers(20).batch(2), InMain(numbers(20)).batch(2), "Batcher's place was the workers"),
    ],
)
def test_other_changes_of_order_are_refused(before, after, words):
    state, _ = saved_after(3, own(before))
    with pytest.raises(ValueError, match=words):
        own(after).load_state_dict(state)


def test_rows_may_move_and_urls_be_signed_anew():
    state, _ = saved_after(3, own(IterableWrapper(ROWS)))
    moved = [(f"https://host{path}?signature={label}", label) for path, label in ROWS]
    (loader := own(IterableWrapper(moved))).load_state_dict(state)
    assert list(loader) == moved[3:]


def test_a_filter_that_now_drops_other_samples_is_refused():
    state, _ = saved_after(20, own(numbers(90).filter(lambda item: item % 3 > 0).shuffle(buffer_size=4)))
    (loader := own(numbers(90).filter(lambda item: item % 4 > 0).shuffle(buffer_size=4))).load_state_dict(state)
    with pytest.raises(ValueError, match="dropped by Filter"):
        iter(loader)


def test_a_map_or_skip_added_before_a_batch_takes_over_no_count_from_one_after_it():
    def pipe(source):
        return source.batch(2).map(sum).map_or_skip(partial(fails_on, (5,)))

    state, rest = saved_after(6, own(pipe(numbers(30))))
    (loader := own(pipe(numbers(30).map_or_skip(abs)))).load_state_dict(state)
    assert list(loader) == rest


class CountsByUrl:
    def __init__(self):
        self.stats = {"https://host/a?signature=SECRET": Signing()}

    def __call__(self, item):
        return next(iter(self.stats.values()))(item)


def test_a_key_that_is_a_url_stays_out_of_the_state_and_the_log(caplog):
    list(loader := own(numbers(3).map(CountsByUrl())))
    assert b"SECRET" not in unpacked(loader.state_dict())
    list(loader := DataLoader2(numbers(3).map(CountsByUrl()), save_graph=True))
    assert list(DataLoader2.from_state(loader.state_dict(), None)) == [4, 5, 6]
    assert "calls" in caplog.text
    assert "SECRET" not in caplog.text


def test_loading_sets_no_attribute_of_a_class():
    state, _ = saved_after(2, own(numbers(5)))
    sets_attribute = b"ccollections\nCounter\n(N}Vinjected\nK\x01stb."
    with pytest.raises(ValueError, match="damaged"):
        own(numbers(5)).load_state_dict({**state, "rank_0": {"position": zlib.compress(sets_attribute)}})
    assert not hasattr(collections.Counter, "injected")


@pytest.mark.parametrize(
    "edit", [{"outline": (("list", "name", None),)}, {"next_origin": {"changes": ([],)}}, {"seed": "3"}, {"other": 1}]
)
def test_malformed_records_count_as_damage(edit):
    state, _ = saved_after(2, own(numbers(5)))
    fields = pickle.loads(zlib.decompress(state["rank_0"]["position"]))
    fields["checkpoint"].update(edit)
    with pytest.raises(ValueError, match="damaged"):
        own(numbers(5)).load_state_dict({**state, "rank_0": {"position": zlib.compress(pickle.dumps(fields))}})


@pytest.mark.parametrize("save_graph", [False, True])
def test_a_loader_goes_on_with_its_own_pipeline(save_graph):
    state, _ = saved_after(2, DataLoader2(numbers(4).map(partial(tag, "saved")), save_graph=True))
    (loader := DataLoader2(numbers(4).map(partial(tag, "own")), save_graph=save_graph)).load_state_dict(state)
    assert list(loader) == [(2, "own"), (3, "own")]


def test_another_number_in_a_pipe_that_declares_no_settings_is_refused():
    state, _ = saved_after(2, own(Scaling(numbers(5), 2)))
    with pytest.raises(ValueError, match="Scaling's factor was 2, and is 3"):
        own(Scaling(numbers(5), 3)).load_state_dict(state)
