"""Divides the graph's items among the ranks of a `torch.distributed` job."""

from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph import DataPipe, set_graph_random_seed
from torchdata.dataloader2.graph.sharding import apply_sharding
from torchdata.dataloader2.linter import _warn_of_reshuffled_shards
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.interface import ReadingServiceInterface
from torchdata.dataloader2.utils.worker import GraphFn
from torchdata.datapipes._ranks import Group, rank_and_world_size, require_distributed
from torchdata.datapipes.iter import FullSync
from torchdata.datapipes.utils.topology import upstream_of


class DistributedReadingService(ReadingServiceInterface):
    """Shards by rank, gives all ranks rank 0's seed, and ends each epoch on all when the first runs out.

    For workers too, put it before `MultiProcessingReadingService` in a `SequentialReadingService`.

    Args:
        timeout: seconds to wait for the other ranks.
    """

    def __init__(self, timeout: float = 1800) -> None:
        self._timeout = timeout
        self._group: Group | None = None
        self._datapipe: Any = None
        self._syncs: list[FullSync[Any]] = []
        # The seed on which the ranks agreed for this epoch.
        self._shared_seed: int | None = None
        # Set by a loader that replays an epoch: the ranks have agreed before, and need not be in step now.
        self._known_seed: int | None = None

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        require_distributed("`DistributedReadingService`")
        rank, world_size = rank_and_world_size()
        apply_sharding(datapipe, world_size, rank, SHARDING_PRIORITIES.DISTRIBUTED)
        if world_size > 1:
            _warn_of_reshuffled_shards(datapipe)
        self._group = Group(self._timeout)
        self._datapipe = datapipe if isinstance(datapipe, FullSync) else FullSync(datapipe, self._timeout)  # type: ignore[arg-type]
        # While all ranks are in step: making a group waits in vain for a rank that has failed.
        self._syncs = [pipe for pipe, _ in upstream_of(self._datapipe) if isinstance(pipe, FullSync)]
        for pipe in self._syncs:
            pipe._connect()
        return self._datapipe

    def _report_failure(self) -> None:
        """Tell the ranks that wait for this epoch's first vote that it could not start here."""
        for pipe in self._syncs if self._shared_seed is not None else ():
            pipe._report_failure()

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        if self._group is None:
            raise RuntimeError("Call `initialize` before `initialize_iteration`.")
        self._shared_seed, self._known_seed = self._known_seed, None
        if self._shared_seed is None:
            try:
                self._shared_seed = self._group.first_seed(seed_generator.generate_shared_seed())
            except RuntimeError as error:
                raise RuntimeError(
                    f"Another rank has died, has left, or did not start this epoch within {self._timeout} seconds."
                ) from error
        seed_generator.seed(self._shared_seed)
        seed_generator.spawn(rank_and_world_size()[0], inplace=True)
        set_graph_random_seed(self._datapipe, seed_generator)
        return iter_reset_fn

    def finalize(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
