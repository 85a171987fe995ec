"""The pipe that stands for the workers in the main process's graph."""

import itertools
import math
import multiprocessing.util
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata.dataloader2._resume.process import ChildProgress
from torchdata.dataloader2._resume.records import Start
from torchdata.dataloader2._run.profile import Row
from torchdata.dataloader2._workers import codec
from torchdata.dataloader2._workers.handle import Handle
from torchdata.dataloader2._workers.outbox import MAX_ITEMS
from torchdata.dataloader2._workers.pool import Lost, Pool
from torchdata.dataloader2._workers.protocol import Begin, Call, Credit, End, Failed, Items, Setup
from torchdata.dataloader2.graph.serialization import dumps
from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.dataloader2.random import SeedGenerator

# While buffered items last, nothing waits; so deaths are looked for this often.
_CHECK_SECONDS = 0.25
# A worker that is lost this often without getting further is not replaced again.
_MOST_LOSSES_IN_PLACE = 3
_END = object()


class _Lane:
    """What one child has been told in this pass, and what it has sent."""

    def __init__(self, progress: ChildProgress, begin: Begin) -> None:
        self.progress, self.begin = progress, begin
        self.first = self.received = progress.done
        self.is_complete = False
        self.report: Any = None
        # How many items it had sent each time that it was lost.
        self.losses: list[int] = []


