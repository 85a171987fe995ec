"""What a loader must know when Lightning drives it. Lightning is never imported; its loop is found among the callers.

Lightning takes one batch ahead from a loader without a length, and ends an epoch at `limit_train_batches` without
telling the loader. Its checkpoints have neither fact, so a state that ignored them would lose or repeat batches.
"""

import inspect
import sys
import warnings
from typing import Any, NamedTuple

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def _caller(class_name: str) -> Any:
    """The object of this class of Lightning's whose method is running, if there is one."""
    frame = inspect.currentframe() if any(package in sys.modules for package in _PACKAGES) else None
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES) and frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if any(cls.__name__ == class_name for cls in type(owner).__mro__):
                return owner
        frame = frame.f_back
    return None


def may_take_ahead() -> bool:
    """Whether the iterator that is being made is for Lightning's fetcher."""
    return _caller("_PrefetchDataFetcher") is not None


class Use(NamedTuple):
    # Whether the last item that the loader has yielded has yet to be trained on.
    holds_one: bool = False
    # Whether no more items of this epoch will be.
    has_left: bool = False


def use() -> Use:
    """How Lightning has used the epoch, if it is Lightning that asks for the state."""
    loop = _caller("_FitLoop")
    if loop is None:
        return Use()
    try:
        progress, held = loop.epoch_loop.batch_progress, getattr(loop._data_fetcher, "batches", ())
        return Use(bool(held), progress.is_last_batch or progress.current.ready >= loop.max_batches)
    except (AttributeError, TypeError):
        warnings.warn(
            "This release of Lightning keeps its progress where DataLoader2 cannot see it. The checkpoint is exact "
            "only if the loader has a length and `limit_train_batches` is not set.",
            stacklevel=1,
        )
        return Use()
