"""The loader's fast path gives the items, order and errors of plain iteration."""

import pickle
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2._resume.process import ProcessGraph
from torchdata.dataloader2._resume.records import EpochSeeds, Start
from torchdata.dataloader2._run.passes import Pass
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar import loader as tar_loader
from torchdata.datapipes.utils.topology import upstream_of


def is_odd(item):
    return len(repr(item)) % 2 == 1


def pair(item):
    return item, item


def fail_on_seven(item):
    if "7" in repr(item):
        raise ValueError("seven")
    return item


def stop_on_seven(item):
    return next(iter([] if "7" in repr(item) else [item]))


def second_of_three(pipe):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(3, 1)
    return pipe


STAGES = {
    "map": lambda pipe: pipe.map(repr),
    "map of a column": lambda pipe: pipe.map(pair).map(repr, input_col=1),
    "filter": lambda pipe: pipe.filter(is_odd),
    "filter of a column": lambda pipe: pipe.map(pair).filter(is_odd, input_col=0),
    "filter with no bool": lambda pipe: pipe.filter(repr),
    "shard": second_of_three,
    "shuffle 1": lambda pipe: pipe.shuffle(buffer_size=1),
    "shuffle 4": lambda pipe: pipe.shuffle(buffer_size=4),
    "shuffle 7": lambda pipe: pipe.shuffle(buffer_size=7),
    "shuffle by a float": lambda pipe: pipe.shuffle(buffer_size=5.0),
    "shuffle off": lambda pipe: pipe.shuffle().set_shuffle(False),
    "batch": lambda pipe: pipe.batch(3, drop_last=True),
    "batch with a rest": lambda pipe: pipe.batch(7, wrapper_class=tuple),
    "unbatch": lambda pipe: pipe.batch(2).unbatch(),
    "collate": lambda pipe: pipe.collate(collate_fn=repr),
    "header": lambda pipe: pipe.header(9),
    "enumerate": lambda pipe: pipe.enumerate(),
    "in batch shuffle": lambda pipe: pipe.batch(3).in_batch_shuffle(),
    "unknown": lambda pipe: pipe.cycle(2),
    "failure": lambda pipe: pipe.map(fail_on_seven),
    "stop": lambda pipe: pipe.map(stop_on_seven),
}


def outcome(make_iterator):
    torch.manual_seed(0)
    items = []
    try:
        items.extend(make_iterator())
    except Exception as error:
        return items, type(error), error.args
    return items


def fast(pipe, profile_as=None):
    graph = ProcessGraph(pipe, ())
    # Later passes are to draw their seeds as they do outside a loader.
    graph.open(Pass(pipe, profile_as), Start(EpochSeeds(later_passes="global")), False, int)
    return graph.items()


def hooked(pipe):
    """The pipes that have been run through torch's iterator hook."""
    return [each for each, _ in upstream_of(pipe) if each._valid_iterator_id is not None]


@settings(max_examples=300)
@given(st.integers(0, 40), st.lists(st.sampled_from(sorted(STAGES)), max_size=5))
def test_generated_chains(count, names):
    pipe = IterableWrapper(range(count))
    for name in names:
        pipe = STAGES[name](pipe)
    copy = pickle.loads(pickle.dumps(pipe))
    assert outcome(lambda: fast(copy)) == outcome(pipe.__iter__)
    assert hooked(pipe)
    assert "unknown" in names or not hooked(copy)


def test_fused_tar_stages(tmp_path):
    pipe = IterableWrapper(write_shards(tmp_path, 3, 9)).open_files("rb").load_from_tar().webdataset()
    pipe = pipe.shuffle(buffer_size=5).map(checked_key)
    expected = outcome(pipe.__iter__)
    assert len(expected) == 27
    with mock.patch.object(tar_loader, "samples_of", wraps=tar_loader.samples_of) as fused_loop:
        assert outcome(lambda: fast(pipe)) == expected
        assert fused_loop.call_count == 3
        # A profile times each stage, so it runs them apart.
        assert outcome(lambda: fast(pipe, 0)) == expected
        assert fused_loop.call_count == 3


def test_torchs_profiler_still_sees_the_stages():
    with torch.profiler.profile() as profiler:
        assert list(DataLoader2(IterableWrapper(range(3)).map(repr))) == ["0", "1", "2"]
    assert any("Mapper" in event.name for event in profiler.events())
