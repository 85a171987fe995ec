"""What we rely on in each of torch's private names. A failure here says what a new torch has changed."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, IterDataPipe

from support.cases.items import numbers
from torchdata.datapipes import _torch


def parity(number):
    return number % 2


def test_each_name_has_a_test():
    assert [name for name in _torch.__all__ if f"test_{name}" not in globals()] == []


@pytest.mark.parametrize("profiled", [False, True])
def test_ITERATION_ATTRIBUTES(profiled):
    pipe = numbers()
    before = set(vars(pipe))
    with torch.autograd.profiler.profile(enabled=profiled):
        list(pipe)
    assert {"_valid_iterator_id"} <= set(vars(pipe)) - before <= _torch.ITERATION_ATTRIBUTES
    # A pickle leaves them out, so torch must find a default for each one that it reads.
    assert all(hasattr(IterDataPipe, name) for name in _torch.ITERATION_ATTRIBUTES - {"_profile_name"})


def test_ChildDataPipe():
    first, second = numbers().fork(2)
    assert type(first) is type(numbers().demux(2, parity)[0]) is _torch.ChildDataPipe
    assert first.main_datapipe is second.main_datapipe
    assert (first.instance_id, second.instance_id) == (0, 1)
    assert list(_torch.ChildDataPipe(first.main_datapipe, 1)) == list(range(6))


def test_ForkContainer():
    source = numbers(3)
    container = _torch.ForkContainer(source, 2, 1)
    assert type(source.fork(2)[0].main_datapipe) is _torch.ForkContainer
    assert container.main_datapipe is source
    first, second = (container.get_next_element_by_instance(branch) for branch in range(2))
    assert [next(first), next(second), next(first)] == [0, 0, 1]
    with pytest.raises(BufferError):
        next(first)


def test_DemuxContainer():
    source = numbers()
    container = _torch.DemuxContainer(source, 2, parity, False, 10)
    assert type(source.demux(2, parity)[0].main_datapipe) is _torch.DemuxContainer
    assert container.main_datapipe is source
    assert [list(container.get_next_element_by_instance(branch)) for branch in range(2)] == [[0, 2, 4], [1, 3, 5]]


def test_SerializationWrapper():
    wrapped = pickle.loads(pickle.dumps(DataLoader(numbers()).dataset))
    assert isinstance(wrapped, _torch.SerializationWrapper)
    assert list(vars(wrapped)["_datapipe"]) == list(range(6))


class Share(_torch.ShardingPoint):
    def apply_sharding(self, num_of_instances, instance_id, sharding_group):
        self.share = num_of_instances, instance_id


def test_ShardingPoint():
    assert torch.utils.data.graph_settings.apply_sharding(Share(), 3, 1).share == (3, 1)


def test_describe_arguments():
    pipe = numbers().map(parity).batch(2)
    assert "batch_size=2" in _torch.describe_arguments(pipe)
    failing = numbers().map(len)
    with pytest.raises(TypeError) as caught:
        list(failing)
    assert str(caught.value).endswith(f"({_torch.describe_arguments(failing)})")


def test_set_worker_info(monkeypatch):
    monkeypatch.setattr(_torch.worker, "_worker_info", None)
    _torch.set_worker_info(id=1, num_workers=2, seed=3, dataset=None)
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.seed) == (1, 2, 3)


def test_default_store():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        _torch.default_store().set("key", "value")
        assert _torch.default_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_plugin_backend_name():
    assert torch.device(_torch.plugin_backend_name()).type == "privateuseone"
