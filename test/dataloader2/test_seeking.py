"""`TarSamples` resumes at once, under any layout."""

import itertools
import pickle
import random
import re
from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.loaders import InMain, Local, augment, resumed_after, take, tallied, tally, workers
from support.programs import ROOT
from support.ranks import on_ranks
from support.shards import checked_key, write_shards, write_tar
from torchdata.dataloader2 import DataLoader2, DistributedReadingService, SequentialReadingService
from torchdata.dataloader2.adapter import Shuffle
from torchdata.datapipes.iter import TarSamples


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
    return DataLoader2(pipe, reading_service=SequentialReadingService(*services))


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
        uneven = "keep" if steps is None else rng.choice(["share", "drop", "pad", "keep"])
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
    rest, loader = resumed_after(50, pipe := ending(source().map(checked_key).map(augment)), workers())
    with pytest.raises(ValueError, match="saved with 2 workers"):
        DataLoader2(pipe, num_workers=3).load_state_dict(loader.state_dict())
    assert list(loader) == rest


def test_one_ranks_state_resumes_all_exactly(source):
    service = SequentialReadingService(DistributedReadingService(60), workers())

    def save(rank):
        with DataLoader2(
            source().map(checked_key).map(augment).batch(3), reading_service=service, save_graph=True
        ) as loader:
            take(items := iter(loader), 7)
            return loader.state_dict(), [len(loader), list(items)]

    saved = on_ranks(save)

    def resume(rank):
        with DataLoader2.from_state(saved[0][0], service) as loader:
            return [len(loader), list(loader)]

    assert on_ranks(resume) == [rest for _, rest in saved]
    assert [length - len(rest) for _, (length, rest) in saved] == [7, 7]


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


@pytest.mark.skipif(torch.__version__ < "2.4", reason="no partial load in `torch.distributed.checkpoint`")
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
def test_other_ranks_through_distributed_checkpoint(source, before, after, tmp_path):
    from torch.distributed import checkpoint

    def run(rank, saves):
        with make_loader(source, 0, 2, uneven="keep") as loader:
            state = {"model": torch.nn.Linear(4, 4).state_dict(), "loader": loader}
            if not saves:
                planner = checkpoint.DefaultLoadPlanner(allow_partial_load=after > before)
                checkpoint.load(state, checkpoint_id=tmp_path, planner=planner)
                return list(loader)
            batches = take(iter(loader), 5)
            checkpoint.save(state, checkpoint_id=tmp_path)
            return batches

    results = on_ranks(partial(run, saves=True), before) + on_ranks(partial(run, saves=False), after)
    assert sorted(key for batches in results for batch in batches for key in batch) == all_keys(source)


def test_other_data_and_other_stages_are_refused_but_not_other_settings(source, tmp_path):
    seen, state = go_on(make_loader(source, 0, 2), None, 3)
    assert sorted(seen + go_on(make_loader(partial(source, buffer_size=17), 0, 2), state, None)[0]) == all_keys(source)
    for other, words in [
        (lambda: source().shuffle(), "followed by a stage that holds"),
        (lambda: source().cycle(), "another source"),
        (lambda: source().split(0.5, 0.5)[0], "subsets differ"),
        (partial(TarSamples, write_shards(tmp_path, 7, 18)), "names or counts differ"),
    ]:
        with pytest.raises(ValueError, match=f"{words}.*restart_epoch=True"):
            go_on(make_loader(other, 0, 2), state, 3)


def test_shards_with_the_same_names_and_sizes_and_other_contents_are_refused(tmp_path):
    for name in "train", "test_":
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "0.tar", [(f"{n}.txt", name.encode()) for n in range(4)])
    next(iter(loader := DataLoader2(TarSamples(tmp_path / "train"))))
    with pytest.raises(ValueError, match="contents differ"):
        DataLoader2(TarSamples(tmp_path / "test_")).load_state_dict(loader.state_dict())


def test_ranks_with_other_lists_of_shards_are_refused(tmp_path):
    paths = write_shards(tmp_path, 2, 3)

    def run(rank):
        with pytest.raises(ValueError, match="same shards in the same order"):
            iter(DataLoader2(TarSamples(paths[:: 1 - 2 * rank]), num_workers=0))
        return True

    assert on_ranks(run) == [True, True]


@pytest.mark.parametrize("shuffle", [False, True])
def test_short_epochs_go_on_whatever_the_seeds_sizes_and_workers(source, shuffle):
    seen, state = [], None
    for epoch, size in enumerate([30, 30, 50, 23]):
        with DataLoader2(source(shuffle=shuffle, epoch_size=size).map(checked_key), num_workers=epoch % 3) as loader:
            loader.load_state_dict(state or loader.state_dict())
            loader.seed(epoch)
            seen += loader
            state = loader.state_dict()
    assert sorted(seen) == all_keys(source)


