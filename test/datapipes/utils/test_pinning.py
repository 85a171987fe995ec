from collections import OrderedDict, UserDict, UserList, defaultdict, namedtuple
from collections.abc import Mapping, MutableMapping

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


@pytest.mark.parametrize(
    ("method", "passed"),
    [
        (lambda self, *names: names, ()),
        (lambda self, num_threads=None: num_threads, None),
        (lambda self, device=None: device, 0),
        (lambda self, where: where, 0),
    ],
)
def test_only_a_method_that_asks_for_the_device_gets_it(method, passed):
    assert pin_memory_fn(type("Batch", (), {"pin_memory": method})(), 0) == passed


class Frozen(Mapping):
    def __init__(self, *, fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class Thawed(Frozen, MutableMapping):
    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]


def test_a_container_that_cannot_be_rebuilt_becomes_a_plain_one():
    pinned = pin_memory_fn(Frozen(fields={"a": Pinnable()}))
    assert (type(pinned), pinned) == (dict, {"a": "on None"})


@pytest.mark.parametrize(
    "original", [UserDict({0: Pinnable()}), UserList([Pinnable()]), Thawed(fields={0: Pinnable()})], ids=type
)
def test_a_mutable_container_is_copied_with_its_attributes(original):
    original.offsets = [3]
    pinned = pin_memory_fn(original)
    assert (type(pinned), pinned[0], pinned.offsets) == (type(original), "on None", [3])
    assert isinstance(original[0], Pinnable)


def test_a_defaultdict_keeps_its_factory():
    assert pin_memory_fn(defaultdict(list, a=Pinnable()))["b"] == []


def test_a_tensor_is_not_given_the_deprecated_argument(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *arguments: arguments)
    assert pin_memory_fn(torch.ones(1), "cuda:0") == ()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning a tensor needs an accelerator")
def test_tensors_are_pinned():
    assert pin_memory_fn({"x": [torch.ones(2)]})["x"][0].is_pinned()
