"""A pipe that declares what it does gets a length, the fast path and a quick resume, by public means alone."""

import logging
import re
import zlib
from functools import partial

import pytest

from support.loaders import augment, load, numbers, resumed_after, tallied, tally, workers
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes import Stage, Traits, same_count, traits_of
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, Mapper, ThreadPoolMapper


class Pairs(Stage):
    """A third party's stage: it looks at its items, and makes one of two."""

    def __init__(self, source, path):
        super().__init__(source)
        self.path = path

    def process_items(self, items):
        items = iter(items)
        for pair in zip(items, items, strict=False):
            yield sum(tally(self.path, item) for item in pair)

    def declare_traits(self):
        return Traits(count=lambda count: count // 2, holds=False, settings={})


@pytest.mark.parametrize("service", [None, workers()])
def test_a_third_party_stage(service, tmp_path):
    pipe = Pairs(numbers(1002).shuffle(buffer_size=9), path := tmp_path / "seen").batch(5)
    with DataLoader2(pipe, reading_service=service) as loader:
        assert len(loader) == len(list(loader)) == (100 if service else 101)
        assert service or loader.datapipe.datapipe._valid_iterator_id is None
    rest, loader = resumed_after(90, pipe, service)
    path.unlink()
    assert list(loader) == rest
    assert tallied(path) <= 102 + 90


class Lenient(Stage):
    """A third party's stage that leaves out the items for which a file exists."""

    bad = 0

    def __init__(self, source, folder):
        super().__init__(source)
        self.folder = folder

    def process_items(self, items):
        for item in items:
            if (self.folder / str(item)).exists():
                self.bad += 1
            else:
                yield item

    def declare_traits(self):
        return Traits(holds=False, settings={}, skipped=lambda: self.bad)


def test_what_a_third_party_stage_skips_is_shown_and_checked(tmp_path):
    (tmp_path / "3").touch()
    pipe = Lenient(numbers(40), tmp_path).shuffle(buffer_size=2)
    with DataLoader2(pipe, profile=True) as loader:
        list(loader)
        assert loader.stats()["skipped"] == 1
    _, loader = resumed_after(20, pipe, None)
    (tmp_path / "4").touch()
    with pytest.raises(ValueError, match="1 items were skipped by Lenient 1 in the saved run, and 2 now"):
        list(loader)


class Twice(Stage):
    def __iter__(self):
        yield from self.source_datapipe
        yield from self.source_datapipe

    def declare_traits(self):
        return Traits(drops=False, looks=False, changes=False, settings={}, passes=2)


class Renamed(Mapper):
    def describe(self):
        return "a method that makes no item"


class Doubling(Mapper):
    def __iter__(self):
        for item in self.datapipe:
            yield from [self.fn(item)] * 2


class Lagging(ThreadPoolMapper):
    def process_items(self, items):
        yield from list(super().process_items(items))


def test_a_subclass_inherits_traits_until_it_changes_how_items_are_made():
    source = IterableWrapper([1])
    assert traits_of(Renamed(source, abs)).is_one_for_one
    for changed in Doubling(source, abs), Lagging(source, abs):
        traits = traits_of(changed)
        assert (traits.count, traits.holds, traits.functions) == (None, True, (abs,))
    assert list(DataLoader2(Doubling(source, abs))) == [1, 1]
    assert traits_of(source.map(abs)).count is same_count


def failing_some(path, item):
    if tally(path, item) % 37 == 5:
        raise ValueError
    return item


async def awaited(path, item):
    return tally(path, item)


def is_kept(item):
    return zlib.crc32(repr(item).encode()) % 3 != 0


ENDINGS = {
    "map_or_skip": lambda pipe, path: pipe.map_or_skip(partial(failing_some, path)),
    "threads": lambda pipe, path: pipe.threadpool_map(partial(tally, path), scheduled_tasks=4, max_workers=2),
    "async": lambda pipe, path: pipe.async_map_batches(partial(awaited, path), 7),
    "async batches": lambda pipe, path: pipe.async_map_batches(partial(awaited, path), 2, flatten=False),
    "filter": lambda pipe, path: pipe.map(partial(tally, path)).filter(is_kept).enumerate(),
    "subclass": lambda pipe, path: Renamed(pipe, partial(tally, path)),
    "fields": lambda pipe, path: pipe.map(partial(tally, path)).enumerate().drop(0),
}


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("name", ENDINGS)
def test_at_most_a_tenth_is_decoded_again(name, is_random, service, tmp_path, caplog):
    pipe = ENDINGS[name](numbers(1000).shuffle(buffer_size=20), path := tmp_path / "decoded")
    pipe = (pipe.map(augment) if is_random else pipe).batch(4)
    stop = sum(1 for _ in pipe) * 9 // 10
    rest, loader = resumed_after(stop, pipe, service, fast_forward=True)
    path.unlink()
    assert list(loader) == rest
    # A function that reads ahead may have drawn for items that were not delivered.
    is_slow = is_random and name == "async"
    assert ("in full" in caplog.text, tallied(path) > 110 + 90) == (is_slow, is_slow)


async def drawing(item):
    return augment(item)


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize(
    "pipe",
    [
        numbers(200).async_map_batches(drawing, 7),
        numbers(200).map(augment).threadpool_map(repr, scheduled_tasks=5),
        numbers(200).map_or_skip(augment).filter(is_kept).async_map_batches(drawing, 3).filter(is_kept),
        numbers(200).filter(is_kept).threadpool_map(repr, scheduled_tasks=5).map(augment),
    ],
)
@pytest.mark.parametrize("fast_forward", [None, True])
def test_stages_that_read_ahead_resume_exactly(pipe, service, fast_forward):
    rest, loader = resumed_after(41, pipe, service, fast_forward=fast_forward)
    assert list(loader) == rest


@pytest.mark.parametrize("service", [None, workers(1)])
def test_the_items_that_are_left_may_all_be_bad(service, tmp_path):
    rest, loader = resumed_after(
        5, numbers(6).map_or_skip(partial(failing_some, tmp_path / "seen")), service, fast_forward=True
    )
    assert rest == []
    # The state was taken after the last item, so the next epoch starts at once.
    assert list(loader) == [0, 1, 2, 3, 4]


def test_a_failed_item_is_not_counted_as_dropped(tmp_path):
    def refuse_five(item):
        return item % 2 if item != 5 or (tmp_path / "mended").exists() else 1 / 0

    items = iter(loader := DataLoader2(numbers(10).filter(lambda item: bool(refuse_five(item))), save_graph=True))
    assert [next(items), next(items)] == [1, 3]
    with pytest.raises(ZeroDivisionError):
        next(items)
    (tmp_path / "mended").touch()
    assert list(DataLoader2.from_state(loader.state_dict(), None)) == [5, 7, 9]


class Opaque(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Pure(Stage):
    def __init__(self, source, function):
        super().__init__(source)
        self.function = function

    def process_items(self, items):
        yield from map(self.function, items)

    def declare_traits(self):
        return Traits(count=same_count, drops=False, holds=False, functions=(self.function,), pure=True)


def test_a_stage_may_declare_that_its_function_remembers_nothing(tmp_path):
    rest, loader = resumed_after(90, Pure(numbers(100), partial(tally, path := tmp_path / "seen")), None)
    path.unlink()
    assert (list(loader), tallied(path)) == (rest, 10)


def test_a_third_party_cycle_gives_each_item_once_in_each_pass():
    items = list(load(Twice(IterableWrapper(range(8)).shuffle().sharding_filter())))
    assert sorted(items[:8]) == sorted(items[8:]) == list(range(8))


class Transform:
    def __call__(self, item):
        return item


@pytest.mark.parametrize(
    ("pipe", "words"),
    [
        (numbers(40).map(str).shuffle(), "Shuffler holds items.*Decode after it"),
        (Opaque(numbers(40).map(str)), "Opaque holds items.*give it traits"),
        (numbers(40).map(Transform()), r"Mapper\(Transform\) may remember.*fast_forward=True"),
        (Pure(numbers(40).repeat(2), str), "Repeater yields an object twice"),
    ],
)
def test_a_full_replay_is_logged_once_with_its_remedy(pipe, words, caplog):
    rest, loader = resumed_after(20, pipe, workers())
    with caplog.at_level(logging.INFO, "torchdata.dataloader2"):
        assert list(loader) == rest
    (message,) = caplog.messages
    assert re.search(words, message)


def test_a_long_replay_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr("torchdata.dataloader2._resume.replay._PROGRESS_SECONDS", 0)
    list(resumed_after(3, numbers(5), None)[1])
    assert "replayed 2 of 3 items" in caplog.text


def test_a_declared_total_of_a_third_party():
    class Sized(Stage):
        def process_items(self, items):
            yield from items

        def declare_traits(self):
            return Traits(total=11)

        def __len__(self):
            return 11

    assert len(load(Sized(numbers(12).filter(bool)).map(str), 3)) == 11
