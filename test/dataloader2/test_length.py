import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.loaders import Local, dispatched, load, numbers, workers
from torchdata.dataloader2 import DataLoader2, InProcessReadingService, ReadingServiceInterface
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

STAGES = {
    "batch": lambda pipe: pipe.batch(3),
    "drop last": lambda pipe: pipe.batch(4, drop_last=True),
    "header": lambda pipe: pipe.header(5),
    "shuffle": lambda pipe: pipe.shuffle(),
    "repeat": lambda pipe: pipe.repeat(2),
    "prefetch": lambda pipe: pipe.prefetch(2),
    "concat": lambda pipe: pipe.concat(IterableWrapper("ab")),
}
stages = st.lists(st.sampled_from(sorted(STAGES)), max_size=2)


@pytest.mark.filterwarnings("ignore:The graph has no sharding point")
@given(
    st.integers(0, 30), stages, st.sampled_from(["none", "shard", "dispatch"]), stages, st.booleans(), st.integers(0, 3)
)
def test_the_length_is_the_number_of_items(count, before, division, after, has_local_tail, worker_count):
    pipe = IterableWrapper(range(count))
    for name in before:
        pipe = STAGES[name](pipe)
    pipe = {"none": pipe, "shard": pipe.sharding_filter(), "dispatch": dispatched(pipe)}[division]
    for name in after:
        pipe = STAGES[name](pipe)
    pipe = Local(pipe).batch(2) if has_local_tail else pipe
    with DataLoader2(pipe, reading_service=workers(worker_count) if worker_count else None) as loader:
        assert len(loader) == sum(1 for _ in loader) == len(loader)


def unsized():
    return numbers(12).filter(bool)


def test_set_length_after_a_sharding_point_is_the_total_of_all_workers():
    assert len(load(unsized().set_length(11), 3)) == 11
    assert len(load(unsized().set_length(11).map(str).repeat(2).prefetch(), 3)) == 22
    assert len(load(dispatched(IterableWrapper(range(12)).filter(bool)).set_length(11), 3)) == 11
    assert len(load(Local(unsized()).set_length(11), 3)) == 11


def test_set_length_before_a_sharding_point_is_divided():
    loader = load(IterableWrapper(range(12)).filter(bool).set_length(11).sharding_filter().batch(3), 3)
    assert len(loader) == len(list(loader)) == 5


def test_a_total_cannot_be_batched():
    with pytest.raises(TypeError, match="Move `set_length` to the end"):
        len(load(unsized().set_length(11).batch(3), 3))
    assert len(load(unsized().set_length(11).batch(3), 1)) == 4


class Custom(ReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe


class BrokenLength(IterDataPipe):
    def __iter__(self):
        yield 1

    def __len__(self):
        raise NotImplementedError


class ShardsItself(IterDataPipe):
    def apply_sharding(self, count, index):
        self.share = range(index, 10, count)

    def __iter__(self):
        yield from self.share

    def __len__(self):
        return 10


def unchanged(pipe, *_):
    return pipe


@pytest.mark.parametrize(
    ("pipe", "service", "cause"),
    [
        (unsized().map(str), workers(), r"Filter\(bool\) has none"),
        (unsized().header(100), None, "header"),
        (IterableWrapper(["ab"]).shuffled_flatmap(), None, "ShuffledFlatMapper"),
        (numbers(5), workers(worker_init_fn=unchanged), "worker_init_fn"),
        (numbers(5), workers(worker_reset_fn=unchanged), "worker_reset_fn"),
        (numbers(5), InProcessReadingService(reset_fn=unchanged), "reset_fn"),
        (numbers(5), Custom(), "custom reading service"),
        (BrokenLength(), None, "BrokenLength"),
        (ShardsItself(), workers(), "ShardsItself ignores"),
    ],
)
def test_an_unknown_length_names_the_cause_and_disturbs_nothing(pipe, service, cause):
    with DataLoader2(pipe, reading_service=service) as loader, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(TypeError, match=f"{cause}.*set_length"):
            len(loader)
        assert loader
        assert list(loader)


class Remembering(Local):
    remembered = None

    def is_replicable(self):
        return True

    def __len__(self):
        self.remembered = self.remembered or len(self.source)
        return self.remembered


def test_a_stage_that_remembers_its_length():
    assert len(load(Remembering(numbers(7)))) == 7


def test_empty_and_map_style():
    assert len(DataLoader2(SequenceWrapper("abc"))) == 3
    empty = load(numbers(0))
    assert (len(empty), bool(empty)) == (0, True)


class Fixed(Remembering):
    def __init__(self, source):
        self.source, self.remembered = source, len(source)


def test_a_stage_whose_length_ignores_the_sharding_before_it():
    with pytest.raises(TypeError, match="Fixed ignores the sharding"):
        len(load(Fixed(numbers(10)).batch(2)))
    assert len(load(Fixed(numbers(10)).set_length(10))) == len(load(Fixed(numbers(10)), 1)) == 10
