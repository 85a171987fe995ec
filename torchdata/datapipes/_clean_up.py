"""Keeps a clean-up that waits for a lock or a thread out of the garbage collector.

The collector closes dropped streams and generators in whichever thread happens to allocate. That thread may hold the
lock that the clean-up needs, or be the one that it waits for.
"""

import _thread
import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar


class CleanUp:
    """Call it with a step, in `close` or `finally`. Make it beforehand, since that starts watching the collector."""

    # All on the class, because a module's globals may be gone when Python exits.
    _is_exiting = staticmethod(sys.is_finalizing)
    # The phase that the collector announced last is at the end.
    _phases: ClassVar[OrderedDict[str, None]] = OrderedDict(start=None, stop=None)

    def __init__(self) -> None:
        # A callback in C, because one in Python would swallow a Ctrl-C that arrives while it runs.
        note_phase: Callable[..., None] = self._phases.move_to_end
        if note_phase not in gc.callbacks:
            gc.callbacks.append(note_phase)

    def __call__(self, step: Callable[[], object]) -> None:
        """Run `step` now; during a collection, on a thread of its own; and not at all once Python is exiting."""
        if self._is_exiting():
            # Daemon threads have been stopped by now, perhaps with a lock held.
            return
        if list(self._phases)[-1] == "start":
            thread = threading.Thread(target=step, name="torchdata-clean-up", daemon=True)
            # `Thread.start` takes locks and waits, so a bare thread calls it. It fails if the system has no more.
            with suppress(RuntimeError):
                _thread.start_new_thread(thread.start, ())
                return
        step()
