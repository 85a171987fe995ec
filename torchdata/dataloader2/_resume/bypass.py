"""Decides which maps a replay may leave out."""

import dis
import enum
import functools
import types
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch.utils.data import DataChunk

from torchdata.dataloader2._run.passes import Pass
from torchdata.datapipes import iter as pipes
from torchdata.datapipes import map as map_pipes
from torchdata.datapipes._torch import ForkContainer

_MAPS = (pipes.Mapper, pipes.Collator)
# These never look at an item, and hold none between two of their own.
_BLIND = (
    pipes.Enumerator,
    pipes.Header,
    pipes.LengthSetter,
    pipes.ShardingFilter,
    pipes.ShardingRoundRobinDispatcher,
)
# These yield one object more than once, so a map that edits it in place affects later items.
_SHARING = (pipes.Repeater, pipes.InMemoryCacheHolder, map_pipes.InMemoryCacheHolder, ForkContainer)
_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath, types.ModuleType),
    *(numpy.dtype, numpy.number, torch.dtype, torch.device),
)


def bypassable_maps(run: Pass, fast_forward: bool | None) -> list[Any]:
    """The maps at the end of the body on whose results, and on whose having run, no later item depends."""
    if fast_forward is False:
        return []
    if fast_forward is None and any(isinstance(pipe, _SHARING) for pipe in run.pipes):
        return []
    maps = []
    for stage in reversed(run.stages):
        if type(stage) in _MAPS and (fast_forward or is_plain(stage.fn)):
            maps.append(stage)
        elif type(stage) not in _BLIND and not (type(stage) is pipes.Batcher and stage.wrapper_class is DataChunk):
            break
    return maps


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is a constant, or a function or partial with only constants to remember anything in."""
    if isinstance(value, _CONSTANTS):
        return True
    if isinstance(value, type):
        return value.__module__ == "builtins" or depth > 0
    if isinstance(value, (tuple, frozenset)):
        parts = list(value)
    elif type(value) is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.BuiltinFunctionType):
        parts = [value.__self__]
    elif isinstance(value, types.FunctionType) and not _rebinds_closure(value.__code__):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:
            return False
        parts = [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
    else:
        return False
    return depth < 8 and all(is_plain(part, depth + 1) for part in parts)


@functools.lru_cache(maxsize=256)
def _rebinds_closure(code: types.CodeType) -> bool:
    if not code.co_freevars:
        return False
    return any(
        instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in code.co_freevars
        for instruction in dis.get_instructions(code)
    ) or any(_rebinds_closure(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
