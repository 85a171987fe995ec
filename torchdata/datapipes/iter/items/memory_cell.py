"""Remembers the last items that passed."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any
from uuid import UUID, uuid4

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes.utils.arguments import at_least


# torchdata 0.9 has the functional form, but exports no class for it.
@functional_datapipe("memory_cell")
class _MemoryCell(Stage[T_co]):
    """Pass items on, and remember the last `remember_elements` of them, each with a unique id."""

    _run_state = ("_recent",)
    _recent: deque[tuple[UUID, Any]] | None = None

    def __init__(self, source_datapipe: IterDataPipe[T_co], remember_elements: int = 1000) -> None:
        self.source_datapipe = source_datapipe
        self.remember_elements = at_least(1, "memory_cell", "remember_elements", remember_elements)

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        recent = self._recent = deque(self._recent or (), self.remember_elements)
        for item in items:
            recent.appendleft((uuid4(), item))
            yield item

    def get_last(self) -> tuple[UUID, Any] | None:
        """The newest `(id, item)`, if there is one."""
        return self._recent[0] if self._recent else None

    def get_buffer(self) -> list[tuple[UUID, Any]]:
        """Each remembered `(id, item)`, newest first."""
        return list(self._recent or ())
