"""Checks of constructor arguments, with one wording for all pipes."""

import math
import operator
import sys
from numbers import Real
from typing import Any


def check_callable(pipe: str, name: str, value: Any, *, optional: bool = False) -> None:
    if not callable(value) and not (optional and value is None):
        raise TypeError(f"A callable function is expected as {pipe}'s `{name}`, but got {type(value).__name__}.")


def check_type(pipe: str, name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{pipe}'s `{name}` must be of type {expected.__name__}, but got {type(value).__name__}.")


def as_integer(pipe: str, name: str, value: Any) -> int:
    """`value` as an int. Whole floats such as 1e4 count."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{pipe}'s `{name}` must be an integer, but got {value!r}.") from None


def at_least(minimum: int, pipe: str, name: str, value: Any, error: type[Exception] = ValueError) -> int:
    """`value` as an int that is `minimum` or more. `error` is the type that callers of torchdata 0.9 catch."""
    number = as_integer(pipe, name, value)
    if number < minimum:
        raise error(f"{pipe}'s `{name}` must be at least {minimum}, but got {number}.")
    return number


def as_bound(pipe: str, name: str, value: Any, error: type[Exception] = ValueError) -> int:
    """Like `at_least`, for an upper bound. Those are often computed or infinite, so any number is rounded up."""
    if isinstance(value, (float, Real)) and float(value) > 0:
        value = sys.maxsize if float(value) >= sys.maxsize else math.ceil(value)
    return at_least(1, pipe, name, value, error)


def checked_columns(pipe: str, name: str, value: Any) -> list[Any] | None:
    """A choice of columns as a list, or None for all."""
    if isinstance(value, str):
        raise TypeError(f"{pipe}'s `{name}` must be a list of names, such as [{value!r}].")
    names = None if value is None else list(value)
    if names is not None and not 0 < len(names) == len(set(names)):
        raise ValueError(f"{pipe}'s `{name}` must name at least one column, and each only once, but got {names}.")
    return names
