"""Loads optional dependencies on first use."""

import importlib
from typing import Any


def require(module: str, *, extra: str, needed_by: str) -> Any:
    """Import `module`, or raise an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{needed_by} needs the module {module!r}, which is not installed. Install torchdata-datapipes with its "
            f"{extra!r} extra: `pip install '.[{extra}]'` in its checkout.",
            name=error.name,
        ) from error
