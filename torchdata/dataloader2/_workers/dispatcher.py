"""The dispatching process: runs the dispatched branch once, and deals its items to the workers in turn."""

import itertools
from collections.abc import Iterator
from typing import Any

from torchdata.dataloader2._run import profile
from torchdata.dataloader2._workers import channel, link
from torchdata.dataloader2._workers.channel import Channel, Closed
from torchdata.dataloader2._workers.child import Child
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2._workers.inbox import Abandoned
from torchdata.dataloader2._workers.outbox import Outbox
from torchdata.dataloader2._workers.protocol import DISPATCH_WINDOW, Begin, Credit, End, Failed, Probe, Setup, Stuck

# Strict turns mean that items pile up for one worker while another takes more than it yields. The dealing stops when
# one worker's backlog is this long and this large, or holds the last number of items.
_BACKLOG_ITEMS, _BACKLOG_BYTES, _BACKLOG_MOST_ITEMS = 1000, 64 * 2**20, 100_000


def _is_full(outbox: Outbox) -> bool:
    waiting = len(outbox.entries)
    return waiting >= _BACKLOG_MOST_ITEMS or (waiting >= _BACKLOG_ITEMS and outbox.bytes >= _BACKLOG_BYTES)


class Dispatcher(Child):
    def __init__(self, name: str, setup: Setup, main: Channel, ends: list[link.End]) -> None:
        super().__init__(name, profile.DISPATCHER, setup, setup.datapipe, main)
        self._outboxes = [Outbox(Channel(end.socket), end, setup.on_demand) for end in ends[1:]]
        self._by_fd = {outbox.channel.fd: outbox for outbox in self._outboxes}
        self._window = 0 if setup.on_demand else DISPATCH_WINDOW
        self._epoch = -1
        # The workers that still take items in this epoch, and the one that the next item is for.
        self._open: set[Outbox] = set()
        self._turn = 0

    def _run(self, begin: Begin) -> None:
        self._epoch = begin.epoch
        self._open = set(self._by_fd.values())
        for outbox in self._outboxes:
            outbox.open(begin.epoch)
            outbox.accept(Credit(begin.epoch, self._window, []))
        self._main.send(self._reset(begin, shared_seeds=True))
        # Also in an earlier epoch that is run again, since the workers may need the items for their caches.
        self._deal(self._graph.items())
        self._graph.fill_wanted_caches(self._show_life)
        self._report(force=True)
        self._main.send(End(begin.epoch, self._graph.end_report()))
        self._finish(End(begin.epoch))

    def _deal(self, items: Iterator[Any]) -> None:
        for turn, outbox in itertools.cycle(enumerate(self._outboxes)):
            self._turn = turn
            while not self._may_deal(outbox):
                if not self._open:
                    return
                self._flush()
                self._receive(block=True)
            try:
                item = next(items)
            except StopIteration:
                return
            if outbox not in self._open or outbox.put(item):
                self._send(outbox)
                self._report()
                self._receive(block=False)
            del item

    def _may_deal(self, target: Outbox) -> bool:
        if self._is_paused or _is_full(target):
            return False
        return (target.credit > 0 and target in self._open) or any(outbox.credit > 0 for outbox in self._open)

    def _send(self, outbox: Outbox, last: End | Failed | None = None) -> None:
        try:
            if outbox in self._open and outbox.flush(last) and last is not None:
                self._open.remove(outbox)
        except Closed:
            self._drop(outbox)

    def _flush(self, last: End | Failed | None = None) -> None:
        for outbox in list(self._open):
            self._send(outbox, last)

    def _drop(self, outbox: Outbox) -> None:
        self._open.discard(outbox)
        outbox.drop()

    def _finish(self, last: End | Failed) -> None:
        self._flush(last)
        while self._open:
            self._receive(block=True)
            self._flush(last)

    def _fail(self, error: RemoteError) -> None:
        # The main process takes this for the answer to `Begin` or for `End`. Only workers deliver it in order.
        self._main.send(Failed(self._epoch, error))
        self._finish(Failed(self._epoch, error))

    def _leave(self) -> None:
        for outbox in self._open:
            outbox.drop()
        self._flush(Failed(self._epoch, None))

    def _receive(self, block: bool) -> None:
        ready = channel.wait([*self._by_fd, self._main.fd], timeout=None if block and not self._main.messages else 0)
        for fd in ready:
            if fd in self._by_fd:
                self._receive_from(self._by_fd[fd])
        if self._main.fd in ready:
            self._main.read()
        for command in self._main.take():
            if isinstance(command, Begin):
                self._next = command
                raise Abandoned
            if isinstance(command, Probe):
                self._answer(command)
            else:
                self._obey(command)

    def _receive_from(self, outbox: Outbox) -> None:
        try:
            outbox.channel.read()
        except Closed:
            # The main process sees the worker's death for itself.
            del self._by_fd[outbox.channel.fd]
            self._drop(outbox)
            return
        for message in outbox.channel.take():
            if isinstance(message, Credit):
                outbox.accept(message)
            elif message.epoch == self._epoch:
                self._drop(outbox)
        self._send(outbox)

    def _answer(self, probe: Probe) -> None:
        awaited, target = self._outboxes[probe.awaited], self._outboxes[self._turn]
        starves = awaited in self._open and not awaited.entries and awaited.credit >= max(self._window, 1)
        if probe.epoch == self._epoch and starves and _is_full(target) and self._turn in probe.stalled:
            self._main.send(Stuck(self._epoch, probe.awaited, self._turn, len(target.entries)))
