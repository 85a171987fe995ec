"""What a loader asks of a reading service."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils.worker import GraphFn


class ReadingServiceInterface(ABC):
    """Runs a loader's graph. A loader works on its own copy, so a service must be picklable until `initialize`.

    To support `limit` and `resume`, define `_pause()`, `_resume()` and `_limit(count)`.
    """

    @abstractmethod
    def initialize(self, datapipe: DataPipe) -> DataPipe:
        """Called at the first `iter`. Returns the graph, or any iterable, that the loader is to read."""

    def finalize(self) -> None:  # noqa: B027
        """Called once, at shutdown, even if `initialize` never was."""

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        """Called at the start of each epoch. May return a function for the loader to apply to its graph."""
        return None

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called when an epoch has run out, and at shutdown."""


class CheckpointableReadingServiceInterface(ReadingServiceInterface):
    """A service that saves and restores its own position. The loader then skips no items for it."""

    @abstractmethod
    def checkpoint(self) -> bytes:
        """The service's part of `DataLoader2.state_dict`."""

    @abstractmethod
    def restore(self, datapipe: DataPipe, serialized_state: bytes) -> DataPipe:
        """Called in place of `initialize` when the loader has been given a state."""


class Follower(Protocol):
    """The loader's notes on one child process in one epoch. Orders and notes mean nothing to the runner."""

    # The child's items before the position that it starts from.
    done: int

    def order(self) -> Any:
        """What to tell a child that has run the earlier epochs."""

    def replacement(self, items: int, error: Exception | None = None) -> Any:
        """What to tell a new child that is to go on after `items`. `error` is why another could not."""

    def hear(self, notes: list[Any]) -> None:
        """Take in what has come with the child's items."""

    def next_pass(self) -> None:
        """The child is about to be read again in the same epoch."""


class Runner(Protocol):
    """What a built-in service that runs the graph in other processes hands the loader, as its `_runner`."""

    num_workers: int
    # The workers, and then the dispatcher if there is one.
    children: int
    reads_ahead: bool

    def start(
        self, followers: Sequence[Follower], report: Callable[[Any], None] | None, repeats_seeds: bool
    ) -> tuple[int, list[Any]]:
        """Start an epoch in each child. Returns a number for the epoch, and what each child has to say."""

    def drain(self) -> None:
        """Wait for the end of an epoch that yields nothing."""

    def split(self, count: int) -> list[int]:
        """Each worker's part of the first `count` items."""

    def received(self, child: int) -> int:
        """How many items the child has sent."""

    def summaries(self) -> list[Any]:
        """What each child said at its end, or None if the items before that have not all been read."""

    def conclude(self, orders: Sequence[Any]) -> list[Any]:
        """Stop each child's epoch, and ask for its summary. Empty if the children are gone."""

    def remember(self, number: int, orders: Sequence[Any]) -> None:
        """Have each child that starts from now on first run the last epoch, which has this number, on these orders."""

    def interrupt(self) -> None:
        """Wake a thread that waits for an item of this epoch."""
