"""Maps items with a coroutine function."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.items.batching import batches
from torchdata.datapipes.iter.items.columns import output_column, reading, writer
from torchdata.datapipes.utils.arguments import as_bound
from torchdata.datapipes.utils.lengths import input_length
from torchdata.datapipes.utils.spacing import spaced


def _has_length(pipe: Any) -> bool:
    try:
        len(pipe)
    except (TypeError, NotImplementedError):
        return False
    return True


@functional_datapipe("async_map_batches")
class BatchAsyncMapper(Stage[Any]):
    """Like `map` with an `async def` function, awaited for `batch_size` items together. Order is kept.

    >>> async def double(number):
    ...     return 2 * number
    >>> list(IterableWrapper(range(5)).async_map_batches(double, batch_size=2))
    [0, 2, 4, 6, 8]

    At most `max_concurrency` calls are under way. With `flatten=False` it yields a list per batch. Each pass has
    an event loop of its own; an error cancels the rest of its batch.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> None:
        if not (inspect.iscoroutinefunction(async_fn) or inspect.iscoroutinefunction(type(async_fn).__call__)):
            raise ValueError(
                f"BatchAsyncMapper's `async_fn` must be defined with `async def`, but got {async_fn!r}. "
                "For a plain function, use `threadpool_map`."
            )
        self.source_datapipe = spaced(source_datapipe, 2 + _has_length(source_datapipe) if flatten else 1)
        self.async_fn = async_fn
        self.batch_size = as_bound("BatchAsyncMapper", "batch_size", batch_size, AssertionError)
        self.input_col = input_col
        self.output_col = output_column("BatchAsyncMapper", input_col, output_col)
        self.max_concurrency = as_bound("BatchAsyncMapper", "max_concurrency", max_concurrency)
        # An attribute named `flatten` would hide the functional form `.flatten()`.
        self._flatten = flatten

    def declare_traits(self) -> Traits:
        if self._flatten:
            return Traits(count=same_count, drops=False, holds=False, reads_ahead=True, functions=(self.async_fn,))
        return Traits(drops=False, holds=False, functions=(self.async_fn,), settings={"batch_size": self.batch_size})

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        from torchdata.datapipes.iter.items.event_loop import PrivateLoop

        call, write = reading(self.async_fn, self.input_col), writer(self.input_col, self.output_col)
        with closing(PrivateLoop()) as loop:
            for batch in batches(items, self.batch_size):
                results = loop.map(call, batch, self.max_concurrency)
                mapped = [write(item, result) for item, result in zip(batch, results, strict=True)]
                yield from mapped if self._flatten else [mapped]

    def __len__(self) -> int:
        length = input_length(self, self.source_datapipe)
        return length if self._flatten else -(-length // self.batch_size)
