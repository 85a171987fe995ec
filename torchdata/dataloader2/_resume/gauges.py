"""Reads counters along a pipeline as they stood when its latest output was made."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torchdata.dataloader2._resume.position import Readings

# The names of readings. Those that end in a space are followed by the stage's own name.
# Items that have left the chain, and that have left its source.
ITEMS, TAKEN = "items", "taken"
# Items that entered a stage, less those that left it; and bad samples or files that a pipe elsewhere has skipped.
DROPPED, SKIPPED = "dropped by ", "skipped by "
# Shards that a reader has finished, and items that it has given of the next.
SHARDS, OPEN_SHARD = "shards of ", "open shard of "
# The variables of a stage's function.
STATE = "state of "
# Whether a stage that reads ahead has drawn from the global generators for items that it still holds.
DREW_AHEAD = "drew ahead "
# Which memory caches are loaded, as bits.
CACHES = "caches"
# `Position.shares`, as of the ranks' last vote.
SHARES = "shares"

Layer = Callable[[Iterator[Any]], Iterator[Any]]


class Gauges:
    """Grows along with the pipeline: `read` always belongs to the end of what has been built so far."""

    def __init__(self) -> None:
        self.read: Callable[[], Readings] = dict
        # Readings that seldom change, and that a replay might not come to in the same way. A change calls for a mark.
        self.events: list[str] = []

    def __bool__(self) -> bool:
        return self.read is not dict

    def add(self, name: str, reader: Callable[[], Any], is_event: bool = False) -> None:
        before = self.read

        def read() -> Readings:
            readings = before()
            readings[name] = reader()
            return readings

        self.read = read
        if is_event:
            self.events.append(name)

    def latched(self, items: Iterator[Any]) -> Iterator[Any]:
        """`items`. From now on the readings move only when one of them arrives, and not for one that fails."""
        return self.delayed(lambda items: items)(items)

    def delayed(self, stage: Layer) -> Layer:
        """A one-for-one stage that reads ahead, with each reading held back until its item comes out."""
        if not self:
            return stage
        read, latest = self.read, [self.read()]
        waiting: deque[Readings] = deque()
        self.read = lambda: latest[0].copy()

        def entering(items: Iterator[Any]) -> Iterator[Any]:
            for item in items:
                waiting.append(read())
                yield item

        def leaving(items: Iterator[Any]) -> Iterator[Any]:
            for item in stage(entering(items)):
                # Nothing waits for an item that pads a short rank.
                if waiting:
                    latest[0] = waiting.popleft()
                yield item

        return leaving
