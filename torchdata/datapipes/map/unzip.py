"""Splits a map-style pipe into its columns."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import MapDataPipe, functional_datapipe

from torchdata.datapipes._base import MapPipe
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.lengths import input_length
from torchdata.datapipes.utils.unzipping import kept_columns, missing_column


class _Column(MapPipe[Any]):
    def __init__(self, source_datapipe: MapDataPipe, column: int) -> None:
        self.source_datapipe = source_datapipe
        self.column = column

    def __getitem__(self, index: Any) -> Any:
        item = self.source_datapipe[index]
        try:
            return item[self.column]
        except IndexError as error:
            # An IndexError would pass for the end of the data.
            raise ValueError(missing_column(self.column)) from error

    def __len__(self) -> int:
        return input_length(self, self.source_datapipe)


@functional_datapipe("unzip")
class UnZipper(MapPipe[Any]):
    """Split sequences of `sequence_length` values into a list of pipes, one per column not in `columns_to_skip`.

    >>> from torchdata.datapipes.map import SequenceWrapper
    >>> numbers, letters = SequenceWrapper([(1, "a"), (2, "b")]).unzip(2)
    >>> numbers[0], letters[1]
    (1, 'b')

    Each column reads the source for itself. Put `in_memory_cache()` before it if that is costly.
    """

    def __new__(  # type: ignore[misc]
        cls, source_datapipe: MapDataPipe, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[MapDataPipe]:
        columns = kept_columns(at_least(1, "UnZipper", "sequence_length", sequence_length), columns_to_skip)
        return [_Column(source_datapipe, column) for column in columns]
