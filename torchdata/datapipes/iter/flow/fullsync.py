"""Ends a pass on all ranks together."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import Group, rank_and_world_size, require_distributed
from torchdata.datapipes.iter.flow.relay import Relay

# Before each item, the ranks vote and the lowest vote wins. A rank that has failed votes -1 - its rank.
_DONE, _HAS_ITEM = 0, 1


@functional_datapipe("fullsync")
class FullSync(Relay[T_co]):
    """Ends the pass on every rank as soon as one has run out, so that none waits for ever in a collective call.

    A rank that fails, dies or gives no item within `timeout` seconds is an error on all.
    `DistributedReadingService` appends this pipe by itself.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> list(IterableWrapper(range(3)).fullsync())
    [0, 1, 2]
    >>> dist.destroy_process_group()
    """

    input_name = "datapipe"
    _run_state = (*Relay._run_state, "_group", "_owes_vote")
    _group: Group | None = None
    _owes_vote = False

    def __init__(self, datapipe: IterDataPipe[T_co], timeout: float = 1800) -> None:
        self.datapipe = datapipe
        self.timeout = timeout

    def is_replicable(self) -> bool:
        """False: only a rank's main process can talk to the other ranks."""
        return False

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        require_distributed("`FullSync`")
        rank, world_size = rank_and_world_size()
        if world_size == 1:
            yield from items
            return
        self._connect()
        # On demand: reading ahead would race with the training loop for the global random generators.
        with self._reading(items, capacity=0) as reader:
            while True:
                self._owes_vote = True
                try:
                    if not reader.wait(self.timeout):
                        raise RuntimeError(
                            f"fullsync: rank {rank} got no item within {self.timeout} seconds. Look for a stalled "
                            f"stage, or raise `timeout`."
                        )
                    taken = reader.take()
                except Exception:
                    self._report_failure()
                    raise
                lowest = self._vote(_HAS_ITEM if taken else _DONE)
                if lowest < _DONE:
                    raise RuntimeError(f"fullsync: the pipeline failed on rank {-1 - lowest}. See that rank's error.")
                if lowest == _DONE or not taken:
                    return
                self._owes_vote = True
                yield taken[0]

    def _connect(self) -> None:
        if self._group is None and rank_and_world_size()[1] > 1:
            self._group = Group(self.timeout)

    def _report_failure(self) -> None:
        if self._group is not None:
            # The error at hand says more than a dead rank would.
            with suppress(RuntimeError):
                self._vote(-1 - rank_and_world_size()[0])

    def _vote(self, vote: int) -> int:
        assert self._group is not None
        self._owes_vote = False
        try:
            return self._group.lowest(vote)
        except RuntimeError as error:
            raise RuntimeError(
                f"fullsync: another rank has died, has left, or did not answer within {self.timeout} seconds."
            ) from error

    def reset(self) -> None:
        """End the pass. If it was left early, ranks that are still in it end it too."""
        if self._owes_vote:
            self._vote(_DONE)
        super().reset()

    def shutdown(self) -> None:
        """End the pass and leave the process group, without waiting for other ranks."""
        super().shutdown()
        self._owes_vote = False
        if self._group is not None:
            self._group.close()
            self._group = None
