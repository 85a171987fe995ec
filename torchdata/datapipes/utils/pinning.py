"""Copies the tensors in a batch to page-locked memory."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def pin_memory_fn(data: Any, device: Any = None) -> Any:
    """Return `data` with everything in it that has a `pin_memory` method pinned, at any depth.

    >>> pin_memory_fn({"names": ("a", "b"), "count": 2})
    {'names': ('a', 'b'), 'count': 2}

    Mappings and sequences keep their type, or become dicts and lists if it cannot be built from its contents.
    Pinning a tensor needs an accelerator.
    """
    if isinstance(data, torch.Tensor):
        return data.pin_memory(device)
    if hasattr(data, "pin_memory"):
        # torch's DataLoader calls this method without a device, so many classes take none.
        return data.pin_memory(device) if _takes_argument(data.pin_memory) else data.pin_memory()
    if isinstance(data, Mapping):
        return _rebuilt(data, {key: pin_memory_fn(value, device) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes, bytearray, memoryview, range)):
        return _rebuilt(data, [pin_memory_fn(value, device) for value in data])
    return data


def _takes_argument(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _rebuilt(original: Any, contents: Any) -> Any:
    kind = type(original)
    try:
        return kind(*contents) if isinstance(original, tuple) and hasattr(kind, "_fields") else kind(contents)
    except TypeError:
        return contents
