"""Changes that a loader makes to its own copy of a graph."""

import abc
import warnings

from torchdata.dataloader2.graph import DataPipe, list_dps, traverse_dps
from torchdata.dataloader2.graph.utils import has_method
from torchdata.datapipes.iter import EndOnDiskCacheHolder

__all__ = ["Adapter", "CacheTimeout", "Shuffle"]


class Adapter:
    """A function from a graph to a graph. It may edit its argument."""

    @abc.abstractmethod
    def __call__(self, datapipe: DataPipe) -> DataPipe:
        raise NotImplementedError


class Shuffle(Adapter):
    """Turns every shuffling stage on or off; None changes nothing.

    With True, a graph that has no such stage gets a `shuffle()` at its end, and a warning.
    """

    def __init__(self, enable: bool | None = True) -> None:
        self.enable = enable

    def __call__(self, datapipe: DataPipe) -> DataPipe:
        if self.enable is None:
            return datapipe
        pipes = list_dps(traverse_dps(datapipe))
        shufflers = [pipe for pipe in pipes if has_method(pipe, "set_shuffle") and has_method(pipe, "set_seed")]
        for shuffler in shufflers:
            shuffler.set_shuffle(self.enable)
        if shufflers or not self.enable:
            return datapipe
        warnings.warn(
            "`shuffle=True` was set, but the graph has no shuffling stage, so `shuffle()` is added at its end. "
            "Add your own to choose its place and buffer size.",
            stacklevel=2,
        )
        return datapipe.shuffle()


class CacheTimeout(Adapter):
    """Sets how many seconds each `on_disk_cache` waits for a file that another process is making."""

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is None:
            raise ValueError("CacheTimeout needs `timeout`, a number of seconds.")
        self.timeout = timeout

    def __call__(self, datapipe: DataPipe) -> DataPipe:
        for pipe in list_dps(traverse_dps(datapipe)):
            if isinstance(pipe, EndOnDiskCacheHolder):
                pipe.set_timeout(self.timeout)
        return datapipe
