"""Pipes that form batches or rearrange what is in them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataChunk, IterDataPipe, functional_datapipe

from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.items.shuffling import Shuffling
from torchdata.datapipes.utils.arguments import checked_columns
from torchdata.datapipes.utils.lengths import SameLength


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, the last perhaps shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        # An iterator that has ended is not asked again: some users' iterators would restart.
        last = len(batch) < size
        yield batch
        if last:
            return


@functional_datapipe("in_batch_shuffle")
class InBatchShuffler(Shuffling[DataChunk], SameLength[DataChunk]):
    """Shuffle the items within each batch. The batches keep their order.

    >>> list(IterableWrapper(range(6)).batch(3).in_batch_shuffle().set_seed(0))
    [[1, 2, 0], [4, 5, 3]]

    `set_seed` lasts one pass; an unseeded pass follows `torch.manual_seed`.
    """

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, settings={"shuffle": self._enabled})

    def process_items(self, items: Iterable[Any]) -> Iterator[DataChunk]:
        for batch in items:
            yield DataChunk(self._rng.sample(batch, len(batch))) if self._enabled else batch


@functional_datapipe("rows2columnar")
class Rows2Columnar(SameLength[dict[Any, list[Any]]]):
    """Turn each batch of rows into a dict of columns.

    >>> [dict(batch) for batch in IterableWrapper([(1, "a"), (2, "b")]).batch(2).rows2columnar(["n", "s"])]
    [{'n': [1, 2], 's': ['a', 'b']}]

    `column_names` names the values of list rows, and selects from dict rows. A value that a row lacks is None.
    """

    def __init__(self, source_datapipe: IterDataPipe, column_names: Sequence[Any] | None = None) -> None:
        self.source_datapipe = source_datapipe
        self.column_names = checked_columns("Rows2Columnar", "column_names", column_names) or []

    def _cells(self, row: Any) -> Iterable[tuple[Any, Any]]:
        names = self.column_names
        if isinstance(row, dict):
            return [(name, row[name]) for name in names] if names else row.items()
        values = list(row)
        if len(values) > len(names):
            raise IndexError(f"rows2columnar got a row of {len(values)} values. Name each in `column_names`: {names}.")
        return zip(names, values, strict=False)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[dict[Any, list[Any]]]:
        for batch in items:
            rows = [dict(self._cells(row)) for row in batch]
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            yield defaultdict(list, {name: [row.get(name) for row in rows] for name in names})
