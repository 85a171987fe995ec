"""Ends a pass on all ranks together."""

import io
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import Group, place_among, rank_and_world_size, require_distributed
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.flow.read_ahead import ReadAhead
from torchdata.datapipes.iter.flow.relay import Relay

# Before each item, the ranks vote and the lowest vote wins. A rank that has failed votes -1 - its rank.
_LEFT, _DONE, _HAS_ITEM = range(3)
_NOBODY = sys.maxsize
# Dropping more than this part of a rank's items is reported. Counting them takes at most this long.
_MOST_DROPPED, _COUNTING_SECONDS = 0.05, 5.0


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
    _group: Group | None = None
    _ranks: tuple[int, ...] | None = None
    _owes_vote = False
    # `DistributedReadingService` sets its argument here.
    _uneven: str | None = None
    # The loader may have `_width` numbers of each rank travel with the vote: `_own_shares()` in, `_shares` out.
    _width = 0
    _own_shares: Callable[[], list[int]] | None = None
    _shares: tuple[int, ...] = ()
    # Undoes what reading past the end changes, so that dropped items can be counted. None if that cannot be undone.
    _undoing: Callable[[], AbstractContextManager[None]] | None = None
    # How many items came before a resume.
    _resumed_at = 0
    _has_warned = False
    # How the last pass ended: for all ranks in one vote; with items left here; because another rank's loop had left.
    _ended_together = _was_cut = _was_left = False
    # With "keep": votes on behalf of this rank, once it has run out, until all have.
    _proxy: threading.Thread | None = None
    _run_state = (
        *(*Relay._run_state, "_group", "_ranks", "_owes_vote", "_uneven", "_width", "_own_shares", "_shares", "_proxy"),
        *("_undoing", "_resumed_at", "_has_warned", "_ended_together", "_was_cut", "_was_left"),
    )

    def __init__(self, datapipe: IterDataPipe[T_co], timeout: float = 1800) -> None:
        self.datapipe = datapipe
        self.timeout = timeout

    def is_replicable(self) -> bool:
        """False: only a rank's main process can talk to the other ranks."""
        return False

    def declare_traits(self) -> Traits:
        return Traits(looks=False, changes=False, syncs=True, settings={})

    @property
    def _votes(self) -> bool:
        """Ranks that end by themselves need no vote, unless their positions travel with it."""
        return place_among(self._ranks)[1] > 1 and (self._uneven != "keep" or self._width > 0)

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        require_distributed("`FullSync`")
        self._ended_together = self._was_cut = self._was_left = False
        if not self._votes:
            yield from items
            return
        self._connect(self._ranks)
        self._join_proxy()
        # On demand: reading ahead would race with the training loop for the global random generators.
        with self._reading(items, capacity=0) as reader:
            yield from self._voted(reader)

    def _voted(self, reader: ReadAhead) -> Iterator[T_co]:
        count, has_run_out = self._resumed_at, False
        while True:
            self._owes_vote = True
            taken = None if has_run_out else self._take(reader)
            has_run_out = not taken
            try:
                lowest, donor = self._vote(_HAS_ITEM if taken else _DONE)
            except RuntimeError:
                if self._uneven != "keep":
                    raise
                # A rank that has run out may leave the job. Only its position is lost.
                self._shares = ()
                while taken:
                    yield taken[0]
                    taken = reader.take()
                return
            if lowest < _LEFT:
                raise RuntimeError(f"fullsync: the pipeline failed on rank {-1 - lowest}. See that rank's error.")
            if self._uneven == "keep" and not taken:
                self._ended_together = donor == _NOBODY and lowest == _DONE and count == self._resumed_at
                self._start_proxy(donor != _NOBODY)
                return
            if self._uneven == "pad" and lowest == _DONE and donor != _NOBODY:
                taken = self._padding(taken, donor)
            elif self._uneven != "keep" and lowest != _HAS_ITEM:
                self._ended_together, self._was_left, self._was_cut = lowest == _DONE, lowest == _LEFT, bool(taken)
                if taken and lowest == _DONE and self._uneven and not self._has_warned:
                    self._check_dropped(reader, count)
                return
            assert taken is not None
            self._owes_vote, count = True, count + 1
            yield taken[0]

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

    def _padding(self, taken: tuple[Any] | None, donor: int) -> tuple[Any]:
        """This rank's item, or else a copy of the donor's. A rank may never have had one of its own to repeat."""
        assert self._group is not None
        file, failure = io.BytesIO(), None
        if self._group.rank == donor:
            try:
                torch.save(taken, file)
            except Exception as error:
                file, failure = io.BytesIO(), error
        if not (sent := self._group.broadcast(file.getvalue(), donor)):
            raise TypeError(
                "`uneven='pad'` gives a rank that has run out a copy of another rank's item, and that item cannot be "
                "pickled. Read or decode it in an earlier stage."
            ) from failure
        return taken or torch.load(io.BytesIO(sent), map_location=_on_own_device, weights_only=False)

    def _check_dropped(self, reader: ReadAhead, count: int) -> None:
        """Warn if ending the epoch here, after `count` items, leaves out many. One more has been read already."""
        dropped, deadline = 1, time.monotonic() + _COUNTING_SECONDS
        with suppress(Exception), (self._undoing or nullcontext)():
            while self._undoing and dropped <= _MOST_DROPPED * (count + dropped):
                if not reader.wait(deadline - time.monotonic()) or time.monotonic() > deadline:
                    break
                if not reader.take():
                    return
                dropped += 1
        if self._undoing or dropped > _MOST_DROPPED * (count + dropped):
            self._has_warned = True
            warnings.warn(
                f"Rank {rank_and_world_size()[0]} drops at least {dropped} of its items: the epoch ends after {count}, "
                f"because another rank has run out. To see every sample, as validation must, use "
                f"`DistributedReadingService(uneven='keep')` or `'pad'`. For even shares, use `TarSamples`, or a "
                f"number of equal shards that ranks times workers divides.",
                stacklevel=1,
            )

    def _connect(self, ranks: tuple[int, ...] | None) -> None:
        self._ranks = ranks
        if self._group is None and place_among(ranks)[1] > 1:
            self._group = Group(self.timeout, ranks)

    def _report_failure(self) -> None:
        if self._group is not None and self._votes:
            self._join_proxy()
            # The error at hand says more than a dead rank would.
            with suppress(RuntimeError):
                self._vote(-1 - rank_and_world_size()[0])

    def _ballot(self, vote: int) -> Any:
        """The vote, this rank's number if it has an item, and a place for each rank's shares, with ours filled in."""
        group, width = self._group, self._width
        assert group is not None
        ballot = numpy.full(2 + group.size * width, _NOBODY, numpy.int64)
        ballot[:2] = vote, group.rank if vote == _HAS_ITEM else _NOBODY
        if self._own_shares is not None and vote >= _LEFT:
            ballot[2 + group.rank * width :][:width] = self._own_shares()
        return ballot

    def _vote(self, vote: int) -> tuple[int, int]:
        """The lowest vote, and the first rank that has an item."""
        assert self._group is not None
        self._owes_vote = False
        try:
            lowest, donor, *shares = self._group.lowest(self._ballot(vote))
        except RuntimeError as error:
            raise RuntimeError(
                f"fullsync: another rank has died, has left, or did not answer within {self.timeout} seconds."
            ) from error
        self._shares = () if _NOBODY in shares else tuple(shares)
        return lowest, donor

    def _start_proxy(self, is_needed: bool) -> None:
        group, ballot = self._group, self._ballot(_DONE)

        def vote_until_all_are_done() -> None:
            with suppress(RuntimeError):
                while group is not None and (result := group.lowest(ballot.copy()))[1] != _NOBODY:
                    if result[0] < _LEFT:
                        return

        self._owes_vote = False
        if is_needed:
            self._proxy = threading.Thread(target=vote_until_all_are_done, name="FullSync proxy", daemon=True)
            self._proxy.start()

    def _join_proxy(self) -> None:
        if self._proxy is not None:
            self._proxy.join()
            self._proxy = None

    def reset(self) -> None:
        """End the pass. If it was left early, ranks that are still in it end it too, unless each ends by itself."""
        if self._owes_vote and self._uneven == "keep":
            self._start_proxy(True)
        elif self._owes_vote:
            self._vote(_LEFT)
        super().reset()

    def shutdown(self) -> None:
        """End the pass and leave the process group. Only a rank that has run out under "keep" waits for the others."""
        super().shutdown()
        self._owes_vote = False
        self._join_proxy()
        if self._group is not None:
            self._group.close()
            self._group = None


def _on_own_device(storage: Any, location: str) -> Any:
    kind = location.partition(":")[0]
    if kind == "cpu":
        return storage
    return torch.serialization.default_restore_location(storage, f"{kind}:{getattr(torch, kind).current_device()}")
