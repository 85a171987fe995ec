"""What a loader asks of a reading service."""

from abc import ABC, abstractmethod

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
