"""Copies of cached items, which later stages may edit in place."""

import copy
from typing import Any

import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def snapshot(item: Any) -> Any:
    """A deep copy. Unlike `copy.deepcopy`, it takes only a tensor's own part of a storage, and is quick on lists."""
    if type(item) in _IMMUTABLE:
        return item
    if type(item) is torch.Tensor and not vars(item):
        return item.clone()
    if type(item) is tuple or (isinstance(item, tuple) and hasattr(item, "_make")):
        return getattr(item, "_make", tuple)(map(snapshot, item))
    if isinstance(item, (dict, list)):
        twin = copy.copy(item)
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            if type(value) not in _IMMUTABLE:
                twin[key] = snapshot(value)
        return twin
    if isinstance(item, StreamWrapper):
        return StreamWrapper(snapshot(item.file_obj), None, item.name)
    try:
        return copy.deepcopy(item)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"in_memory_cache cannot copy a {type(item).__name__}: {error}. Read or decode it before the cache."
        ) from error
