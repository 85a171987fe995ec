from collections import namedtuple

import pytest
import torch

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

Pair = namedtuple("Pair", "image label")


def collated(samples, **options):
    # Not at the end of the graph, where the loader would run it by itself.
    pipe = IterableWrapper(samples).batch(len(samples)).collate(**options).concat(IterableWrapper([]))
    with DataLoader2(pipe) as loader:
        [batch] = loader
    return batch


@pytest.mark.parametrize(
    ("samples", "field"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], r"sample\['b'\]"),
        ([{"a": 1, "b": 2}, {"a": 1}], r"sample\['b'\]"),
        ([(0, {".json": [{"a": 1}]}), (1, {".json": [{"a": 1, "b": 2}]})], r"sample\[1\]\['.json'\]\[0\]\['b'\]"),
        ([Pair(1, 2), (1, 2, 3)], r"sample\[2\]"),
    ],
)
def test_fields_that_only_some_samples_have_are_named(samples, field):
    with pytest.raises(ValueError, match=f"only some samples have {field}"):
        collated(samples)
    assert collated(samples, collate_fn=list) == samples


def test_fields_may_come_in_any_order():
    batch = collated([{"a": 1, "b": Pair([], "x")}, {"b": Pair([], "y"), "a": 2}])
    assert torch.equal(batch["a"], torch.tensor([1, 2])) and list(batch["b"].label) == ["x", "y"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("save_graph", [False, True])
def test_a_collating_loader_resumes(save_graph):
    def loader():
        return DataLoader2(IterableWrapper(range(4)).batch(2).collate(), save_graph=save_graph)

    with loader() as first, loader() as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in second] == [[2, 3]]
