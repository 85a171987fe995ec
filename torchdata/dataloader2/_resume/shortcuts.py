"""Decides, from the stages' traits, how much of a pipeline a resumed epoch has to run again."""

import dis
import enum
import functools
import types
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy
import torch

from torchdata.dataloader2._resume import RESTART_HINT, gauges
from torchdata.dataloader2._resume.carry import declares_state
from torchdata.dataloader2._resume.position import Mark
from torchdata.dataloader2._run.passes import Chain, Pass, Step
from torchdata.dataloader2._run.profile import stage_name
from torchdata.datapipes._traits import Traits, is_stock

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath, types.ModuleType),
    *(numpy.dtype, numpy.number, torch.dtype, torch.device),
)


def is_transparent(traits: Traits) -> bool:
    """Whether counting the stage's input tells all that it has done between two outputs."""
    return not traits.holds and (traits.is_one_for_one or not traits.reads_ahead)


def is_stateless(steps: list[Step]) -> bool:
    """Whether these stages can start at any item of their input."""
    return all(is_transparent(traits) and not traits.numbers for _, traits in steps)


def is_seekable(chain: Chain) -> bool:
    """Whether the source of a chain without relays can start anywhere, and so can all stages after it."""
    return chain.source.traits.seeks and is_stateless(chain.steps)


def seeks(datapipe: Any) -> bool:
    chain = Chain.of(datapipe)
    chain.take_relays()
    return is_seekable(chain)


def can_be_skipped(traits: Traits) -> bool:
    """Whether a replay can do without running the stage, as long as its functions remember nothing."""
    return is_transparent(traits) and not (traits.looks and traits.numbers)


def remembers(step: Step) -> str | None:
    """Why leaving out the stage's functions may change later items, if it may."""
    if declares_state(step.pipe) or all(is_plain(fn) or declares_state(fn) for fn in step.traits.functions):
        return None
    return (
        f"{stage_name(step.pipe)} may remember something from item to item. If it does not, load with "
        f"`fast_forward=True`; if it does, give it `state_dict` and `load_state_dict`"
    )


def cannot_seek() -> ValueError:
    return ValueError(
        f"The position was saved from a source that seeks, and the pipeline now has a stage that holds or numbers "
        f"items, such as `shuffle` or `header`. Leave it out until this epoch is over. {RESTART_HINT}"
    )


class Shortcut(NamedTuple):
    # The place in the chain from which stages are left out.
    start: int
    # The stage that keeps it from starting earlier, and the remedy, if that leaves a user's function to run in full.
    obstacle: str | None = None


def choose(run: Pass, names: dict[int, str], mark: Mark | None, fast_forward: bool | None) -> Shortcut:
    """The stages at the chain's end on whose results, and on whose having run, no later item depends."""
    steps = run.chain.steps
    if mark is None or fast_forward is False:
        return Shortcut(len(steps))
    start, obstacle = len(steps), None
    while start and (obstacle := _obstacle(steps[start - 1], names, mark, fast_forward)) is None:
        start -= 1
        if steps[start].traits.reads_ahead and mark.generators and not fast_forward:
            obstacle = _threads(steps[start].pipe)
            break
    if not fast_forward and (problem := _problem(run, steps[start:], mark)):
        start, obstacle = len(steps), problem
    left_out = {id(pipe) for pipe, _ in (*steps[start:], *run.relays)}
    # Functions of file names, which come before any reader of shards, cost next to nothing.
    readers = [place for place, pipe in enumerate(run.pipes) if run.traits[id(pipe)].groups]
    costly = [pipe for pipe in run.pipes[min(readers, default=0) :] if id(pipe) not in left_out]
    if not any(run.traits[id(pipe)].functions or not _is_known(run, pipe) for pipe in costly):
        return Shortcut(start)
    return Shortcut(start, obstacle or _holds(run.chain.source.pipe))


def _is_known(run: Pass, pipe: Any) -> bool:
    """Whether the pipe is a source, or has declared what it does."""
    traits = run.traits[id(pipe)]
    return not run.inputs[id(pipe)] or traits.settings is not None or not traits.holds


def _holds(pipe: Any) -> str:
    if is_stock(pipe):
        return f"{stage_name(pipe)} holds items, so the stages before it run in full. Decode after it"
    return f"{stage_name(pipe)} holds items, or has not declared that it does not. Decode after it, or give it traits"


def _threads(pipe: Any) -> str:
    return (
        f"{stage_name(pipe)} reads ahead while random numbers are drawn. Put it last in a worker, or load with "
        f"`fast_forward=True` if nothing before it is random"
    )


def _obstacle(step: Step, names: dict[int, str], mark: Mark, fast_forward: bool | None) -> str | None:
    pipe, traits = step
    if not can_be_skipped(traits) or traits.syncs:
        return _holds(pipe)
    if mark.readings is None and (traits.reads_ahead or (traits.looks and not traits.is_one_for_one)):
        return f"the state is of format 1, which did not count the items that enter {stage_name(pipe)}"
    if fast_forward:
        return None
    if mark.readings is None and not all(map(is_plain, traits.functions)):
        return f"the state is of format 1, which did not ask {stage_name(pipe)} for its state"
    if mark.generators and (mark.readings or {}).get(gauges.DREW_AHEAD + names[id(pipe)]):
        return _threads(pipe)
    return remembers(step)


def _problem(run: Pass, tail: list[Step], mark: Mark) -> str | None:
    """What, outside of these stages, makes it inexact to leave them out."""
    if not any(traits.functions for _, traits in tail):
        return None
    if mark.generators is None:
        return _threads(next((pipe for pipe, traits in run.relays if traits.reads_ahead), run.pipes[-1]))
    kept = {id(pipe): pipe for pipe in run.pipes}
    for pipe, _ in (*tail, *run.relays):
        kept.pop(id(pipe), None)
    for key, pipe in kept.items():
        traits = run.traits[key]
        if traits.repeats:
            return (
                f"{stage_name(pipe)} yields an object twice, so a map that edits it affects later items. If none "
                f"does, load with `fast_forward=True`"
            )
        if traits.syncs:
            # A shortcut can fail and be made good by a second start, which would put the ranks' votes out of step.
            return f"{stage_name(pipe)} is not the last stage. Move it there"
        if traits.reads_ahead and mark.generators:
            return _threads(pipe)
    return None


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
