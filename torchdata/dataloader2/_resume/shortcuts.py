"""Decides, from what has been declared, which stages a replay may leave out."""

import types
from typing import Any, NamedTuple

from torchdata.dataloader2._resume.records import Mark
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2._run.profile import stage_name
from torchdata.datapipes._chain import Step
from torchdata.datapipes._traits import Traits, declares_state, is_stock


def can_be_left_out(traits: Traits) -> bool:
    """Whether a replay can do without running the stage, as long as its functions remember nothing."""
    return traits.is_transparent and not (traits.looks and traits.numbers) and not traits.syncs


def remembers(step: Step, fast_forward: bool | None) -> str | None:
    """Why leaving out the stage's functions may change later items, if it may."""
    pipe, traits = step
    if any(map(declares_state, (pipe, *traits.functions))):
        return f"{stage_name(pipe)} declares a state, which depends on the items that it has seen"
    if fast_forward or traits.pure or all(map(_is_library_function, traits.functions)):
        return None
    return (
        f"{stage_name(pipe)} may remember something from item to item. If none of your functions does, load with "
        f"`fast_forward=True`"
    )


def _is_library_function(function: Any) -> bool:
    is_plain = isinstance(function, types.FunctionType) and function.__closure__ is None
    return is_plain and str(function.__module__).startswith(("torch.", "torchdata."))


class Shortcut(NamedTuple):
    # The place in the chain from which stages are left out.
    start: int
    # What keeps it from starting earlier, with the remedy, if that leaves a user's function to run on every item.
    obstacle: str | None = None


def choose(run: Pass, mark: Mark | None, fast_forward: bool | None) -> Shortcut:
    """The stages at the chain's end on whose results, and on whose having run, no later item depends."""
    steps = run.chain.steps
    if mark is None or fast_forward is False:
        return Shortcut(len(steps))
    start, obstacle = len(steps), None
    while start and (obstacle := _obstacle(steps[start - 1], mark, fast_forward)) is None:
        start -= 1
        if steps[start].traits.reads_ahead and mark.generators:
            obstacle = _threads(steps[start].pipe)
            break
    if problem := _problem(run, steps[start:], mark, fast_forward):
        start, obstacle = len(steps), problem
    left_out = {id(pipe) for pipe, _ in (*steps[start:], *run.relays)}
    # Functions of file names, which come before any reader of archives, cost next to nothing.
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
    return f"{stage_name(pipe)} reads ahead while random numbers are drawn. Put it last in a worker"


def _obstacle(step: Step, mark: Mark, fast_forward: bool | None) -> str | None:
    pipe, traits = step
    if not can_be_left_out(traits):
        return _holds(pipe)
    if mark.counts is None and (traits.reads_ahead or (traits.looks and not traits.is_one_for_one)):
        return f"the state does not count the items that enter {stage_name(pipe)}"
    if mark.generators and traits.reads_ahead and traits.functions and traits.in_order:
        return _threads(pipe)
    return remembers(step, fast_forward)


def _problem(run: Pass, tail: list[Step], mark: Mark, fast_forward: bool | None) -> str | None:
    """What, outside of these stages, makes it inexact to leave them out."""
    if not any(traits.looks for _, traits in tail):
        return None
    if mark.generators is None:
        return _threads(next((pipe for pipe, traits in run.relays if traits.reads_ahead), run.pipes[-1]))
    left_out = {id(pipe) for pipe, _ in (*tail, *run.relays)}
    for pipe in (pipe for pipe in run.pipes if id(pipe) not in left_out):
        traits = run.traits[id(pipe)]
        if traits.repeats and not fast_forward:
            return (
                f"{stage_name(pipe)} yields an object twice, so a stage that edits it affects later items. If none "
                f"does, load with `fast_forward=True`"
            )
        if traits.syncs:
            # A shortcut can fail and be made good by a second start, which would put the ranks' votes out of step.
            return f"{stage_name(pipe)} is not the last stage. Move it there"
        if traits.reads_ahead and mark.generators:
            return _threads(pipe)
    return None
