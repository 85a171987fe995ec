"""Divides the graph's items among the ranks of a `torch.distributed` job."""

from typing import Any, Literal

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph import DataPipe, set_graph_random_seed
from torchdata.dataloader2.graph.sharding import apply_sharding
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.interface import ReadingServiceInterface
from torchdata.dataloader2.reading_service.lockstep import Lockstep
from torchdata.dataloader2.utils.worker import GraphFn
from torchdata.datapipes._ranks import Group, place_among, ranks_of, require_distributed
from torchdata.datapipes.iter import FullSync
from torchdata.datapipes.utils.topology import upstream_of


class DistributedReadingService(ReadingServiceInterface):
    """Shards by rank, and gives all ranks the first rank's seed.

    For workers too, put it before `MultiProcessingReadingService` in a `SequentialReadingService`.

    Args:
        timeout: seconds to wait for the other ranks.
        uneven: what happens when one rank runs out before the others. With "share", it takes items from those that
            have some left. With "drop", the epoch ends on all. With "pad", it yields copies of other ranks' items
            until all have run out. With "keep", each ends by itself.
        process_group: the ranks that divide the data, such as a data-parallel group. By default, all.
    """

    # For a subclass that does not call `__init__`.
    uneven = "share"
    _ranks: tuple[int, ...] | None = None
    # The next three are for the loader. It sets `next_seed` where the ranks have exchanged their seed already.
    group: Group | None = None
    lockstep: Lockstep[Any] | None = None
    next_seed: int | None = None

    def __init__(
        self,
        timeout: float = 1800,
        *,
        uneven: Literal["share", "drop", "pad", "keep"] = "share",
        process_group: Any = None,
    ) -> None:
        if uneven not in ("share", "drop", "pad", "keep"):
            raise ValueError(f"`uneven` must be 'share', 'drop', 'pad' or 'keep', but got {uneven!r}.")
        self._timeout, self.uneven = timeout, uneven
        # Not the group itself, since the loader copies its service by pickling.
        self._ranks = None if process_group is None else ranks_of(process_group)

    def place(self) -> tuple[int, int]:
        """This rank's number among those that divide the data, and how many they are."""
        return place_among(self._ranks)

    def initialize(self, datapipe: DataPipe) -> DataPipe:
        require_distributed("`DistributedReadingService`")
        rank, world_size = self.place()
        apply_sharding(datapipe, world_size, rank, SHARDING_PRIORITIES.DISTRIBUTED)
        self.group = Group(self._timeout, self._ranks)
        source, timeout = (
            (datapipe.datapipe, datapipe.timeout) if type(datapipe) is FullSync else (datapipe, self._timeout)
        )
        self.lockstep = Lockstep(source, timeout, self.uneven)
        # While all ranks are in step: making a group waits in vain for a rank that has failed.
        for pipe, _ in upstream_of(self.lockstep):
            if isinstance(pipe, FullSync):
                pipe.connect(self._ranks)
        return self.lockstep

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: GraphFn | None = None
    ) -> GraphFn | None:
        if self.group is None or self.lockstep is None:
            raise RuntimeError("Call `initialize` before `initialize_iteration`.")
        seed, self.next_seed = self.next_seed, None
        seed_generator.seed(self.group.first_seed(seed_generator.generate_shared_seed()) if seed is None else seed)
        seed_generator.spawn(self.place()[0], inplace=True)
        set_graph_random_seed(self.lockstep, seed_generator)
        return iter_reset_fn

    def finalize(self) -> None:
        if self.group is not None:
            self.group.close()
            self.group = None
