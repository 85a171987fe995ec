"""The pipe that stands for the workers in the main process's graph."""

import itertools
import multiprocessing.util
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2._resume.replay import Mark, Progress, ShortcutFailed
from torchdata.dataloader2._run.profile import Row
from torchdata.dataloader2._workers import codec
from torchdata.dataloader2._workers.handle import Handle
from torchdata.dataloader2._workers.pool import Pool
from torchdata.dataloader2._workers.protocol import (
    Begin,
    Call,
    Credit,
    End,
    Failed,
    Inexact,
    Items,
    Setup,
    Started,
    Summary,
)
from torchdata.dataloader2.graph.serialization import dumps
from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.dataloader2.random import SeedGenerator

# While buffered items last, nothing waits; so deaths are looked for this often.
_CHECK_SECONDS = 0.25
_END = object()


class _Lane:
    """What one worker has sent in this epoch."""

    def __init__(self, progress: Progress) -> None:
        self.first = progress
        self.received = progress.items
        self.marks: list[Mark] = [progress.mark] if progress.mark else []
        self.is_complete = False


class WorkerSource(Dealt[Any]):
    """Yields the workers' items in strict rotation, passing over those that have finished.

    For each epoch, a reading service calls `prepare`; then the loader calls `begin`, or else iterating does.
    """

    def __init__(self, setup: Setup, dispatched: Any, start_method: str | None, window: int) -> None:
        # In a function, where the graph walk does not look: these pipes do not run in this process.
        self._new_pool: Callable[[Callable[[list[Row]], None]], Pool] = lambda report: Pool(
            setup, dispatched, start_method, report
        )
        self.num_workers = setup.info.num_workers
        self._window = window
        self._pool: Pool | None = None
        self._stop: Callable[[], Any] = lambda: None
        self._has_begun = self.are_new = False
        self._lanes: list[_Lane] = []
        # One for each worker, then one for the dispatcher.
        self.started: list[Started] = []
        self._ended: list[Summary | None] = []
        self.prepare(SeedGenerator(0), None)

    def is_replicable(self) -> bool:
        return False

    def prepare(self, seed_generator: SeedGenerator, iter_reset_fn: Callable[..., Any] | None) -> None:
        self._seeds = [seed_generator.spawn(index)._state() for index in range(self.num_workers)]
        self._iter_reset_fn = None if iter_reset_fn is None else dumps(iter_reset_fn)

    def begin(
        self,
        report: Callable[[list[Row]], None] | None = None,
        changes: Sequence[Changes] = (),
        progress: Sequence[Progress] = (),
        fast_forward: bool | None = None,
        caches: Sequence[int] = (),
    ) -> None:
        """Reset the children, starting them if need be. The arguments are those of `Begin`, for each child."""
        self.are_new = self._pool is None or not self._pool.is_usable
        if self._pool is None or self.are_new:
            self._pool = self._new_pool(report or (lambda _: None))
            # Unlike `weakref.finalize`, this also runs when a multiprocessing child exits, before it joins its own.
            self._stop = multiprocessing.util.Finalize(self, self._pool.close, exitpriority=10)
        pool = self._pool
        pool.next_epoch()
        progress = progress or [Progress()] * self.num_workers
        self._lanes = [_Lane(each) for each in progress]
        self._ended = [None] * len(pool.children)

        def order(index: int, own: Progress | None) -> Begin:
            seeds = self._seeds[index % self.num_workers]
            resume = (changes[index] if changes else None, own, fast_forward, caches[index] if caches else None)
            return Begin(pool.epoch, seeds, self._iter_reset_fn, report is not None, *resume)

        try:
            last = []
            if pool.dispatcher is not None:
                # First, so that no worker asks for items of an epoch that the dispatcher has not heard of.
                pool.send(pool.dispatcher, order(self.num_workers, None))
                last = [_started(pool, pool.dispatcher)]
            for index, worker in enumerate(pool.workers):
                pool.send(worker, order(index, progress[index]), _credit(pool, index, self._window))
            self.started = [*(_started(pool, worker) for worker in pool.workers), *last]
        except BaseException:
            # Some graphs have been reset and others not.
            self.shutdown()
            raise
        self._has_begun = True

    def __iter__(self) -> Iterator[Any]:
        if not self._has_begun:
            self.begin()
        self._has_begun = False
        pool, lanes = self._pool, self._lanes
        assert pool is not None
        # After a resume, the turn is with the first worker that is behind.
        order = sorted(range(self.num_workers), key=lambda index: lanes[index].received)
        return self._rotate(pool, [self._stream(pool, index, lanes[index]) for index in order])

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
        if pool.dispatcher is not None and self.started[-1].reports:
            last = pool.receive(pool.dispatcher)
            self._ended[-1] = last.after if isinstance(last, End) else None

    def _stream(self, pool: Pool, index: int, lane: _Lane) -> Iterator[Any]:
        worker, decode = pool.workers[index], codec.decode
        # Credit goes back in lots, to spare the worker a wake-up for each message.
        lot, owed = max(self._window // 4, 1), 0
        while True:
            if not self._window:
                pool.send(worker, _credit(pool, index, 1))
            message = pool.receive(worker)
            if type(message) is not Items:
                break
            lane.received += len(message.entries)
            lane.marks += message.marks
            owed += 1
            if self._window and (owed >= lot or type(message.entries[-1]) is codec.Packed):
                pool.send(worker, _credit(pool, index, owed))
                owed = 0
            for entry in message.entries:
                yield decode(entry)
        if isinstance(message, Failed):
            assert message.error is not None
            raise message.error.rebuild()
        lane.is_complete, self._ended[index] = True, message.after

    def summaries(self) -> list[Summary]:
        """What each child carries into the next epoch, as far as it has said."""
        return [ended or started.before for ended, started in zip(self._ended, self.started, strict=True)]

    def progress(self, count: int) -> list[Progress]:
        """Each worker's part of the first `count` items. A relay may have read further."""
        if count == sum(lane.first.items for lane in self._lanes):
            # Just resumed: the workers that had finished have yet to say so again.
            return [lane.first for lane in self._lanes]
        sizes = [lane.received if lane.is_complete else count for lane in self._lanes]
        shares = [0] * len(sizes)
        while count:
            open_lanes = [index for index, size in enumerate(sizes) if shares[index] < size]
            rounds = min(count // len(open_lanes), *(sizes[index] - shares[index] for index in open_lanes))
            for index in open_lanes if rounds else open_lanes[:count]:
                shares[index] += rounds or 1
                count -= rounds or 1
        return [
            Progress(share, next((mark for mark in reversed(lane.marks) if mark[0] <= share), None))
            for share, lane in zip(shares, self._lanes, strict=True)
        ]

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


def _started(pool: Pool, child: Handle) -> Started:
    reply = pool.receive(child)
    if isinstance(reply, Inexact):
        raise ShortcutFailed
    if isinstance(reply, Failed):
        assert reply.error is not None
        raise reply.error.rebuild()
    return reply
