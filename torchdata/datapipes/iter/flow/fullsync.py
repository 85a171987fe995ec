"""Ends a pass on all ranks together."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import Group, place_among, rank_and_world_size, require_distributed
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.flow.read_ahead import ReadAhead
from torchdata.datapipes.iter.flow.relay import Relay

# Before each item, the ranks vote and the lowest vote wins. A rank that has failed votes -1 - its rank.
LEFT, DONE, HAS_ITEM = range(3)


@functional_datapipe("fullsync")
class FullSync(Relay[T_co]):
    """Ends the pass on every rank as soon as one has run out, so that none waits for ever in a collective call.

    A rank that fails, dies or gives no item within `timeout` seconds is an error on all. As the last stage under
    `DistributedReadingService`, it does what that service's `uneven` says.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> list(IterableWrapper(range(3)).fullsync())
    [0, 1, 2]
    >>> dist.destroy_process_group()
    """

    input_name = "datapipe"
    _run_state: ClassVar[tuple[str, ...]] = (*Relay._run_state, "_group", "_ranks", "_owes_vote")
    _group: Group | None = None
    _ranks: tuple[int, ...] | None = None
    # Whether the other ranks will wait for this one's vote on another item.
    _owes_vote = False

    def __init__(self, datapipe: IterDataPipe[T_co], timeout: float = 1800) -> None:
        self.datapipe = datapipe
        self.timeout = timeout

    def is_replicable(self) -> bool:
        """False: only a rank's main process can talk to the other ranks."""
        return False

    def declare_traits(self) -> Traits:
        return Traits(looks=False, changes=False, syncs=True, settings={})

    def connect(self, ranks: tuple[int, ...] | None) -> None:
        """Vote among these ranks of the job, or with None among all. They must make this call together."""
        self._ranks = ranks
        if self._group is None and place_among(ranks)[1] > 1:
            self._group = Group(self.timeout, ranks)

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        require_distributed("`FullSync`")
        self.connect(self._ranks)
        if self._group is None:
            yield from items
            return
        # On demand: reading ahead would race with the training loop for the global random generators.
        with self._reading(items, capacity=0) as reader:
            self._owes_vote = True
            yield from self._steps(reader)

    def _steps(self, reader: ReadAhead) -> Iterator[T_co]:
        while self._vote(self._ballot(HAS_ITEM if (taken := self._take(reader)) else DONE))[0] == HAS_ITEM:
            self._owes_vote = True
            yield taken[0]  # type: ignore[index]

    def _take(self, reader: ReadAhead) -> tuple[Any] | None:
        try:
            if not reader.wait(self.timeout):
                raise RuntimeError(
                    f"fullsync: rank {rank_and_world_size()[0]} got no item within {self.timeout} seconds. Look for a "
                    f"stalled stage, or raise `timeout`."
                )
            return reader.take()
        except Exception:
            self._report_failure()
            raise

    def _report_failure(self) -> None:
        # If the vote fails too, this rank's own error is still the more useful one to raise.
        with suppress(RuntimeError):
            self._vote(self._ballot(-1 - rank_and_world_size()[0]))

    def _ballot(self, vote: int) -> Any:
        return [vote]

    def _vote(self, ballot: Any) -> list[int]:
        """For each place on the ballot, the lowest number of any rank. Raises if one has failed."""
        assert self._group is not None
        self._owes_vote = False
        try:
            result = self._group.lowest(ballot)
        except RuntimeError as error:
            raise RuntimeError(
                f"fullsync: another rank has died, has left, or did not answer within {self.timeout} seconds."
            ) from error
        if result[0] < LEFT < ballot[0]:
            raise self._failure(result[0])
        return result

    def _failure(self, vote: int) -> Exception:
        return RuntimeError(f"fullsync: the pipeline failed on rank {-1 - vote}. See that rank's error.")

    def reset(self) -> None:
        """End the pass. If it was left early, the ranks that are still in it end it too."""
        if self._owes_vote:
            self._vote(self._ballot(LEFT))
        super().reset()

    def shutdown(self) -> None:
        """End the pass and leave the process group, without waiting for the other ranks."""
        super().shutdown()
        self._owes_vote = False
        if self._group is not None:
            self._group.close()
            self._group = None
