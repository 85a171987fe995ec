"""What the openers share."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.redaction import RedactedFile, Redaction, shown
from torchdata.datapipes._io.retries import retry_seconds
from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.lengths import SameLength

DEFAULT_MOST_FAILURES = 100


def read_mode(mode: str) -> str:
    """`mode` as `open` takes it: "b" and "t" are short for "rb" and "rt"."""
    return "r" + mode if mode in ("b", "t") else mode


def redacted(file: Any, redaction: Redaction) -> StreamWrapper:
    """The stream of a library's open file, whose errors may quote credentials."""
    return StreamWrapper(RedactedFile(file, redaction) if redaction.secrets() else file)


class SkippingOpener(SameLength[tuple[str, StreamWrapper]]):
    """Opens one input at a time, and with `skip_on_error` goes on past those that fail.

    A stream stays readable after the next has been opened, and after the pass has ended.
    """

    _run_state: ClassVar[tuple[str, ...]] = ("_skipped",)
    skip_on_error = False
    max_consecutive_failures = DEFAULT_MOST_FAILURES
    # A disk cache watches this count, so that it does not record an entry with a file missing.
    _skipped = 0

    def _set_skipping(self, skip_on_error: bool, max_consecutive_failures: int) -> None:
        self.skip_on_error = skip_on_error
        stage = type(self).__name__
        self.max_consecutive_failures = at_least(1, stage, "max_consecutive_failures", max_consecutive_failures)

    def _opener(self) -> Callable[[Any], tuple[Any, StreamWrapper]]:
        """The function that opens the inputs of one pass."""
        raise NotImplementedError

    def declare_traits(self) -> Traits:
        return Traits(
            count=None if self.skip_on_error else same_count,
            drops=self.skip_on_error,
            holds=False,
            opens=True,
            skipped=lambda: self._skipped,
        )

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        # A mistyped setting is an error of the run, which must not pass for one of each file.
        read_ahead_bytes()
        retry_seconds()
        open_item = self._opener()
        in_a_row = 0
        for item in items:
            try:
                opened = [open_item(item)]
            except Exception as error:
                if not self.skip_on_error or isinstance(error, ImportError):
                    raise
                in_a_row += 1
                self._skip(item, error, in_a_row)
            else:
                in_a_row = 0
                # Not kept here, so that a stream that the consumer drops stops fetching.
                yield opened.pop()

    def _skip(self, item: Any, error: Exception, in_a_row: int) -> None:
        failure = str(error)
        if "://" in (name := shown(item)) and name not in failure:
            failure = f"Cannot open {name}: {type(error).__name__}: {failure}"
        if in_a_row >= self.max_consecutive_failures:
            raise RuntimeError(
                f"{type(self).__name__} gives up after {in_a_row} files in a row could not be opened. If so many are "
                f"expected to fail, raise `max_consecutive_failures`. The last error was: {failure}"
            ) from error
        self._skipped += 1
        warnings.warn(f"{failure.removesuffix('.')}, skipping...", stacklevel=1)
