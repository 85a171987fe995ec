"""Pipes that number items."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.arguments import as_integer
from torchdata.datapipes.utils.lengths import SameLength


@functional_datapipe("enumerate")
class Enumerator(SameLength[tuple[int, Any]]):
    """Yield `(index, item)`, counting from `starting_index` in every pass.

    >>> list(IterableWrapper("ab").enumerate(1))
    [(1, 'a'), (2, 'b')]
    """

    def __init__(self, source_datapipe: IterDataPipe, starting_index: int = 0) -> None:
        self.source_datapipe = source_datapipe
        self.starting_index = as_integer("Enumerator", "starting_index", starting_index)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, looks=False, numbers=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        yield from enumerate(items, self.starting_index)


@functional_datapipe("add_index")
class IndexAdder(SameLength[dict[Any, Any]]):
    """Put the position of each dict into it, under the key `index_name`.

    >>> list(IterableWrapper([{"x": "a"}, {"x": "b"}]).add_index())
    [{'x': 'a', 'index': 0}, {'x': 'b', 'index': 1}]

    A dict that already has the key is copied first.
    """

    def __init__(self, source_datapipe: IterDataPipe, index_name: str = "index") -> None:
        self.source_datapipe = source_datapipe
        self.index_name = index_name

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, numbers=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[dict[Any, Any]]:
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                raise NotImplementedError(
                    f"We only support adding index to row or batch in dict type, not {type(item).__name__}. "
                    "Use `enumerate()` for other items."
                )
            # The same dict may come again, after `repeat` or `cycle`, while an earlier one waits in a batch.
            numbered = copy.copy(item) if self.index_name in item else item
            numbered[self.index_name] = index
            yield numbered
