from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch

from torchdata.datapipes.utils import pin_memory_fn

Pair = namedtuple("Pair", "left right")


class Pinnable:
    def pin_memory(self, device):
        return f"on {device}"


class PinnableWithoutDevice:
    def pin_memory(self):
        return "pinned"


def test_containers_keep_their_types():
    pinned = pin_memory_fn(OrderedDict(a=Pair(Pinnable(), [(PinnableWithoutDevice(), "text", b"raw")])), "gpu")
    assert pinned == {"a": ("on gpu", [("pinned", "text", b"raw")])}
    assert (type(pinned), type(pinned["a"])) == (OrderedDict, Pair)


def test_a_container_that_cannot_be_rebuilt_becomes_a_plain_one():
    pinned = pin_memory_fn(defaultdict(list, a=Pinnable()))
    assert (type(pinned), pinned) == (dict, {"a": "on None"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning a tensor needs an accelerator")
def test_tensors_are_pinned():
    assert pin_memory_fn({"x": [torch.ones(2)]})["x"][0].is_pinned()
