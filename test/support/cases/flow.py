import pytest
import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper


def synced(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    return IterableWrapper(range(5)).fullsync()


def pinned(request):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return IterableWrapper(torch.eye(5)).pin_memory()


CASES = [
    Case("iter.Prefetcher", lambda _: IterableWrapper(range(5)).prefetch(2), 5),
    Case("iter.PinMemory", pinned, 5),
    Case("iter.FullSync", synced),
    Case(
        "iter.ShardingRoundRobinDispatcher",
        lambda _: IterableWrapper(range(5)).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING),
        5,
    ),
]
