"""Pipes whose function turns its input into any number of items."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes.iter.items.columns import check_function, reading, selector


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

    _input = "datapipe"

    def __init__(self, datapipe: IterDataPipe, fn: Callable[..., Any] | None = None, input_col: Any = None) -> None:
        if fn is not None:
            check_function(type(self).__name__, fn, input_col)
        self.datapipe = datapipe
        self.fn = fn
        self.input_col = input_col

    def _process(self, items: Iterable[Any]) -> Iterator[T_co]:
        expand = _expander(self.fn, self.input_col)
        for item in items:
            yield from expand(item)

    def __len__(self) -> int:
        raise _unknown_length(self)
