"""Pipes that keep results, in memory or on disk."""

from torchdata.datapipes.iter.cache.disk import EndOnDiskCacheHolder, OnDiskCacheHolder
from torchdata.datapipes.iter.cache.memory import InMemoryCacheHolder

__all__ = ["EndOnDiskCacheHolder", "InMemoryCacheHolder", "OnDiskCacheHolder"]
