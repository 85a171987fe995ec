"""Maps items, and goes on past those that fail."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._io.redaction import shown_key, without_key_secrets
from torchdata.datapipes._ranks import rank_and_world_size, worker_and_count
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.items.columns import check_function, mapping, output_column
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.streams import janitor

_logger = logging.getLogger("torchdata.datapipes")


def _key_of(item: Any) -> Any:
    """The `__key__` of a sample, or the path in a `(path, stream)` pair."""
    if isinstance(item, dict):
        return item.get("__key__")
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and hasattr(item[1], "read"):
        return item[0]
    return None


@functional_datapipe("map_or_skip")
class MapOrSkip(Stage[T_co]):
    """Like `map`, but log and skip each item on which `fn` raises, and close its streams.

    >>> list(IterableWrapper(["1", "two", "3"]).map_or_skip(int))
    [1, 3]

    Failures are warnings on the logger `torchdata.datapipes`. It raises RuntimeError at failure number
    `max_consecutive_failures` in a row, and after a pass over all the data in which every item failed. Errors of
    earlier stages are not caught. It has no length.
    """

    _run_state = ("_skipped", "_is_resumed", "_in_a_row")
    # Whether the next pass starts in mid-epoch, where the few items that are left may all be bad.
    _is_resumed = False
    # The items skipped in all passes, because one epoch can have many passes, as under `cycle`.
    _skipped = 0
    # The failures with which the last pass ended. `Mix` and `in_windows` cut one stream into many passes.
    _in_a_row = 0

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        max_consecutive_failures: int = 100,
    ) -> None:
        check_function("MapOrSkip", fn, input_col)
        self.source_datapipe = source_datapipe
        self.fn = fn
        self.input_col = input_col
        self.output_col = output_column("MapOrSkip", input_col, output_col)
        self.max_consecutive_failures = at_least(1, "MapOrSkip", "max_consecutive_failures", max_consecutive_failures)

    def declare_traits(self) -> Traits:
        return Traits(
            holds=False, functions=(self.fn,), settings={}, skipped=lambda: self._skipped, on_resume=self._on_resume
        )

    def _on_resume(self) -> None:
        self._is_resumed = True

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        apply = mapping(self.fn, self.input_col, self.output_col)
        seen, in_a_row = 0, self._in_a_row if self._is_resumed else 0
        is_whole, self._is_resumed = not self._is_resumed, False
        failure = ""
        for seen, item in enumerate(items, 1):
            # The key is read first, because the function may remove it.
            key = _key_of(item)
            try:
                result = apply(item)
            except Exception as error:
                self._in_a_row = in_a_row = in_a_row + 1
                which = f"item {seen - 1}" if key is None else f"sample {shown_key(key)!r}"
                failure = f"{which}: {type(error).__name__}: {without_key_secrets(str(error), key)}"
                self._skipped += 1
                _logger.warning("map_or_skip skips %s", failure)
                janitor(item)
                if in_a_row >= self.max_consecutive_failures:
                    raise RuntimeError(
                        f"map_or_skip gives up after {in_a_row} failures in a row. If so many bad samples are "
                        f"expected, raise `max_consecutive_failures`. The last was {failure}"
                    ) from error
            else:
                self._in_a_row = in_a_row = 0
                yield result
        # The share of one worker or rank among several may be a single bad sample.
        if is_whole and seen and in_a_row == seen and worker_and_count()[1] == rank_and_world_size()[1] == 1:
            raise RuntimeError(
                f"map_or_skip failed on every one of its {seen} items. Use `map` to see the traceback. "
                f"The last was {failure}"
            )

    def __len__(self) -> int:
        raise TypeError("MapOrSkip's length relies on how many items fail.")
