"""The meaning of `input_col` and `output_col`, which is that of torch's `map`."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.utils.common import validate_input_col

from torchdata.datapipes.utils.arguments import check_callable


def check_function(pipe: str, fn: Any, input_col: Any) -> None:
    """Refuse an `fn` that cannot be called with these columns."""
    check_callable(pipe, "fn", fn)
    validate_input_col(fn, input_col)


def selector(input_col: Any) -> Callable[[Any], Any]:
    """A function from an item to its column, or to a tuple of its columns."""
    if input_col is None:
        return lambda item: item
    if isinstance(input_col, (list, tuple)):
        return lambda item: tuple([item[column] for column in input_col])
    return lambda item: item[input_col]


def reading(fn: Callable[..., Any], input_col: Any) -> Callable[[Any], Any]:
    """A function from an item to the result of `fn`, which gets one argument per column."""
    if input_col is None:
        return fn
    select = selector(input_col if isinstance(input_col, (list, tuple)) else [input_col])
    return lambda item: fn(*select(item))
