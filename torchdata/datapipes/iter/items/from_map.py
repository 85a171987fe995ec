"""Reads a map-style pipe as a stream."""

import copy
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

    Dicts and lists are shallow copies, so that `map` with `input_col` leaves the source as it was.
    """

    _unlisted = ("indices",)
    # The iterator given as `indices`, once a pass has used it up. It is pickled, since a copy is used up too.
    _used_up: Iterator[Any] | None = None

    def __init__(self, datapipe: MapDataPipe[T_co], indices: Iterable[Any] | None = None) -> None:
        if not isinstance(datapipe, MapDataPipe):
            raise TypeError(f"MapToIterConverter can only apply on MapDataPipe, but got {type(datapipe).__name__}.")
        self.datapipe = datapipe
        self.indices: Any = range(len(datapipe)) if indices is None else indices  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T_co]:
        if self._used_up is self.indices:
            raise RuntimeError("An earlier pass of to_iter_datapipe used up `indices`. Give a list, not an iterator.")
        for index in self.indices:
            value: Any = self.datapipe[index]
            is_editable = isinstance(value, (dict, list))
            yield copy.copy(value) if is_editable else value
        if isinstance(self.indices, Iterator):
            self._used_up = self.indices

    def __len__(self) -> int:
        return input_length(self, self.indices)


# The decorator would register it on IterDataPipe.
MapDataPipe.register_datapipe_as_function("to_iter_datapipe", MapToIterConverter)
