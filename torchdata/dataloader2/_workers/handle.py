"""The main process's hold on one child: its process, its link and what it has sent."""

import os
import signal
import time
from collections import deque
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._workers import arena, bootstrap, channel, link, linux
from torchdata.dataloader2._workers.protocol import Setup

# How long children get to exit by themselves, and then after SIGKILL. They outlast SIGTERM; see `bootstrap`.
_EXIT_SECONDS, _KILL_SECONDS = 2.0, 2.0

_LIKELY_CAUSES = {
    "SIGKILL": "The system may have run out of memory: use fewer workers, or smaller buffers and prefetch counts.",
    "SIGBUS": "Shared memory may be full, or a mapped file has been cut short.",
    "SIGSEGV": "Native code has crashed. Run with PYTHONFAULTHANDLER=1 to see where.",
    "SIGABRT": "Native code has aborted; its message is above.",
}


class Handle:
    def __init__(
        self, name: str, role: Any, setup: Setup | bytes, context: Any, other_ends: list[link.End], links: int
    ) -> None:
        self.name = name
        # This epoch's messages, in order.
        self.replies: deque[Any] = deque()
        self.is_up = self.is_stopped = False
        # Set by a pool that goes on without this child.
        self.loss: Any = None
        self.last_heard = time.monotonic()
        self._is_fork = isinstance(setup, Setup)
        self._end, theirs = link.pair(links)
        self.memory = arena.Reader(self._end.memory)
        if not self.memory:
            theirs = theirs._replace(memory=None)
        self._stack_end, their_stack_end = link.pair()
        ends = [theirs, *other_ends]
        self.process = context.Process(
            target=bootstrap.main,
            args=(role, name, setup if self._is_fork else None, ends, their_stack_end),
            name=f"DataLoader2 {name}",
            daemon=True,
        )
        with link.giving([*ends, their_stack_end]):
            self.process.start()
        self._end.socket.setblocking(False)
        self.channel = channel.Channel(self._end.socket)
        # Readable once the process has ended, even if native code has forked and the fork holds the link open.
        self.exit_fd = linux.pidfd_open(self.process.pid)
        if not self._is_fork:
            # As an argument, a large graph would block `start` for ever if the child died while importing.
            self.send(setup)

    def send(self, *messages: Any) -> None:
        # A death is found by the next wait.
        with suppress(channel.Closed):
            self.channel.send(*messages)

    def death(self) -> RuntimeError:
        self.process.join(_EXIT_SECONDS)
        code, who = self.process.exitcode, f"DataLoader2 {self.name} (pid {self.process.pid})"
        if code is None:
            return RuntimeError(f"{who} has closed its link. A stage may be closing descriptors that are not its own.")
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            return RuntimeError(f"{who} was killed by {name}. {_LIKELY_CAUSES.get(name, '')}".strip())
        if self.is_up or self._is_fork:
            return RuntimeError(f"{who} exited unexpectedly with exit code {code}. A stage may have called `exit`.")
        return RuntimeError(
            f"{who} exited with exit code {code} while starting; its error is above. It imports the main script "
            f"again, so keep the loader's loop under `if __name__ == '__main__':`."
        )

    def stack(self) -> str:
        """Where the child's threads are now."""
        if bootstrap.STACK_SIGNAL is None or not self.is_up:
            return f"{self.name} cannot show its stack."
        text = b""
        with suppress(OSError):
            os.kill(self.process.pid, bootstrap.STACK_SIGNAL)
            # It is written line by line, with no mark at the end.
            while channel.wait([self._stack_end.socket.fileno()], timeout=0.2 if text else 2):
                if not (more := self._stack_end.socket.recv(65536)):
                    break
                text += more
        return f"Stack of {self.name}:\n{text.decode(errors='replace') or '(it does not answer; it may be stopped)'}"


def stop(handles: list[Handle]) -> None:
    """Close the links, then kill: each step for all children, with one deadline."""
    handles = [handle for handle in handles if not handle.is_stopped]
    for handle in handles:
        handle.is_stopped = True
        handle._end.socket.close()
        handle._stack_end.close()
    try:
        _join(handles, _EXIT_SECONDS)
    finally:
        for handle in handles:
            if handle.process.exitcode is None:
                handle.process.kill()
        _join(handles, _KILL_SECONDS)
        for handle in handles:
            handle.replies.clear()
            handle.memory.close()
            handle._end.close()
            if handle.exit_fd is not None:
                os.close(handle.exit_fd)
            with suppress(ValueError):  # Not even SIGKILL ends a process that waits for a dead disk.
                handle.process.close()


def _join(handles: list[Handle], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for handle in handles:
        handle.process.join(max(deadline - time.monotonic(), 0))
