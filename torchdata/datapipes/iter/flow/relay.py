"""The base of the pipes that pass their items on through a thread."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.iter.flow.read_ahead import ReadAhead
from torchdata.datapipes.utils.devices import device_follower

# How long stopping or pausing waits for a read under way, which may never return.
_PATIENCE_SECONDS = 2.0


class Relay(Stage[T_co]):
    """Yields one item for each that it reads, in order, and keeps nothing from one to the next.

    The thread runs on the device that is the consumer's current one when the pass starts.
    """

    _run_state: ClassVar[tuple[str, ...]] = ("_reader",)
    _reader: ReadAhead | None = None
    _needs_accelerator: ClassVar[bool] = False

    @contextmanager
    def _reading(self, items: Iterable[Any], capacity: int) -> Iterator[ReadAhead]:
        follow = device_follower(initialise=_uses_accelerator(self))
        self._reader = reader = ReadAhead(items, capacity, type(self).__name__, follow)
        # Also runs when the interpreter exits, which aborts if a thread is inside torch at that moment.
        close = weakref.finalize(self, CleanUp(), partial(reader.close, _PATIENCE_SECONDS))
        del items
        try:
            yield reader
        finally:
            close()

    def pause(self) -> None:
        """Stop reading ahead."""
        if self._reader is not None:
            self._reader.pause(_PATIENCE_SECONDS)

    def resume(self) -> None:
        """Read ahead again."""
        if self._reader is not None:
            self._reader.resume()

    def reset(self) -> None:
        """End the pass. Waits for the read under way, since the next pass reads the same pipes."""
        if self._reader is not None:
            self._reader.close(None)
            self._reader = None

    def shutdown(self) -> None:
        """End the pass, without waiting long for the read under way."""
        if self._reader is not None:
            self._reader.close(_PATIENCE_SECONDS)


def _uses_accelerator(pipe: Any) -> bool:
    """Whether this pipe, or one in the chain before it, is about to initialise the accelerator in any case."""
    while not (isinstance(pipe, Relay) and pipe._needs_accelerator):
        if (name := traits_of(pipe).input) is None:
            return False
        pipe = getattr(pipe, name, None)
    return True
