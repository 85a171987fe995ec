"""Makes the ranks of a job take their steps together, and tells each how far the others have come."""

import io
import itertools
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy
import torch

from torchdata.dataloader2._resume.values import load_data
from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import Group
from torchdata.datapipes.iter.flow.fullsync import DONE, HAS_ITEM, LEFT, FullSync
from torchdata.datapipes.iter.flow.read_ahead import ReadAhead

Record = tuple[int, ...]

_NO_ANSWER, _CANNOT_PICKLE = sys.maxsize, -sys.maxsize
# With "keep", a rank publishes its records of so many steps, and a state waits this long for a rank that is behind.
_PUBLISHED_STEPS, _PATIENCE_SECONDS = 32, 10.0


class Lockstep(FullSync[T_co]):
    """The last stage under `DistributedReadingService`. `uneven` is that service's argument.

    Before each item the ranks vote on whether they have one. The loader's record of each rank travels with the vote.
    """

    _run_state = (*FullSync._run_state, "_record", "_board", "_records", "_first_step", "_drains")
    _record: Callable[[], Record] = tuple
    _board: "_Board | None" = None
    # All ranks' records in a row, as of the last vote.
    _records: Sequence[int] = ()
    _first_step, _width, _drains = 0, 0, False
    # How the last pass ended: for all ranks in one vote; with an item dropped here; because another rank had left.
    has_ended_together = was_cut = was_left = False
    # The items that this rank had when too few were left for another step, over all epochs.
    left_over = 0

    def __init__(self, datapipe: Any, timeout: float, uneven: str) -> None:
        super().__init__(datapipe, timeout)
        self.uneven = uneven

    def begin(self, record: Callable[[], Record], first_step: int, drains: bool) -> None:
        """Called by the loader before a pass. With `drains`, the input is read to its end even under "drop"."""
        self._record, self._first_step, self._drains, self._records = record, first_step, drains, ()
        self._width = len(record())
        assert self._group is not None
        self._place = self._group.rank, self._group.size
        if self.uneven == "keep":
            self._board = _Board(self._group, 0 if self._board is None else self._board.epoch + 1)
            self._board.publish(first_step, record())

    def latest_records(self) -> Sequence[int]:
        return self._records

    def records_at(self, voted: Sequence[int], step: int, own: Record, asks_ranks: bool) -> tuple[Record, ...]:
        """Each rank's record after so many steps, given `latest_records` as of then. An unknown one is empty."""
        (own_rank, size), width = self._place, len(own)
        found = [tuple(voted[rank * width :][:width]) for rank in range(size)]
        if self._board is not None and asks_ranks:
            found = self._board.records_at(step)
        found[own_rank] = own
        return tuple(found)

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        self.has_ended_together = self.was_cut = self.was_left = False
        if (board := self._board) is None:
            yield from items if self.uneven == "keep" else super().process_items(items)
            return
        try:
            for step, item in enumerate(items, self._first_step + 1):
                board.publish(step, self._record())
                yield item
        finally:
            board.close()

    def _steps(self, reader: ReadAhead) -> Iterator[T_co]:
        assert self._group is not None
        has_run_out = False
        while True:
            held = [] if has_run_out else list(self._take(reader) or ())
            has_run_out = not held
            lowest, counts = self._count_votes(HAS_ITEM if held else DONE, len(held), has_run_out)
            if lowest == DONE and self.uneven == "share":
                held, has_run_out = self._shared(reader, held, counts)
            elif lowest == DONE and self.uneven == "pad" and any(count > 0 for count in counts):
                held = self._padded(held, next(rank for rank, count in enumerate(counts) if count > 0))
            elif lowest != HAS_ITEM:
                self.was_left, self.was_cut = lowest == LEFT, bool(held)
                while held and self._drains and lowest == DONE:
                    held = list(reader.take() or ())
                held = []
            if not held:
                self.has_ended_together = lowest == DONE
                return
            self._owes_vote = True
            yield held.pop()

    def _ballot(self, vote: int) -> Any:
        """The vote, and a place for each rank's count of items and for its record."""
        assert self._group is not None
        ballot = numpy.full(1 + self._group.size * (1 + self._width), _NO_ANSWER, numpy.int64)
        ballot[0] = vote
        return ballot

    def _count_votes(self, vote: int, held: int, has_run_out: bool) -> tuple[int, list[int]]:
        """The lowest vote, and how many items each rank holds. A rank that has no more to read says -1 less that."""
        assert self._group is not None
        rank, size, record = self._group.rank, self._group.size, self._record()
        ballot = self._ballot(vote)
        ballot[1 + rank] = -1 - held if has_run_out else held
        ballot[1 + size + rank * len(record) :][: len(record)] = record
        result = self._vote(ballot)
        self._records = result[1 + size :]
        return result[0], result[1 : 1 + size]

    def _shared(self, reader: ReadAhead, held: list[Any], counts: list[int]) -> tuple[list[Any], bool]:
        """Have the ranks that still read supply the others. Returns this rank's item, and whether it has run out."""
        group = self._group
        assert group is not None
        has_run_out, packed = counts[group.rank] < 0, list[bytes]()
        while missing := group.size - sum(count if count >= 0 else -1 - count for count in counts):
            if not (donors := [rank for rank, count in enumerate(counts) if count >= 0]):
                self.left_over += len(held) + len(packed)
                return [], True
            for _ in range(donors.index(group.rank), missing, len(donors)) if not has_run_out else ():
                if has_run_out := not (taken := self._take(reader)):
                    break
                packed.append(self._packed(taken))
            counts = self._count_votes(DONE, len(held) + len(packed), has_run_out)[1]
        counts = [count if count >= 0 else -1 - count for count in counts]
        givers = (rank for rank, count in enumerate(counts) for _ in range(count - 1))
        for giver, taker in zip(givers, (rank for rank, count in enumerate(counts) if not count), strict=True):
            if giver == group.rank:
                group.send(packed.pop(0), taker)
            elif taker == group.rank:
                held = list(_unpacked(group.receive(giver)))
        return held, has_run_out

    def _padded(self, held: list[Any], donor: int) -> list[Any]:
        """This rank's item, or else a copy of the donor's. A rank may never have had one of its own to repeat."""
        assert self._group is not None
        packed = self._packed(tuple(held)) if self._group.rank == donor else b""
        self._count_votes(DONE, 0, True)
        sent = self._group.broadcast(packed, donor)
        return held or list(_unpacked(sent))

    def _packed(self, taken: Any) -> bytes:
        try:
            torch.save(taken, file := io.BytesIO())
        except Exception as error:
            with suppress(TypeError, RuntimeError):
                self._vote(self._ballot(_CANNOT_PICKLE))
            raise self._failure(_CANNOT_PICKLE) from error
        return file.getvalue()

    def _failure(self, vote: int) -> Exception:
        if vote != _CANNOT_PICKLE:
            return super()._failure(vote)
        return TypeError(
            f"With `uneven={self.uneven!r}`, a rank that has run out gets items from another rank, and an item cannot "
            f"be pickled. Read or decode it in an earlier stage, or use `DistributedReadingService(uneven='drop')` or "
            f"`'keep'`."
        )


