"""Reads a map-style pipe as a stream."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import MapDataPipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes.utils.lengths import input_length


class MapToIterConverter(Pipe[T_co]):
    """Yield a map-style pipe's values at `indices`, by default 0 to its length (`to_iter_datapipe`).

    >>> from torchdata.datapipes.map import SequenceWrapper
    >>> list(SequenceWrapper({"a": 1, "b": 2}).to_iter_datapipe(indices=["b", "a"]))
    [2, 1]
    """

    def __init__(self, datapipe: MapDataPipe[T_co], indices: Iterable[Any] | None = None) -> None:
        if not isinstance(datapipe, MapDataPipe):
            raise TypeError(f"MapToIterConverter can only apply on MapDataPipe, but got {type(datapipe).__name__}.")
        if isinstance(indices, Iterator):
            raise TypeError("MapToIterConverter reads `indices` in every pass. Give it a list, not an iterator.")
        self.datapipe = datapipe
        self._indices = range(len(datapipe)) if indices is None else indices  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T_co]:
        for index in self._indices:
            yield self.datapipe[index]

    def __len__(self) -> int:
        return input_length(self, self._indices)


# The decorator would register it on IterDataPipe.
MapDataPipe.register_datapipe_as_function("to_iter_datapipe", MapToIterConverter)
