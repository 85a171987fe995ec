"""Pipes whose function turns its input into any number of items."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.items.batching import batches
from torchdata.datapipes.iter.items.columns import check_function, reading, selector
from torchdata.datapipes.iter.items.shuffling import Shuffling
from torchdata.datapipes.utils.arguments import as_bound, at_least, check_callable
from torchdata.datapipes.utils.lengths import input_length, refuse_if_exact_only

_END: Any = object()


def _unknown_length(pipe: object) -> TypeError:
    return TypeError(f"{type(pipe).__name__}'s length relies on the output of its function.")


def _expander(fn: Callable[..., Any] | None, input_col: Any) -> Callable[[Any], Iterable[Any]]:
    if fn is not None:
        return reading(fn, input_col)
    single = isinstance(input_col, (list, tuple)) and len(input_col) == 1
    return selector(input_col[0] if single else input_col)


@functional_datapipe("flatmap")
class FlatMapper(Stage[T_co]):
    """Yield everything in `fn(item)`, for each item. Without `fn`, yield everything in the item.

    >>> list(IterableWrapper(["a b", "c"]).flatmap(str.split))
    ['a', 'b', 'c']

    `input_col` picks the column that `fn` gets; a list of columns gives one argument each.
    """

    input_name = "datapipe"

    def __init__(self, datapipe: IterDataPipe, fn: Callable[..., Any] | None = None, input_col: Any = None) -> None:
        if fn is not None:
            check_function("FlatMapper", fn, input_col)
        self.datapipe = datapipe
        self.fn = fn
        self.input_col = input_col

    def declare_traits(self) -> Traits:
        return Traits(functions=(self.fn,) if self.fn else (), settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        expand = _expander(self.fn, self.input_col)
        for item in items:
            yield from expand(item)

    def __len__(self) -> int:
        raise _unknown_length(self)


@functional_datapipe("shuffled_flatmap")
class ShuffledFlatMapper(Shuffling[T_co]):
    """Like `flatmap`, but keep `buffer_size` results open and take each item from a random one of them.

    >>> "".join(IterableWrapper(["abc", "XYZ"]).shuffled_flatmap().set_seed(0))
    'XaYZbc'

    Each result keeps its own order. `set_seed` lasts one pass; an unseeded pass follows `torch.manual_seed`.
    Without `fn`, `len` reads a source that has a length, to add up the lengths of its items.
    """

    def __init__(
        self,
        datapipe: IterDataPipe,
        fn: Callable[..., Any] | None = None,
        input_col: Any = None,
        buffer_size: int = 100,
    ) -> None:
        if fn is not None:
            check_function("ShuffledFlatMapper", fn, input_col)
        super().__init__(datapipe)
        self.fn = fn
        self.input_col = input_col
        self.buffer_size = at_least(1, "ShuffledFlatMapper", "buffer_size", buffer_size, AssertionError)

    def declare_traits(self) -> Traits:
        settings = {"buffer_size": self.buffer_size, "shuffle": self._enabled}
        return Traits(functions=(self.fn,) if self.fn else (), settings=settings)

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        expand = _expander(self.fn, self.input_col)
        if not self._enabled:
            for item in items:
                yield from expand(item)
            return
        # Seeded orders depend on when each draw is made: a slot that runs out is tried again without a new one.
        draw = self._rng.randrange
        slot = draw(self.buffer_size)
        opened: list[Iterator[T_co]] = []
        for item in items:
            if len(opened) == self.buffer_size:
                while (value := next(opened[slot], _END)) is not _END:
                    yield value
                    slot = draw(self.buffer_size)
                del opened[slot]
            opened.append(iter(expand(item)))
        while opened:
            slot = draw(len(opened))
            if (value := next(opened[slot], _END)) is _END:
                del opened[slot]
            else:
                yield value

    def __len__(self) -> int:
        if self.fn is not None:
            raise _unknown_length(self)
        refuse_if_exact_only("shuffled_flatmap() has to read its source to find its length.")
        # `list` asks for the length, and a source without one may be endless or readable only once.
        input_length(self, self.datapipe)
        expand = _expander(None, self.input_col)
        return sum(input_length(self, expand(item)) for item in self.datapipe)


@functional_datapipe("map_batches")
class BatchMapper(Stage[T_co]):
    """Call `fn` on lists of `batch_size` items, and yield everything in its results.

    >>> list(IterableWrapper(range(5)).map_batches(reversed, 2))
    [1, 0, 3, 2, 4]

    With `input_col`, the list holds that column of each item, or a list of those columns. The others are dropped.
    """

    input_name = "datapipe"

    def __init__(
        self, datapipe: IterDataPipe, fn: Callable[[Any], Any], batch_size: int, input_col: Any = None
    ) -> None:
        check_callable("BatchMapper", "fn", fn)
        self.datapipe = datapipe
        self.fn = fn
        self.batch_size = as_bound("BatchMapper", "batch_size", batch_size, AssertionError)
        self.input_col = input_col

    def declare_traits(self) -> Traits:
        return Traits(functions=(self.fn,), settings={"batch_size": self.batch_size})

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        if self.input_col is not None:
            select, several = selector(self.input_col), isinstance(self.input_col, (list, tuple))
            items = (list(select(item)) if several else select(item) for item in items)
        for batch in batches(items, self.batch_size):
            yield from self.fn(batch)

    def __len__(self) -> int:
        raise _unknown_length(self)
