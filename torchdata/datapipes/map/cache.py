"""Keeps the values of a map-style pipe in memory."""

import functools
from typing import Any

from torch.utils.data import MapDataPipe, functional_datapipe

from torchdata.datapipes._base import MapPipe, T_co
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.lengths import input_length
from torchdata.datapipes.utils.snapshot import snapshot


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(MapPipe[T_co]):
    """Read each index of the source once, and from then on return copies of that value.

    >>> from torchdata.datapipes.map import SequenceWrapper
    >>> cached = SequenceWrapper(["ab", "cd"]).map(print).in_memory_cache()
    >>> values = cached[0], cached[0]
    ab

    The cache has no size limit. It is not pickled, so each worker fills its own.
    """

    _run_state = ("cache",)

    def __init__(self, source_dp: MapDataPipe[T_co]) -> None:
        self.source_dp = source_dp

    @functools.cached_property
    def cache(self) -> dict[Any, T_co]:
        """The values read so far, by index."""
        return {}

    def declare_traits(self) -> Traits:
        return Traits(settings={})

    def __getitem__(self, index: Any) -> T_co:
        if index not in self.cache:
            self.cache[index] = snapshot(self.source_dp[index])
        return snapshot(self.cache[index])

    def __len__(self) -> int:
        return input_length(self, self.source_dp)
