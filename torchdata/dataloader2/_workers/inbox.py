"""A worker's end of its link to the dispatcher."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._workers import arena, codec, link
from torchdata.dataloader2._workers.channel import Channel, Closed
from torchdata.dataloader2._workers.errors import Forwarded
from torchdata.dataloader2._workers.protocol import Credit, Done, End, Failed, Items
from torchdata.dataloader2.graph.sharding import Dealt


class Abandoned(BaseException):
    """The epoch is over before its end. No Exception, so that users' pipes do not catch it."""


class Inbox(Dealt[Any]):
    """Stands for the dispatched branch in a worker's graph."""

    def connect(self, end: link.End, on_demand: bool) -> None:
        self._channel = Channel(end.socket)
        self._memory = arena.Reader(end.memory)
        self._on_demand = on_demand
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_cut_off = False
        # The link is always drained, so that a stalled worker never blocks the dispatcher in a send.
        threading.Thread(target=self._receive, name="Inbox", daemon=True).start()

    def open(self, epoch: int) -> None:
        self._epoch = epoch
        self._is_read = False

    def close(self) -> None:
        """Tell the dispatcher to keep no more items for this worker, and wake a thread that waits for one."""
        self._messages.put(Failed(self._epoch, None))
        with suppress(Closed):
            self._channel.send(Done(self._epoch))

    def _receive(self) -> None:
        with suppress(Closed):
            while True:
                self._enqueue(self._channel.next_message())
        self._is_cut_off = True
        self._messages.put(Failed(None, None))

    def _enqueue(self, message: Any) -> None:
        if isinstance(message, Items):
            codec.adopt(message.entries, self._memory)
        self._messages.put(message)

    def _grant(self) -> None:
        with suppress(Closed):
            self._channel.send(Credit(self._epoch, 1, self._memory.take_freed()))

    def _next_message(self) -> Any:
        while not self._is_cut_off:
            message = self._messages.get()
            if message.epoch == self._epoch:
                return message
        # The main process sees the dispatcher's death for itself.
        raise Abandoned

    def __iter__(self) -> Iterator[Any]:
        if self._is_read:
            raise RuntimeError(
                "The items of `sharding_round_robin_dispatch` can be read only once in an epoch. Put `cycle`, or "
                "whichever stage reads them again, before it."
            )
        self._is_read = True
        if self._on_demand:
            self._grant()
        while not isinstance(message := self._next_message(), End):
            if isinstance(message, Failed):
                raise Abandoned if message.error is None else Forwarded(message.error)
            for entry in message.entries:
                yield codec.decode(entry)
            self._grant()
