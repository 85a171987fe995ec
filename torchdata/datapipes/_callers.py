"""Finds another library's object among the callers, for what that library does not tell us. Nothing is imported."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any


def callers(*packages: str) -> Iterator[Any]:
    """The objects that are running a method which these packages define, innermost first."""
    frame = inspect.currentframe() if any(package in sys.modules for package in packages) else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(packages) and frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def is_named(value: Any, *class_names: str) -> bool:
    """`isinstance`, by the names of the classes."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)
