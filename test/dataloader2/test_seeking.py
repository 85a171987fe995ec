"""`TarSamples` resumes at once, under any layout."""

import itertools
import pickle
import random
from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.loaders import InMain, Local, augment, resumed_after, take, tallied, tally, workers
from support.ranks import on_ranks
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2, DistributedReadingService, SequentialReadingService
from torchdata.dataloader2.adapter import Shuffle
from torchdata.datapipes.iter import TarSamples

pytestmark = pytest.mark.filterwarnings("ignore:Rank . drops")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return partial(TarSamples, write_shards(tmp_path_factory.mktemp("shards"), 7, 19), shuffle=True, buffer_size=16)


def is_kept(key):
    return key[-1] != "3"


def refuse_some(key):
    return key if key[-1] != "7" else 1 / 0


def all_keys(source, is_filtered=False):
    keys = sorted(map(checked_key, source()))
    return [key for key in keys if key[-1] not in "37"] if is_filtered else keys


def make_loader(source, count, batch, is_filtered=False, uneven=None, has_thread=False):
    pipe = source().map(checked_key)
    pipe = (pipe.filter(is_kept).map_or_skip(refuse_some) if is_filtered else pipe).batch(batch)
    pipe = InMain(pipe).prefetch(2) if has_thread else pipe
    services = ([DistributedReadingService(60, uneven=uneven)] if uneven else []) + [workers(count)] * bool(count)
    return DataLoader2(pipe, reading_service=SequentialReadingService(*services), save_graph=False)


def go_on(loader, state, steps):
    """The samples of so many batches, the state after them, and whether the epoch has ended."""
    with loader:
        loader.seed(3)
        if state is not None:
            loader.load_state_dict(pickle.loads(state))
        batches = list(itertools.islice(loader, steps))
        return [key for batch in batches for key in batch], pickle.dumps(loader.state_dict())


@settings(max_examples=25)
@given(
    layouts=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4), st.booleans()), min_size=2, max_size=4),
    stops=st.lists(st.integers(0, 8), min_size=3, max_size=3),
    is_filtered=st.booleans(),
)
def test_any_stops_and_workers_give_each_sample_once(source, layouts, stops, is_filtered):
    seen, state = [], None
    for (count, batch, has_thread), steps in zip(layouts, [*stops[: len(layouts) - 1], None], strict=True):
        keys, state = go_on(make_loader(source, count, batch, is_filtered, None, has_thread), state, steps)
        seen += keys
    assert sorted(seen) == all_keys(source, is_filtered)


@pytest.mark.parametrize("seed", range(4))
def test_any_stops_and_ranks_give_each_sample_once(source, seed):
    rng, seen, state = random.Random(seed), [], None
    for steps in rng.randint(1, 5), rng.randint(1, 5), rng.randint(1, 3), None:
        ranks, count, batch = rng.randint(1, 3), rng.randint(0, 2), rng.randint(1, 3)
        uneven = "keep" if steps is None else rng.choice(["drop", "pad", "keep"])
        make = partial(make_loader, source, count, batch, True, uneven, rng.random() < 0.5)
        results = on_ranks(lambda _, make=make, state=state, steps=steps: go_on(make(), state, steps), ranks)
        seen += [key for keys, _ in results for key in keys]
        state = rng.choice(results)[1]
        assert len(state) < 3000
    assert sorted(seen) == all_keys(source, True)


@pytest.mark.parametrize("service", [None, workers(), workers(3, worker_prefetch_cnt=0, main_prefetch_cnt=0)])
@pytest.mark.parametrize("stop", [1, 20, 35])
def test_under_the_same_layout_it_is_exact_and_decodes_nothing_again(source, service, stop, tmp_path):
    pipe = source().map(partial(tally, path := tmp_path / "decoded")).map(checked_key).filter(is_kept).map(augment)
    rest, loader = resumed_after(stop, pipe.batch(3), service)
    path.unlink()
    assert list(loader) == rest
    assert tallied(path) <= 133 - 3 * stop


class Jitter:
    def __init__(self):
        self.rng = numpy.random.default_rng(0)

    def __call__(self, sample):
        return checked_key(sample), self.rng.random()


@pytest.mark.parametrize("service", [None, workers()])
def test_a_function_with_a_generator_of_its_own_is_exact(source, service):
    rest, loader = resumed_after(50, source().map(Jitter()), service)
    assert list(loader) == rest


