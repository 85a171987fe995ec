"""The children of one loader, and the one wait through which the main process hears from them."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torchdata.dataloader2._run.profile import Row
from torchdata.dataloader2._workers import channel, codec, handle, link
from torchdata.dataloader2._workers.dispatcher import Dispatcher
from torchdata.dataloader2._workers.handle import Handle
from torchdata.dataloader2._workers.protocol import Alive, Failed, Items, Probe, Report, Setup, Stuck
from torchdata.dataloader2._workers.worker import Worker
from torchdata.dataloader2.graph.serialization import dumps
from torchdata.dataloader2.utils.worker import WorkerInfo

# With a dispatcher, a wait this long is checked for a deadlock.
_PROBE_SECONDS = 1.0
# A new interpreter gets at least this long to import what it needs, whatever the timeout.
_START_SECONDS = 120.0
# A wait with a deadline is cut into pieces of at most this long. One that takes twice as long was suspended.
_SLICE_SECONDS = 0.5


class Lost(NamedTuple):
    """The last reply of a worker that has died or timed out, in a pool that `keeps_losses`."""

    error: Exception
    # Whether it had credit, and so may have been making an item.
    was_working: bool


class Pool:
    """Any failure closes the pool, but for a user's exception in mid-epoch, and a loss that it keeps."""

    def __init__(self, setup: Setup, dispatched: Any, start_method: str | None, report: Callable[[list[Row]], None]):
        self.workers: list[Handle] = []
        self.dispatcher: Handle | None = None
        self.children: list[Handle] = []
        self.epoch = 0
        self.keeps_losses = False
        # For each worker, the messages that it may still send.
        self.credit = [0] * setup.info.num_workers
        self._timeout, self._report = setup.timeout, report
        self._pid = os.getpid()
        self._is_closed = self._is_interrupted = False
        self._stuck: Stuck | None = None
        self._lock = threading.RLock()
        self._wake_in, self._wake_out = link.pair()
        self._setup, self._context = setup, multiprocessing.get_context(start_method)
        self._links = setup.info.num_workers * (1 if dispatched is None else 2)
        try:
            self._start(dispatched)
        except BaseException:
            self.close()
            raise

    def _new_child(self, name: str, role: Any, setup: Setup, ends: list[link.End]) -> Handle:
        is_fork = self._context.get_start_method() == "fork"
        given = setup if is_fork else dumps(setup, is_graph=True, for_new_interpreter=True)
        return Handle(name, role, given, self._context, ends, self._links)

    def _new_worker(self, index: int, ends: list[link.End]) -> Handle:
        setup = replace(self._setup, info=WorkerInfo(self._setup.info.num_workers, index))
        return self._new_child(f"worker process {index}", Worker, setup, ends)

    def _start(self, dispatched: Any) -> None:
        count = self._setup.info.num_workers
        links = [link.pair(self._links) for _ in range(count if dispatched is not None else 0)]
        for index in range(count):
            self.workers.append(self._new_worker(index, [links[index][0]] if links else []))
            self.children.append(self.workers[-1])
        if links:
            setup = replace(self._setup, datapipe=dispatched, inbox=None, init_fn=None)
            self.dispatcher = self._new_child("dispatching process", Dispatcher, setup, [end for _, end in links])
            self.children.append(self.dispatcher)

    def replace(self, index: int) -> Handle:
        """Start a worker in the place of another, in a pool without a dispatcher."""

        def swap(index: int) -> None:
            handle.stop([self.workers[index]])
            self.workers[index] = self.children[index] = self._new_worker(index, [])
            self.credit[index] = 0

        with self._lock:
            self._guarded(swap, index)
        return self.workers[index]

    @property
    def is_usable(self) -> bool:
        return not self._is_closed and self._pid == os.getpid()

    def next_epoch(self) -> None:
        with self._lock:
            self.epoch += 1
            self.credit = [0] * len(self.workers)
            self._is_interrupted = False
            for child in self.children:
                child.replies.clear()
                child.replies.extend([child.loss] if child.loss else [])

    def send(self, child: Handle, *messages: Any) -> None:
        try:
            child.send(*messages)
        except BaseException:
            # After a KeyboardInterrupt here, nobody knows what was sent. A block freed twice would go to two items.
            self.close()
            raise

    def receive(self, child: Handle) -> Any:
        """The child's next message of this epoch."""
        if child.replies:
            return child.replies.popleft()
        with self._lock:
            self._guarded(self._await, child)
            return child.replies.popleft()

    def check(self) -> None:
        """Take in what has come, without waiting. Raises if a child has died."""
        with self._lock:
            self._guarded(self._poll, 0)

    def _guarded(self, step: Callable[[Any], None], argument: Any) -> None:
        try:
            if not self._is_closed:
                step(argument)
        except BaseException:
            # KeyboardInterrupt too: it may have struck between reading a message and filing it.
            self.close()
            raise
        if self._is_closed or self._is_interrupted:
            raise RuntimeError("This iterator has been invalidated: its loader has been shut down or has restarted.")

    def _await(self, child: Handle) -> None:
        since = time.monotonic()
        next_probe = since + _PROBE_SECONDS if self.dispatcher and child is not self.dispatcher else None
        self._stuck = None
        while not child.replies and not self._is_interrupted:
            deadline, before = self._deadline(child, since), time.monotonic()
            wakes = [at for at in (deadline and min(deadline, before + _SLICE_SECONDS), next_probe) if at is not None]
            self._poll(min(wakes) - before if wakes else None)
            if child.replies or self._is_closed:
                return
            now = time.monotonic()
            if self._stuck is not None:
                self._raise_if_stuck(child)
            if now - before > 2 * _SLICE_SECONDS and deadline is not None:
                # The whole job was stopped, the child included.
                since = max(since, min(child.last_heard, before)) + now - before
            elif deadline is not None and now >= deadline and deadline == self._deadline(child, since):
                stacks = [child.stack()] + ([self.dispatcher.stack()] if next_probe and self.dispatcher else [])
                message = (
                    f"DataLoader2 {child.name} (pid {child.process.pid}) gave no item within {self._timeout} seconds. "
                    f"If it is only slow, raise `timeout`."
                )
                self._lose(child, TimeoutError("\n".join([message, *stacks])))
            if next_probe is not None and now >= next_probe and self.dispatcher:
                next_probe = now + _PROBE_SECONDS
                stalled = [index for index, credit in enumerate(self.credit) if credit <= 0]
                self.dispatcher.send(Probe(self.epoch, self.workers.index(child), stalled))

    def _lose(self, child: Handle, error: Exception) -> None:
        if not self.keeps_losses:
            raise error from None
        child.process.kill()
        child.loss = Lost(error, self.credit[self.workers.index(child)] > 0)
        child.replies.append(child.loss)

    def _deadline(self, child: Handle, since: float) -> float | None:
        if self._timeout is None:
            return None
        return max(since, child.last_heard) + (self._timeout if child.is_up else max(self._timeout, _START_SECONDS))

    def _raise_if_stuck(self, child: Handle) -> None:
        stuck, self._stuck = self._stuck, None
        # What the worker sent before it began to starve may have come just after the dispatcher's answer.
        self._poll(0)
        if stuck and not child.replies and self.workers[stuck.awaited] is child and self.credit[stuck.full] <= 0:
            raise BufferError(
                f"The dispatching process holds {stuck.backlog} items for worker process {stuck.full}, whose turn "
                f"cannot come until {child.name} yields one. Move stages that drop or gather many items, such as "
                f"`filter` or a large `shuffle`, before `sharding_round_robin_dispatch`."
            )

    def _poll(self, timeout: float | None) -> None:
        wake = self._wake_in.socket.fileno()
        alive = [child for child in self.children if child.loss is None]
        readable = [wake, *(fd for child in alive for fd in (child.channel.fd, child.exit_fd) if fd is not None)]
        if any(child.exit_fd is None for child in alive):
            # Nothing wakes this process if such a child dies while another process holds its link open.
            timeout = _SLICE_SECONDS if timeout is None else min(timeout, _SLICE_SECONDS)
        ready = channel.wait(readable, [child.channel.fd for child in alive if child.channel.unsent], timeout)
        if self._is_closed:
            return  # By a signal handler.
        if wake in ready:
            self._wake_in.socket.recv(4096)
        for index, child in enumerate(self.children):
            if child.loss is not None:
                continue
            try:
                if child.exit_fd in ready or (child.exit_fd is None and child.process.exitcode is not None):
                    raise channel.Closed
                if child.channel.fd in ready:
                    child.channel.flush()
                    child.channel.read()
                    for message in child.channel.take():
                        self._file(index, child, message)
            except channel.Closed:
                self._lose(child, child.death())

    def _file(self, index: int, child: Handle, message: Any) -> None:
        kind = type(message)
        if kind is Items:
            codec.adopt(message.entries, child.memory)
        if kind is Alive:
            child.is_up, child.last_heard = True, time.monotonic()
        elif kind is Report:
            self._report(message.rows)
        elif kind is Failed and message.epoch is None:
            raise message.error.rebuild()
        elif message.epoch != self.epoch:
            return
        elif kind is Stuck:
            self._stuck = message
        else:
            if kind is Items:
                self.credit[index] -= 1
            child.replies.append(message)

    def interrupt(self) -> None:
        """Make a thread that waits here, now or later in this epoch, raise."""
        self._is_interrupted = True
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            with suppress(OSError):
                self._wake_out.socket.send(b"!")

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self.interrupt()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._wake_in.close()
                self._wake_out.close()
                handle.stop(self.children)
