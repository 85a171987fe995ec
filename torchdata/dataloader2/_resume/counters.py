"""Reads counters along a pipeline as they stood when its latest output was made."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torchdata.dataloader2._resume.records import Counts

# The names of counts, which states store. Those that end in a space are followed by the stage's own name.
# Items that have left the chain, and that the main process has taken from the workers.
ITEMS, TAKEN = "items", "taken"
# Items that entered a stage, less those that left it; and bad samples or files that a pipe elsewhere has skipped.
DROPPED, SKIPPED = "dropped by ", "skipped by "
# The items that entered a filter, with a checksum of which ones it dropped.
FILTERED = "filtered by "
# Files that a reader of archives has finished, and items that it has given of the next.
FILES, OPEN_FILE = "files of ", "open file of "
# Which memory caches are loaded, as bits; the cursor of a source that seeks; and all ranks' records.
CACHES, CURSOR, RANKS = "caches", "cursor", "ranks"

Layer = Callable[[Iterator[Any]], Iterator[Any]]


class Counters:
    """Grows along with the pipeline: `read` always belongs to the end of what has been built so far."""

    def __init__(self) -> None:
        self._readers: dict[str, Callable[[], Any]] = {}
        self._earlier: _Delay | None = None
        # Counts that seldom change, and that a replay might not come to in the same way. A change calls for a mark.
        self.events: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._readers) or self._earlier is not None

    def add(self, name: str, reader: Callable[[], Any], is_event: bool = False) -> None:
        self._readers[name] = reader
        if is_event:
            self.events.append(name)

    def read(self) -> Counts:
        counts = {} if self._earlier is None else self._earlier.latest.copy()
        for name, reader in self._readers.items():
            counts[name] = reader()
        return counts

    def read_so_far(self) -> Callable[[], Counts]:
        """`read` for this place in the pipeline, whatever is added after it."""
        frozen = copy.copy(self)
        frozen._readers = dict(self._readers)
        return frozen.read

    def delayed(self, stage: Layer, items: Iterator[Any]) -> Iterator[Any]:
        """`items` through a one-for-one stage that reads ahead, with each count held back until its item comes out."""
        if not self:
            return stage(items)
        self._earlier, self._readers = _Delay(self.read_so_far()), {}
        return self._earlier.leaving(stage(self._earlier.entering(items)))

    def latched(self, items: Iterator[Any]) -> Iterator[Any]:
        """`items`. From now on the counts move only when one of them arrives, and not for one that fails."""
        return self.delayed(iter, items)


class _Delay:
    def __init__(self, read: Callable[[], Counts]) -> None:
        self._read, self.latest = read, read()
        self._waiting: deque[Counts] = deque()

    def entering(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._waiting.append(self._read())
            yield item

    def leaving(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self.latest = self._waiting.popleft()
            yield item


def checksum(counts: Counts) -> int | None:
    """One number for which items all filters have dropped. None if that is not known."""
    checks = [value[1] for name, value in counts.items() if name.startswith(FILTERED)]
    return None if None in checks else sum(checks)
