"""Pipes that move items between threads, processes and ranks."""

from torchdata.datapipes.iter.flow.dispatch import ShardingRoundRobinDispatcher
from torchdata.datapipes.iter.flow.fullsync import FullSync
from torchdata.datapipes.iter.flow.prefetch import PinMemory, Prefetcher

__all__ = ["FullSync", "PinMemory", "Prefetcher", "ShardingRoundRobinDispatcher"]
