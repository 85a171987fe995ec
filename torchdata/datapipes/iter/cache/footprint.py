"""Estimates the memory that an item keeps alive."""

import gc
import sys
import types
from typing import Any

import numpy
import torch

# These live on whether or not an item refers to them.
_SHARED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def footprint(item: Any) -> int:
    """Bytes held by `item` and all that it refers to. A view counts as the whole buffer that it pins."""
    total = 0
    seen: dict[int, Any] = {}
    pending = [item]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _SHARED):
            continue
        seen[id(value)] = value
        total += sys.getsizeof(value, 0)
        if isinstance(value, torch.Tensor):
            total += _tensor_bytes(value)
        elif isinstance(value, numpy.ndarray):
            pending.append(value.base)
            if value.dtype.hasobject:
                pending.extend(value.ravel().tolist())
        else:
            total += _pixel_bytes(value)
            pending.extend(gc.get_referents(value))
    return total


def _tensor_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.untyped_storage().nbytes()
    entries = tensor.to_sparse_coo().coalesce()
    return _tensor_bytes(entries.indices()) + _tensor_bytes(entries.values())


def _pixel_bytes(value: Any) -> int:
    # Pillow keeps pixels where `getsizeof` does not look.
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or not isinstance(value, pillow.Image):
        return 0
    return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
