"""Keeps a pipe's input as deep in the graph as it is in torchdata 0.9, where the pipe is made of several.

The loader deals seeds breadth first, so with shufflers on several branches, their depths decide which gets which.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._traits import Traits, same_count


class _Spacer(Stage[T_co]):
    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, looks=False, changes=False)

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        yield from items


def spaced(pipe: Any, levels: int) -> Any:
    """`pipe`, behind `levels` stages that change nothing."""
    for _ in range(levels):
        pipe = _Spacer(pipe)
    return pipe
