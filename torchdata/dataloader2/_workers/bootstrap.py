"""The first code that a child runs: cuts it loose from what it has inherited, and ties its life to its parent's."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from torchdata.dataloader2._workers import link
from torchdata.dataloader2._workers.channel import Channel, Closed
from torchdata.dataloader2._workers.errors import RemoteError
from torchdata.dataloader2._workers.protocol import Alive, Failed, Setup

# Asks a child for its stack. Its default action is to do nothing, so it is safe to send at any time.
STACK_SIGNAL = getattr(signal, "SIGURG", None)

# How long a child may go on once its parent has let go of it. The parent's own deadlines come first.
_ORPHAN_SECONDS = 5.0


def main(role: Any, name: str, setup: Setup | None, ends: list[link.End], stack_end: link.End | None) -> None:
    """`ends[0]` leads to the main process, which sends `setup` there if the child is no fork."""
    # Collecting what a fork inherits would copy its pages, and run finalizers that belong to the parent.
    gc.freeze()
    # Ctrl-C reaches the whole process group, and the main process decides. SIG_IGN would outlive an exec.
    signal.signal(signal.SIGINT, lambda *_: None)
    # So does a scheduler's SIGTERM. The main process may need more items to reach a checkpoint.
    signal.signal(signal.SIGTERM, partial(_outlast, os.getpid()))
    signal.set_wakeup_fd(-1)
    link.receive(ends if stack_end is None else [*ends, stack_end])
    if stack_end is not None and STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, stack_end.socket.fileno())
    channel = Channel(ends[0].socket)
    _end_with_parent(channel.fd)
    torch.set_num_threads(1)
    with suppress(Closed):
        channel.send(Alive())
        try:
            child = role(name, setup or _receive_setup(channel), channel, ends)
        except Exception as error:
            channel.send(Failed(None, RemoteError.of(error, name)))
            # Exiting now would be taken for a death.
            while True:
                channel.next_message()
        child.serve()


def _outlast(pid: int, number: int, frame: object) -> None:
    """Ignore the signal, but not in a process that a user's stage has forked."""
    if os.getpid() != pid:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _receive_setup(channel: Channel) -> Setup:
    return pickle.loads(channel.next_message())


def _end_with_parent(link_fd: int) -> None:
    """An idle child sees its link close. This is for a child that is stuck in a user's code."""
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(select, "poll"):
        return
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the child when the parent's end of this pipe closes, even if a thread holds the GIL for ever.
        with suppress(OSError, AttributeError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        poll = select.poll()
        poll.register(parent.sentinel, select.POLLIN)
        # Other forks of the parent may hold that pipe open, but none holds the link.
        poll.register(link_fd, select.POLLHUP)
        watched = 2
        while watched:
            for fd, event in poll.poll():
                if event & select.POLLNVAL:
                    # A stage has closed it, which says nothing of the parent.
                    poll.unregister(fd)
                    watched -= 1
                else:
                    time.sleep(_ORPHAN_SECONDS)
                    os._exit(1)

    threading.Thread(target=watch, name="ParentWatch", daemon=True).start()
