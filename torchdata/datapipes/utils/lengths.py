"""Lengths of pipes, and a way to ask for one that involves no guess, no warning and no pass over the data."""

from contextvars import ContextVar
from typing import Any

from torchdata.datapipes._base import Stage, T_co

# The question has to reach our pipes through the `__len__` of any pipes in between, which take no argument.
_exact_only: ContextVar[bool] = ContextVar("exact_only", default=False)


def known_length(pipe: Any) -> int:
    """`len(pipe)`, or a TypeError if one of our pipes would guess, warn or iterate to answer."""
    token = _exact_only.set(True)
    try:
        return len(pipe)
    finally:
        _exact_only.reset(token)


def refuse_if_exact_only(reason: str) -> None:
    """To be called by a `__len__` just before it guesses or iterates."""
    if _exact_only.get():
        raise TypeError(reason)


def no_length(pipe: object) -> TypeError:
    """The error for `len(pipe)` where it is unknown."""
    return TypeError(f"{type(pipe).__name__} instance doesn't have valid length")


def declared_length(pipe: object, length: int) -> int:
    """The `length` argument of a pipe, in which -1 means unknown."""
    if length == -1:
        raise no_length(pipe)
    return length


def input_length(pipe: object, source: Any) -> int:
    """The length of `source`, an input of `pipe`. The error for an unknown one names both the cause and `pipe`."""
    try:
        return len(source)
    except TypeError as error:
        cause = str(error).rstrip(".") or f"{type(source).__name__} has no length"
        raise TypeError(f"{cause}, so this {no_length(pipe)}") from error


class SameLength(Stage[T_co]):
    """A stage that yields one item for each that it reads."""

    def __len__(self) -> int:
        return input_length(self, getattr(self, self.input_name))