class _Board:
    """Under "keep" no rank waits for another, so each leaves its latest records in the job's store."""

    def __init__(self, group: Group, epoch: int) -> None:
        self._group, self.epoch = group, epoch
        self._recent: deque[tuple[int, Record]] = deque(maxlen=_PUBLISHED_STEPS)
        self._is_working = True

    def publish(self, step: int, record: Record) -> None:
        self._recent.append((step, record))
        self._write(is_last=False)

    def close(self) -> None:
        self._write(is_last=True)

    def _write(self, is_last: bool) -> None:
        try:
            if self._is_working:
                self._group.publish(pickle.dumps((self.epoch, is_last, list(self._recent))))
        except RuntimeError:
            # The rank that holds the store may finish first, and leave the job.
            self._is_working = False

    def records_at(self, step: int) -> list[Record]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        return [self._record_at(rank, step, deadline) for rank in range(self._group.size)]

    def _record_at(self, rank: int, step: int, deadline: float) -> Record:
        with suppress(RuntimeError):
            # A store cannot wait for a key to change.
            for pause in itertools.count(0, 0.001) if self._is_working else ():
                time.sleep(pause)
                epoch, is_last, recent = load_data(self._group.published(rank) or pickle.dumps((-1, False, [])))
                if epoch == self.epoch and (is_last or recent[-1][0] >= step):
                    return dict(recent).get(min(step, recent[-1][0]), ())
                if epoch > self.epoch or time.monotonic() > deadline:
                    break
        return ()


def _unpacked(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), map_location=_on_own_device, weights_only=False)


def _on_own_device(storage: Any, location: str) -> Any:
    kind = location.partition(":")[0]
    if kind == "cpu":
        return storage
    return torch.serialization.default_restore_location(storage, f"{kind}:{getattr(torch, kind).current_device()}")