class WorkerSource(Dealt[Any]):
    """Yields the workers' items in strict rotation, passing over those that have finished.

    For each epoch, a reading service calls `prepare`; then the loader calls `start`, or else iterating does.
    """

    # No pipe of this process's graph is behind these, so the graph walk need not look.
    _run_state = ("_seeds", "_first_seeds", "_past", "_pool")
    _pool: Pool | None = None

    def __init__(self, setup: Setup, dispatched: Any, start_method: str | None, window: int, restarts: int) -> None:
        # In a function, where the graph walk does not look: these pipes do not run in this process.
        self._new_pool: Callable[[Callable[[list[Row]], None]], Pool] = lambda report: Pool(
            setup, dispatched, start_method, report
        )
        self.num_workers = setup.info.num_workers
        self.children = self.num_workers + (dispatched is not None)
        self.reads_ahead = window > 0
        self._window, self._restarts, self._restarted = window, restarts, 0
        self._stop: Callable[[], Any] = lambda: None
        # In a function for the same reason: the lanes lead to the main process's graph.
        self._lanes: Callable[[], list[_Lane]] = list
        # By number, each epoch that has changed the children's graphs for good, as a new child must repeat it.
        self._past: dict[int, list[Begin]] = {}
        self._report: Callable[[list[Row]], None] | None = None
        self._epochs = self._passes = 0
        self._first_seeds: list[Any] = []
        self._has_begun = self._repeats_seeds = self._dispatcher_reports = False
        self.prepare(SeedGenerator(0), None)

    def is_replicable(self) -> bool:
        return False

    def prepare(self, seed_generator: SeedGenerator, iter_reset_fn: Callable[..., Any] | None) -> None:
        self._seeds = [seed_generator.spawn(index) for index in range(self.num_workers)]
        self._iter_reset_fn = None if iter_reset_fn is None else dumps(iter_reset_fn)
        self._passes = 0

    def start(
        self, children: Sequence[ChildProgress], report: Callable[[list[Row]], None] | None, repeats_seeds: bool
    ) -> tuple[int, list[Any]]:
        """Start an epoch in each child. Returns a number for the epoch, and what each child has to say."""
        self._report, self._repeats_seeds, self._passes = report, repeats_seeds, 0
        self._epochs += 1
        return self._epochs, self._begin(children)

    def _begin(self, children: Sequence[ChildProgress]) -> list[Any]:
        """Start a pass in all children, and start the children if need be. Returns their reports."""
        is_new = self._pool is None or not self._pool.is_usable
        if self._pool is None or is_new:
            self._pool = self._new_pool(self._report or (lambda _: None))
            # Unlike `weakref.finalize`, this also runs when a multiprocessing child exits, before it joins its own.
            self._stop = multiprocessing.util.Finalize(self, self._pool.close, exitpriority=10)
        pool, later = self._pool, 0 if self._repeats_seeds else self._passes
        pool.keeps_losses = self._restarts > 0
        lanes = []
        for index, progress in enumerate(children):
            seeds = self._seeds[index % self.num_workers]._of_pass(later)._state()
            start = progress.replacement(progress.done) if is_new else progress.start
            lanes.append(_Lane(progress, Begin(0, seeds, self._iter_reset_fn, self._report is not None, start)))
        self._lanes = lambda: lanes
        if not self._passes:
            self._first_seeds = [lane.begin.seeds for lane in lanes]
        try:
            for begins in self._past.values() if is_new else ():
                self._send_all(pool, begins)
                for child in pool.children:
                    _await_end(pool, child)
            replies = self._send_all(pool, [lane.begin for lane in lanes])
            started = [self._revive(pool, i, each) if type(each) is Lost else each for i, each in enumerate(replies)]
        except BaseException:
            # Some graphs have been reset and others not.
            self.shutdown()
            raise
        self._has_begun, self._dispatcher_reports = True, started[-1].reports
        self._passes += 1
        for progress, each in zip(children, started, strict=True):
            progress.has_started(each.report)
        return [each.report for each in started]

    def _send_all(self, pool: Pool, begins: list[Begin]) -> list[Any]:
        """Begin a new epoch of the pool's, and return each child's answer."""
        pool.next_epoch()
        last = []
        if pool.dispatcher is not None:
            # First, so that no worker asks for items of an epoch that the dispatcher has not heard of.
            pool.send(pool.dispatcher, begins[-1]._replace(epoch=pool.epoch))
            last = [_answer(pool, pool.dispatcher)]
        for index, worker in enumerate(pool.workers):
            pool.send(worker, begins[index]._replace(epoch=pool.epoch), _credit(pool, index, self._window))
        return [*(_answer(pool, worker) for worker in pool.workers), *last]

    def _revive(self, pool: Pool, index: int, lost: Lost) -> Any:
        """Replace a worker by one that goes on after the last item that it sent. Returns the new one's `Started`."""
        lane, refusal = self._lanes()[index], None
        while True:
            if refusal is None:
                self._count_loss(pool, lane, lost)
            worker = pool.replace(index)
            begin = lane.begin._replace(epoch=pool.epoch, start=lane.progress.replacement(lane.received, refusal))
            try:
                reply = self._catch_up(pool, index, worker, begin)
            except Exception as error:
                if refusal is not None or not pool.is_usable:
                    raise
                # A replay without shortcuts may work.
                refusal = error
                continue
            if type(reply) is not Lost:
                return reply
            lost, refusal = reply, None

    def _catch_up(self, pool: Pool, index: int, worker: Handle, begin: Begin) -> Any:
        for begins in self._past.values():
            pool.send(worker, begins[index]._replace(epoch=pool.epoch))
            if type(reply := _await_end(pool, worker)) is Lost:
                return reply
        pool.send(worker, begin, _credit(pool, index, self._window))
        return _answer(pool, worker)

    def _count_loss(self, pool: Pool, lane: _Lane, lost: Lost) -> None:
        """Warn of a worker's loss, or raise it if that was one too many."""
        lane.losses.append(lane.received)
        in_place = sum(lane.received - earlier <= MAX_ITEMS for earlier in lane.losses)
        is_stuck = lane.losses.count(lane.received) >= _MOST_LOSSES_IN_PLACE and lost.was_working
        if is_stuck or self._restarted >= self._restarts:
            self.shutdown()
            cause = (
                f"It was lost {in_place} times, each time within {MAX_ITEMS} items after its item {lane.received}, so "
                f"a sample probably kills it each time. Find that sample with `num_workers=0`, and leave it out."
                if in_place > 1
                else f"It is not replaced, since `max_restarts={self._restarts}` is used up."
            )
            raise type(lost.error)(f"{lost.error}\n{cause}")
        self._restarted += 1
        warnings.warn(
            f"{lost.error}\nIt is replaced (restart {self._restarted} of {self._restarts}); no item is lost.",
            stacklevel=1,
        )

    def remember(self, number: int, starts: Sequence[Start]) -> None:
        """Have each child that starts from now on first run the last epoch, which has this number, in this way."""
        if number not in self._past:
            self._past[number] = [
                lane.begin._replace(seeds=self._first_seeds[index], start=start, profile=False)
                for index, (lane, start) in enumerate(zip(self._lanes(), starts, strict=True))
            ]

    def __iter__(self) -> Iterator[Any]:
        if not self._has_begun:
            children = [lane.progress for lane in self._lanes()] or [
                # A program may iterate over a service's graph itself, with no loader to take a position.
                ChildProgress(Start(), {}, lambda: math.inf)
                for _ in range(self.children)
            ]
            for progress in children:
                progress.next_pass()
            self._begin(children)
        return self._items()

    def _items(self) -> Iterator[Any]:
        self._has_begun = False
        pool, lanes = self._pool, self._lanes()
        assert pool is not None
        # After a resume, the turn is with the first worker that is behind.
        order = sorted(range(self.num_workers), key=lambda index: lanes[index].received)
        return self._rotate(pool, [self._stream(pool, index, lanes[index]) for index in order])

    def drain(self) -> None:
        """Wait for the end of an epoch that yields nothing."""
        for _ in self._items():
            pass

    def _rotate(self, pool: Pool, streams: list[Iterator[Any]]) -> Iterator[Any]:
        now, next_check = time.monotonic, time.monotonic() + _CHECK_SECONDS
        while streams:
            for stream in itertools.cycle(streams):
                if now() > next_check:
                    pool.check()
                    next_check = now() + _CHECK_SECONDS
                item = next(stream, _END)
                if item is _END:
                    break
                yield item
                del item
            turn = streams.index(stream)
            streams = streams[turn + 1 :] + streams[:turn]
        if pool.dispatcher is not None and self._dispatcher_reports:
            last = pool.receive(pool.dispatcher)
            self._lanes()[-1].report = last.report if isinstance(last, End) else None

    def _stream(self, pool: Pool, index: int, lane: _Lane) -> Iterator[Any]:
        decode = codec.decode
        # Credit goes back in lots, to spare the worker a wake-up for each message.
        lot, owed = max(self._window // 4, 1), 0
        while True:
            worker = pool.workers[index]
            if not self._window:
                pool.send(worker, _credit(pool, index, 1))
            message = pool.receive(worker)
            if type(message) is Lost:
                self._revive(pool, index, message)
                owed = 0
                continue
            if type(message) is not Items:
                break
            if message.notes:
                lane.progress.hear(message.notes)
            lane.received += len(message.entries)
            owed += 1
            if self._window and (owed >= lot or type(message.entries[-1]) is codec.Packed):
                pool.send(worker, _credit(pool, index, owed))
                owed = 0
            for entry in message.entries:
                yield decode(entry)
        if isinstance(message, Failed):
            assert message.error is not None
            raise message.error.rebuild()
        lane.is_complete, lane.report = True, message.report

    def received(self, child: int) -> int:
        return self._lanes()[child].received

    def end_reports(self) -> list[Any]:
        """What each child said at its end, or None if the items before that have not all been read."""
        return [lane.report for lane in self._lanes()]

    def conclude(self, were_cut: Sequence[bool]) -> list[Any]:
        """Stop each child's epoch, and ask what it carries on. Empty if the children are gone."""
        pool = self._pool
        if pool is None or not pool.is_usable:
            return []
        try:
            replies = self._send_all(pool, [Begin(0, None, None, False, was_cut) for was_cut in were_cut])
        except BaseException:
            self.shutdown()
            raise
        return [
            lane.report if type(each) is Lost else each.report
            for lane, each in zip(self._lanes(), replies, strict=True)
        ]

    def split(self, count: int) -> list[int]:
        """Each worker's part of the first `count` items."""
        lanes = self._lanes()[: self.num_workers]
        parts = [lane.first for lane in lanes]
        count -= sum(parts)
        sizes = [lane.received if lane.is_complete else lane.first + count for lane in lanes]
        # Those that are behind come first. One of them that has finished says so before the others have their turn.
        order, most = sorted(range(len(lanes)), key=parts.__getitem__), max(parts)
        for index in order:
            if count > 0 and parts[index] < min(most, sizes[index]):
                parts[index] += 1
                count -= 1
        while count > 0:
            open_lanes = [index for index, size in enumerate(sizes) if parts[index] < size]
            rounds = min(count // len(open_lanes), *(sizes[index] - parts[index] for index in open_lanes))
            for index in open_lanes if rounds else open_lanes[:count]:
                parts[index] += rounds or 1
                count -= rounds or 1
        return parts

    def call(self, action: str, fn: Callable[..., Any] | None, *arguments: Any) -> None:
        """Pause, resume or limit the children's graphs. They act on it after the item at hand."""
        if self._pool is not None and self._pool.is_usable:
            command = Call(action, None if fn is None else dumps(fn), arguments)
            for child in self._pool.children:
                self._pool.send(child, command)

    def interrupt(self) -> None:
        """Wake a thread that waits for an item of this epoch."""
        if self._pool is not None:
            self._pool.interrupt()

    def shutdown(self) -> None:
        """Stop the children. The next epoch starts new ones."""
        self._stop()


def _credit(pool: Pool, index: int, messages: int) -> Credit:
    pool.credit[index] += messages
    return Credit(pool.epoch, messages, pool.workers[index].memory.take_freed())


def _answer(pool: Pool, child: Handle) -> Any:
    reply = pool.receive(child)
    if isinstance(reply, Failed):
        assert reply.error is not None
        raise reply.error.rebuild()
    return reply


def _await_end(pool: Pool, child: Handle) -> End | Lost:
    while type(reply := _answer(pool, child)) not in (End, Lost):
        pass
    return reply
