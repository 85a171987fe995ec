"""Pipes that feed several branches from one pass over their source. They share buffers as torch's `fork` does."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._torch import ChildDataPipe, DemuxContainer, ForkContainer
from torchdata.datapipes.utils.arguments import as_integer
from torchdata.datapipes.utils.lengths import SameLength, input_length
from torchdata.datapipes.utils.spacing import spaced
from torchdata.datapipes.utils.unzipping import kept_columns, missing_column


class _Column(ChildDataPipe):
    """A branch that yields one column of what its container hands it."""

    def __init__(self, main_datapipe: IterDataPipe, instance_id: int, column: int) -> None:
        super().__init__(main_datapipe, instance_id)
        self.column = column

    def __iter__(self) -> Iterator[Any]:
        # Not a generator function, so that `iter` itself restarts the branches, as it does those of a fork.
        rows = self.main_datapipe.get_next_element_by_instance(self.instance_id)
        return (self._value(row) for row in rows)

    def _value(self, row: Any) -> Any:
        try:
            return row[self.column]
        except IndexError as error:
            raise IndexError(missing_column(self.column)) from error


class _Dealer(SameLength[tuple[int, Any]]):
    """Yields `(branch, item)`, for each branch in turn."""

    def __init__(self, source_datapipe: IterDataPipe, num_instances: int) -> None:
        self.source_datapipe = source_datapipe
        self.num_instances = num_instances

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        yield from zip(itertools.cycle(range(self.num_instances)), items, strict=False)


class _Hand(_Column):
    """The items that a `_Dealer` gives to one branch."""

    def __len__(self) -> int:
        dealer = self.main_datapipe.main_datapipe
        return len(range(self.instance_id, input_length(self, dealer.source_datapipe), dealer.num_instances))


@functional_datapipe("round_robin_demux")
class RoundRobinDemultiplexer(Pipe[T_co]):
    """Deal items in turn to a list of `num_instances` pipes.

    >>> even, odd = IterableWrapper(range(5)).round_robin_demux(2)
    >>> list(even), list(odd)
    ([0, 2, 4], [1, 3])

    Up to `buffer_size` items (-1: any number) wait for the branches that lag; one more is a BufferError.
    """

    def __new__(  # type: ignore[misc]
        cls, datapipe: IterDataPipe[T_co], num_instances: int, buffer_size: int = 1000
    ) -> list[IterDataPipe[T_co]]:
        count = as_integer("RoundRobinDemultiplexer", "num_instances", num_instances)
        if count < 1:
            # The misspelling is that of torchdata 0.9, whose callers may match this message.
            raise ValueError(f"Expected `num_instaces` of round_robin_demux to be at least 1, but got {count}.")
        if count == 1:
            return [datapipe]
        dealer, branch_of = _Dealer(spaced(datapipe, 1), count), operator.itemgetter(0)
        container = DemuxContainer(dealer, count, branch_of, False, buffer_size)  # type: ignore[abstract]
        return [_Hand(container, branch, column=1) for branch in range(count)]


@functional_datapipe("unzip")
class UnZipper(Pipe[Any]):
    """Split sequences of `sequence_length` values into a list of pipes, one per column not in `columns_to_skip`.

    >>> numbers, letters = IterableWrapper([(1, "a"), (2, "b")]).unzip(2)
    >>> list(numbers), list(letters)
    ([1, 2], ['a', 'b'])

    A branch may lead another by `buffer_size` items (-1: any number); one more is a BufferError. So skip the
    columns that you do not read.
    """

    def __new__(  # type: ignore[misc]
        cls,
        source_datapipe: IterDataPipe,
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> list[IterDataPipe]:
        columns = kept_columns(as_integer("UnZipper", "sequence_length", sequence_length), columns_to_skip)
        container = ForkContainer(source_datapipe, len(columns), buffer_size)  # type: ignore[abstract]
        return [_Column(container, branch, column) for branch, column in enumerate(columns)]
