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


def output_column(pipe: str, input_col: Any, output_col: Any) -> Any:
    """`output_col` as one column or None."""
    if output_col is not None and input_col is None:
        raise ValueError(f"{pipe}'s `output_col` must be None when `input_col` is None.")
    if not isinstance(output_col, (list, tuple)):
        return output_col
    if len(output_col) != 1:
        raise ValueError(f"{pipe}'s `output_col` must be a single-element list or tuple, but got {output_col!r}.")
    return output_col[0]


def writer(input_col: Any, output_col: Any) -> Callable[[Any, Any], Any]:
    """A function from an item and its result to the item to yield. Lists and dicts are edited in place."""
    if input_col is None:
        return lambda item, result: result
    inputs = input_col if isinstance(input_col, (list, tuple)) else [input_col]
    target, used_up = (inputs[0], sorted(inputs[1:], reverse=True)) if output_col is None else (output_col, [])

    def write(item: Any, result: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(write(list(item), result))
        if output_col == -1:
            item.append(result)
        else:
            item[target] = result
        for column in used_up:
            del item[column]
        return item

    return write


def mapping(fn: Callable[..., Any], input_col: Any, output_col: Any) -> Callable[[Any], Any]:
    """What `map(fn, input_col, output_col)` does to one item."""
    if input_col is None:
        return fn
    call, write = reading(fn, input_col), writer(input_col, output_col)
    return lambda item: write(item, call(item))
