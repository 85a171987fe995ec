"""Copies the tensors in a batch to page-locked memory."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch


def pin_memory_fn(data: Any, device: Any = None) -> Any:
    """Return `data` with everything in it that has a `pin_memory` method pinned, at any depth.

    >>> pin_memory_fn({"names": ("a", "b"), "count": 2})
    {'names': ('a', 'b'), 'count': 2}

    Mutable mappings and sequences are copied, with their attributes. Others are built anew from their contents, or
    become dicts and lists if that fails. A tensor is pinned for the current accelerator; `device` is only passed to
    other objects' `pin_memory` methods that ask for one.
    """
    if isinstance(data, torch.Tensor):
        return data.pin_memory()
    if hasattr(data, "pin_memory"):
        # torch's DataLoader calls this method without a device, so many classes take none.
        return data.pin_memory(device) if _takes_device(data.pin_memory) else data.pin_memory()
    if isinstance(data, Mapping):
        return _rebuilt(data, {key: pin_memory_fn(value, device) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes, bytearray, memoryview, range)):
        return _rebuilt(data, [pin_memory_fn(value, device) for value in data])
    return data


def _takes_device(method: Callable[..., Any]) -> bool:
    """An optional argument may mean anything: PyTorch Geometric's are the names of the fields to pin."""
    try:
        first = next(iter(inspect.signature(method).parameters.values()))
    except (TypeError, ValueError, StopIteration):
        return False
    is_positional = first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    return is_positional and (first.name == "device" or first.default is first.empty)


def _rebuilt(original: Any, contents: Any) -> Any:
    kind = type(original)
    try:
        if isinstance(original, (MutableMapping, MutableSequence)):
            return _filled_copy(original, contents)
        return kind(*contents) if isinstance(original, tuple) and hasattr(kind, "_fields") else kind(contents)
    except TypeError:
        return contents


def _filled_copy(original: Any, contents: Any) -> Any:
    twin = copy.copy(original)
    if not hasattr(original, "__copy__"):
        # A wrapper's plain copy shares the container that it wraps, and filling that would change the original.
        for name, value in getattr(twin, "__dict__", {}).items():
            if isinstance(value, (dict, list)):
                vars(twin)[name] = copy.copy(value)
    for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
        twin[key] = value
    return twin