def test_a_cycle_resumes_at_once_on_other_workers(source, tmp_path):
    def make(count):
        return DataLoader2(source().cycle().map(partial(tally, tmp_path / "read")).map(checked_key), num_workers=count)

    with make(2) as loader:
        seen, state = take(iter(loader), 5 * 133 + 40), loader.state_dict()
    (tmp_path / "read").unlink()
    with make(0) as loader:
        loader.load_state_dict(state)
        seen += take(iter(loader), 93)
    assert (sorted(seen), tallied(tmp_path / "read")) == (sorted(all_keys(source) * 6), 93)


def test_random_numbers_differ_between_items_workers_ranks_and_epochs(source):
    def run(rank):
        with DataLoader2(source().map(checked_key).map(augment), num_workers=2) as loader:
            loader.seed(1)
            return [draws for _ in range(2) for _, *draws in loader]

    columns = zip(*itertools.chain(*on_ranks(run)), strict=True)
    assert [len(set(column)) for column in columns] == [2 * 132] * 3


def test_random_numbers_in_a_thread_of_a_worker_are_exact(source):
    rest, loader = resumed_after(9, source().map(checked_key).map(augment).prefetch(4).batch(2), workers())
    assert list(loader) == rest


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, sample):
        self.calls += 1
        return self.calls


class Declared(Counting):
    def state_dict(self):
        return self.calls

    def load_state_dict(self, calls):
        self.calls = calls


class Naming(Counting):
    """Its variable is text, which a state leaves out."""

    def __call__(self, sample):
        self.calls = f"{self.calls}."
        return len(self.calls)


@pytest.mark.parametrize("kind", [Counting, Declared, Naming])
@pytest.mark.parametrize("count", [0, 2])
def test_a_function_that_remembers_is_exact_on_the_same_workers_and_refused_on_others(source, kind, count):
    rest, loader = resumed_after(20, pipe := source().map(kind()).batch(3), workers(count) if count else None)
    with pytest.raises(ValueError, match=r"cannot be restored.*Mapper.*fast_forward=True"):
        DataLoader2(pipe, num_workers=3).load_state_dict(loader.state_dict())
    assert list(loader) == rest


def test_one_ranks_state_restores_the_functions_of_all(source):
    def run(rank):
        pipe = source().map(Jitter()).map(Counting())
        with DataLoader2(pipe, num_workers=2) as loader:
            take(items := iter(loader), 40)
            states, rest = [loader.state_dict()], list(items)
        torch.distributed.broadcast_object_list(states, 0)
        with DataLoader2(pipe, num_workers=2) as loader:
            loader.load_state_dict(states[0])
            return list(loader) == rest

    assert on_ranks(run) == [True, True]


def test_a_function_after_the_workers_is_restored(source):
    rest, loader = resumed_after(20, InMain(source().map(checked_key)).map(Counting()), workers())
    assert list(loader) == rest == list(range(21, 134))


class Watched(Declared):
    asked = 0

    def state_dict(self):
        Watched.asked += 1
        return self.calls


def test_a_loader_that_never_saves_does_not_ask_at_each_item(source):
    Watched.asked = 0
    assert len(list(DataLoader2(source().map(Watched())))) == 133
    assert Watched.asked < 10


SEEN = set()


def is_new(key):
    return key[-2:] not in SEEN and not SEEN.add(key[-2:])


def test_fast_forward_false_runs_the_functions_again_or_is_refused(source):
    SEEN.clear()
    rest, loader = resumed_after(9, pipe := source().map(checked_key).filter(is_new), None, fast_forward=False)
    with pytest.raises(ValueError, match="fast_forward=False"):
        DataLoader2(pipe, num_workers=2).load_state_dict(loader.state_dict(), fast_forward=False)
    SEEN.clear()
    assert list(loader) == rest


def test_the_manuals_own_source_resumes_on_other_ranks_and_workers():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "writing-pipes.md").read_text(), re.DOTALL)
    exec(
        next(block for block in blocks if "(SeekableSource)" in block),
        names := {"__name__": "page", "DataLoader2": DataLoader2},
    )

    def run(rank, count, state, steps):
        with DataLoader2(names["Rows"](list(range(60))), num_workers=count) as loader:
            loader.load_state_dict(state or loader.state_dict())
            return list(itertools.islice(loader, steps)), loader.state_dict()

    seen, state = [], None
    for ranks, count, steps in (2, 2, 7), (3, 0, 4), (1, 3, None):
        results = on_ranks(partial(run, count=count, state=state, steps=steps), ranks)
        seen, state = seen + [row for rows, _ in results for row in rows], results[0][1]
    assert sorted(seen) == list(range(60)) != seen
