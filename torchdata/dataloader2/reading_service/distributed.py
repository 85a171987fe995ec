"""Divides the graph's items among the ranks of a `torch.distributed` job."""

from typing import Any, Literal

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph import DataPipe, set_graph_random_seed
from torchdata.dataloader2.graph.sharding import apply_sharding
from torchdata.dataloader2.linter import _warn_of_reshuffled_shards
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.interface import ReadingServiceInterface
from torchdata.dataloader2.utils.worker import GraphFn
from torchdata.datapipes._ranks import Group, place_among, ranks_of, require_distributed
from torchdata.datapipes.iter import FullSync
from torchdata.datapipes.utils.topology import upstream_of


class DistributedReadingService(ReadingServiceInterface):
    """Shards by rank, and gives all ranks the first rank's seed.

    For workers too, put it before `MultiProcessingReadingService` in a `SequentialReadingService`.

    Args:
        timeout: seconds to wait for the other ranks.
        uneven: what happens when one rank runs out before the others. With "drop", the epoch ends on all. With "pad",
            it yields copies of other ranks' items until all have run out. With "keep", each ends by itself.
        process_group: the ranks that divide the data, such as a data-parallel group. By default, all.
    """

    # For a subclass that does not call `__init__`, and a service that an earlier release has pickled.
    _uneven = "drop"
    _ranks: tuple[int, ...] | None = None

    def __init__(
        self, timeout: float = 1800, *, uneven: Literal["drop", "pad", "keep"] = "drop", process_group: Any = None
    ) -> None:
        if uneven not in ("drop", "pad", "keep"):
            raise ValueError(f"`uneven` must be 'drop', 'pad' or 'keep', but got {uneven!r}.")
        self._timeout, self._uneven = timeout, uneven
        # Not the group itself, since the loader copies its service by pickling.
        self._ranks = None if process_group is None else ranks_of(process_group)
        self._group: Group | None = None
        self._datapipe: Any = None
        self._syncs: list[FullSync[Any]] = []
        # The seed on which the ranks agreed for this epoch.
        self._shared_seed: int | None = None
        # Set by a loader that replays an epoch: the ranks have agreed before, and need not be in step now.
        self._known_seed: int | None = None

    def _place(self) -> tuple[int, int]:
        return place_among(self._ranks)

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        require_distributed("`DistributedReadingService`")
        rank, world_size = self._place()
        apply_sharding(datapipe, world_size, rank, SHARDING_PRIORITIES.DISTRIBUTED)
        if world_size > 1:
            _warn_of_reshuffled_shards(datapipe)
        self._group = Group(self._timeout, self._ranks)
        self._datapipe = datapipe if isinstance(datapipe, FullSync) else FullSync(datapipe, self._timeout)  # type: ignore[arg-type]
        # While all ranks are in step: making a group waits in vain for a rank that has failed.
        self._syncs = [pipe for pipe, _ in upstream_of(self._datapipe) if isinstance(pipe, FullSync)]
        for pipe in self._syncs:
            pipe._connect(self._ranks)
        self._datapipe._uneven = self._uneven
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
            self._shared_seed = self._group.first_seed(seed_generator.generate_shared_seed())
        seed_generator.seed(self._shared_seed)
        seed_generator.spawn(self._place()[0], inplace=True)
        set_graph_random_seed(self._datapipe, seed_generator)
        return iter_reset_fn

    def finalize(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
