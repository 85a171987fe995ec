"""The children of one loader, and the one wait through which the main process hears from them."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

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


class Pool:
    """Any failure but a user's exception in mid-epoch closes the pool."""

    def __init__(self, setup: Setup, dispatched: Any, start_method: str | None, report: Callable[[list[Row]], None]):
        self.workers: list[Handle] = []
        self.dispatcher: Handle | None = None
        self.children: list[Handle] = []
        self.epoch = 0
        # For each worker, the messages that it may still send.
        self.credit = [0] * setup.info.num_workers
        self._timeout, self._report = setup.timeout, report
        self._pid = os.getpid()
        self._is_closed = self._is_interrupted = False
        self._stuck: Stuck | None = None
        self._lock = threading.RLock()
        self._wake_in, self._wake_out = link.pair()
        try:
            self._start(setup, dispatched, multiprocessing.get_context(start_method))
        except BaseException:
            self.close()
            raise

    def _start(self, setup: Setup, dispatched: Any, context: Any) -> None:
        def start(name: str, role: Any, setup: Setup, ends: list[link.End]) -> Handle:
            is_fork = context.get_start_method() == "fork"
            self.children.append(
                Handle(
                    name,
                    role,
                    setup if is_fork else dumps(setup, is_graph=True, for_new_interpreter=True),
                    context,
                    ends,
                )
            )
            return self.children[-1]

        count = setup.info.num_workers
        links = [link.pair(shared_memory=True) for _ in range(count if dispatched is not None else 0)]
        for index in range(count):
            own = replace(setup, info=WorkerInfo(count, index))
            self.workers.append(start(f"worker process {index}", Worker, own, [links[index][0]] if links else []))
        if links:
            own = replace(setup, datapipe=dispatched, inbox=None, init_fn=None)
            self.dispatcher = start("dispatching process", Dispatcher, own, [end for _, end in links])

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
            deadline = self._deadline(child, since)
            wake = min((at for at in (deadline, next_probe) if at is not None), default=None)
            self._poll(None if wake is None else wake - time.monotonic())
            if child.replies or self._is_closed:
                return
            now = time.monotonic()
            if self._stuck is not None:
                self._raise_if_stuck(child)
            if deadline is not None and now >= deadline and deadline == self._deadline(child, since):
                stacks = [child.stack()] + ([self.dispatcher.stack()] if next_probe and self.dispatcher else [])
                raise TimeoutError(
                    f"DataLoader2 {child.name} (pid {child.process.pid}) gave no item within {self._timeout} seconds. "
                    f"If it is only slow, raise `timeout`.\n" + "\n".join(stacks)
                )
            if next_probe is not None and now >= next_probe and self.dispatcher:
                next_probe = now + _PROBE_SECONDS
                stalled = [index for index, credit in enumerate(self.credit) if credit <= 0]
                self.dispatcher.send(Probe(self.epoch, self.workers.index(child), stalled))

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
        readable = [
            wake,
            *(fd for child in self.children for fd in (child.channel.fd, child.exit_fd) if fd is not None),
        ]
        ready = channel.wait(readable, [child.channel.fd for child in self.children if child.channel.unsent], timeout)
        if self._is_closed:
            return  # By a signal handler.
        if wake in ready:
            self._wake_in.socket.recv(4096)
        for index, child in enumerate(self.children):
            try:
                if child.exit_fd in ready:
                    raise channel.Closed
                if child.channel.fd in ready:
                    child.channel.flush()
                    child.channel.read()
                    for message in child.channel.take():
                        self._file(index, child, message)
            except channel.Closed:
                raise child.death() from None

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