@pytest.mark.parametrize("ending", [lambda pipe: pipe.shuffle(buffer_size=5), Local, lambda pipe: pipe.enumerate()])
def test_after_other_stages_it_replays_under_the_same_layout(source, ending):
    rest, loader = resumed_after(50, ending(source().map(checked_key).map(augment)), workers())
    with pytest.raises(ValueError, match="saved with 2 workers"):
        DataLoader2.from_state(loader.state_dict(), workers(3))
    assert list(loader) == rest


def test_one_ranks_state_resumes_all_exactly(source):
    service = SequentialReadingService(DistributedReadingService(60), workers())

    def save(rank):
        with DataLoader2(source().map(checked_key).map(augment).batch(3), reading_service=service) as loader:
            take(items := iter(loader), 7)
            return loader.state_dict(), [len(loader), list(items)]

    saved = on_ranks(save)

    def resume(rank):
        with DataLoader2.from_state(saved[0][0], service) as loader:
            return [len(loader), list(loader)]

    assert on_ranks(resume) == [rest for _, rest in saved]
    assert [length - len(rest) for _, (length, rest) in saved] == [7, 7]


@pytest.mark.skipif(torch.__version__ < "2.4", reason="no partial load in `torch.distributed.checkpoint`")
def test_more_ranks_through_distributed_checkpoint(source, tmp_path):
    from torch.distributed import checkpoint

    def save(rank):
        with make_loader(source, 1, 2, uneven="keep") as loader:
            batches = take(iter(loader), 5)
            checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
            return batches

    def resume(rank):
        with make_loader(source, 0, 2, uneven="keep") as loader:
            planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
            checkpoint.load({"loader": loader}, checkpoint_id=tmp_path, planner=planner)
            return list(loader)

    batches = [batch for each in on_ranks(save, 2) + on_ranks(resume, 3) for batch in each]
    assert sorted(key for batch in batches for key in batch) == all_keys(source)


def test_epochs_of_a_set_size_go_on_across_a_checkpoint_and_a_layout(source):
    make = partial(make_loader, partial(source, shuffle=False, epoch_size=50))
    first, state = go_on(make(2, 1), None, None)
    second, state = go_on(make(3, 1), state, 20)
    third, state = go_on(make(0, 2), state, None)
    assert [sorted(first), sorted(second + third)] == [all_keys(source)[:50], all_keys(source)[50:100]]


def test_it_follows_the_seed_and_the_shuffle_adapter(source):
    def epochs(seed, adapter=None):
        with DataLoader2(source().map(checked_key), adapter) as loader:
            loader.seed(seed)
            return [list(loader), list(loader)]

    assert epochs(1) == epochs(1)
    assert len({tuple(each) for each in epochs(1) + epochs(2)}) == 4
    assert epochs(1, Shuffle(False)) == [all_keys(source)] * 2


def test_other_shards_or_another_buffer_are_refused(source):
    _, state = go_on(make_loader(source, 0, 2), None, 3)
    with pytest.raises(ValueError, match="TarSamples's buffer_size was 16, and is 17"):
        go_on(make_loader(partial(source, buffer_size=17), 0, 2), state, 3)
    with pytest.raises(ValueError, match="followed by a stage that holds"):
        go_on(make_loader(lambda: source().shuffle(), 0, 2), state, 3)


class RarelyChanging:
    def __init__(self):
        self.level = 0

    def __call__(self, sample):
        self.level += checked_key(sample).endswith("005-00007")
        return self.level


def test_a_variable_that_seldom_changes_is_restored(source):
    for stop in range(103, 106):
        rest, loader = resumed_after(stop, source(shuffle=False).map(RarelyChanging()), workers(1))
        assert list(loader) == rest == [1] * (133 - stop)


def test_random_numbers_in_a_thread_are_repeatable_and_a_resume_says_that_they_differ(source, caplog):
    pipe = source().map(checked_key).map(augment).prefetch(4).batch(2)

    def epoch():
        with DataLoader2(pipe, reading_service=workers()) as loader:
            loader.seed(1)
            return list(loader)

    assert epoch() == epoch()
    rest, loader = resumed_after(9, pipe, workers())
    assert [[item[0] for item in batch] for batch in loader] == [[item[0] for item in batch] for batch in rest]
    assert "not the same random numbers" in caplog.text
