"""Gathers items into messages, and sends them as credit allows."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._workers import arena, link
from torchdata.dataloader2._workers.channel import Channel, Closed
from torchdata.dataloader2._workers.codec import Encoder, Entry
from torchdata.dataloader2._workers.protocol import Credit, Items

# A message is due once it holds this much.
MAX_ITEMS = 128
_MAX_BYTES = 16 * 1024
# Or once it has been gathering for a time, which doubles with each message of an epoch. The consumer waits for the
# first, and each later one costs the two processes about 0.2 ms.
_FIRST_SECONDS, _MAX_SECONDS = 0.001, 0.004
# If the next item is slow to come, a thread sends what has gathered after this long.
_LINGER_SECONDS = 0.005


class Outbox:
    """The sending end of a link."""

    def __init__(self, channel: Channel, end: link.End, on_demand: bool) -> None:
        self.channel = channel
        self.credit = 0
        self.entries: deque[Entry] = deque()
        self.bytes = 0
        self._notes: deque[Any] = deque()
        self._memory = arena.Writer(end.memory)
        self._encoder = Encoder(self._memory)
        self._max_items = 1 if on_demand else MAX_ITEMS
        self._epoch = -1
        self._due, self._gather_seconds = 0.0, _FIRST_SECONDS
        self._lock = threading.Lock()
        self._is_watched = False
        self._watch = threading.Semaphore(0)
        threading.Thread(target=self._send_late, name="Outbox", daemon=True).start()

    def open(self, epoch: int) -> None:
        """Begin an epoch without credit, and drop what is left of the last."""
        with self._lock:
            self._epoch, self.credit, self._gather_seconds = epoch, 0, _FIRST_SECONDS
            self._notes.clear()
        self.drop()

    def drop(self) -> None:
        with self._lock:
            while self.entries:
                self._encoder.discard(self.entries.pop())
            self.bytes = 0

    def accept(self, credit: Credit) -> None:
        self._memory.free(credit.freed)
        with self._lock:
            if credit.epoch == self._epoch:
                self.credit += credit.messages

    def note(self, note: Any) -> None:
        """Have `note` arrive no later than the next item."""
        self._notes.append(note)

    def restart_clock(self) -> None:
        """After a wait, which does not make the next item a slow one."""
        self._due = time.monotonic() + self._gather_seconds

    def put(self, item: Any) -> bool:
        """Add an item. True if it is time to `flush`."""
        entry = self._encoder.encode(item)
        with self._lock:
            self.entries.append(entry)
            self.bytes += len(entry)
            if len(self.entries) >= self._max_items or self.bytes >= _MAX_BYTES or time.monotonic() >= self._due:
                return True
            if not self._is_watched:
                self._is_watched = True
                self._watch.release()
        return False

    def flush(self, last: Any = None) -> bool:
        """Send what credit allows, and then `last` if nothing is left. True if nothing is."""
        with self._lock:
            messages = []
            while self.entries and self.credit > 0:
                self.credit -= 1
                notes = [self._notes.popleft() for _ in range(len(self._notes))]
                messages.append(Items(self._epoch, self._take_message(), notes))
            if last is not None and not self.entries:
                messages.append(last)
            if messages:
                self.channel.send(*messages)
                self._gather_seconds = min(2 * self._gather_seconds, _MAX_SECONDS)
                self.restart_clock()
            return not self.entries

    def _take_message(self) -> list[Entry]:
        entries = self.entries
        if len(entries) <= self._max_items and self.bytes - len(entries[-1]) < _MAX_BYTES:
            taken, self.bytes = list(entries), 0
            entries.clear()
            return taken
        taken, left = [], self.bytes - _MAX_BYTES
        while entries and len(taken) < self._max_items and self.bytes > left:
            taken.append(entries.popleft())
            self.bytes -= len(taken[-1])
        return taken

    def _send_late(self) -> None:
        # The main thread meets the closed link too.
        with suppress(Closed):
            while self._watch.acquire():
                while self._keep_watching():
                    time.sleep(_LINGER_SECONDS)
                    if time.monotonic() >= self._due:
                        self.flush()

    def _keep_watching(self) -> bool:
        with self._lock:
            # Without credit there is nothing to do: whoever brings more also flushes.
            self._is_watched = (bool(self.entries) and self.credit > 0) or time.monotonic() < self._due
            return self._is_watched
