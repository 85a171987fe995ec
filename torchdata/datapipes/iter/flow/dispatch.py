"""Marks the part of a graph that runs once for all workers."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._traits import Traits, same_count


@functional_datapipe("sharding_round_robin_dispatch")
class ShardingRoundRobinDispatcher(Stage[T_co]):
    """Under `MultiProcessingReadingService`, runs the pipes before it once and deals item i to worker i mod n.

    Elsewhere it passes all items on.

    >>> from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
    >>> list(IterableWrapper(range(3)).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING))
    [0, 1, 2]
    """

    def __init__(
        self, source_datapipe: IterDataPipe[T_co], sharding_group_filter: SHARDING_PRIORITIES | None = None
    ) -> None:
        if sharding_group_filter != SHARDING_PRIORITIES.MULTIPROCESSING:
            raise NotImplementedError(
                f"`sharding_round_robin_dispatch` needs `SHARDING_PRIORITIES.MULTIPROCESSING` as its argument, but got "
                f"{sharding_group_filter!r}. To shard between ranks, use `sharding_filter`."
            )
        self.source_datapipe = source_datapipe
        self.sharding_group_filter = sharding_group_filter

    def declare_traits(self) -> Traits:
        return Traits(
            count=same_count, drops=False, holds=False, looks=False, changes=False, settings={"dispatches": True}
        )

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        yield from items
