"""Brings a pass to a saved position, and records what that takes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata.dataloader2._resume.bypass import bypassable_maps
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2.random import global_state
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.datapipes.iter import FullSync, Prefetcher

RESTART_HINT = "To replay the saved epoch from its start, call `load_state_dict(state, restart_epoch=True)`."

# At most one in this many skipped items goes through the bypassable maps.
_SPACING = 24

# After so many items, the global generators that had changed since the epoch's start were in this state.
Mark = tuple[int, GlobalState]


class Progress(NamedTuple):
    """How far one process had come."""

    items: int = 0
    # The last mark up to there.
    mark: Mark | None = None
    # In the main process, where nothing seeds them: the first state of the global generators that have changed.
    first_globals: GlobalState = {}  # noqa: RUF012


class ShortcutFailed(Exception):
    """A stage that was kept drew from a generator that the bypassed maps use too. Only a full replay is exact."""


def marked(items: Iterator[Any], done: int, start: GlobalState, record: Callable[[Mark], None]) -> Iterator[Any]:
    """Pass `items` on, with marks at growing distances: a few hundred in an epoch of any length."""
    due = done + 1
    for index, item in enumerate(items, due):
        if index == due:
            record((index, global_state.changed(global_state.capture(), start)))
            due += 1 + index // _SPACING
        yield item


def _skip(run: Pass, count: int, tick: Callable[[], None] | None = None) -> None:
    missing = count
    for _ in itertools.islice(run.body, count):
        missing -= 1
        if tick is not None:
            tick()
    if missing:
        raise ValueError(
            f"The data has become shorter since the state was saved: the epoch now ends before the saved position. "
            f"{RESTART_HINT}"
        )


def _bypass(run: Pass, count: int, expected: GlobalState, forced: bool, tick: Callable[[], None] | None = None) -> None:
    before = global_state.capture()
    run.bypassing = True
    try:
        _skip(run, count, tick)
    except ValueError:
        # Random stages that have gone another way may be the cause.
        if forced or not global_state.changed(global_state.capture(), before):
            raise
        raise ShortcutFailed from None
    run.bypassing = False
    drawn = global_state.changed(global_state.capture(), before)
    if not forced and any(state != expected.get(name) for name, state in drawn.items()):
        raise ShortcutFailed


def replay_in_worker(run: Pass, progress: Progress, fast_forward: bool | None, tick: Callable[[], None]) -> None:
    """Open `run` at `progress`, in a process whose global generators belong to the graph."""
    index, state = progress.mark or (0, {})
    # A thread's draws may have come before the mark or after it.
    is_exact = fast_forward or not (state and run.reads_ahead)
    maps = bypassable_maps(run, fast_forward) if index and is_exact else []
    run.open(maps)
    if maps:
        _bypass(run, index, state, bool(fast_forward), tick)
        global_state.restore(state)
    _skip(run, progress.items - (index if maps else 0), tick)


def progress_in_main(run: Pass, count: int, start: GlobalState) -> Progress:
    """The progress of a graph that shares the global generators with the training loop."""
    state = global_state.changed(global_state.capture(), start)
    is_ahead = run.reads_ahead or any(isinstance(relay, Prefetcher) for relay in run.relays)
    return Progress(count, None if state and is_ahead else (count, state), {name: start[name] for name in state})


def replay_in_main(run: Pass, progress: Progress, fast_forward: bool | None, callers: GlobalState) -> None:
    """Open `run` at `progress`, and leave the global generators as they were there, or else as in `callers`."""
    _, state = progress.mark or (0, {})
    # If one rank had to start over, its votes would be out of step with the others'.
    votes = any(isinstance(pipe, FullSync) for pipe in run.pipes[len(run.relays) :])
    maps = bypassable_maps(run, fast_forward) if fast_forward or (progress.mark and not votes) else []
    start = global_state.capture()
    run.open(maps)
    if maps:
        _bypass(run, progress.items, state, bool(fast_forward))
    else:
        _skip(run, progress.items)
    # Without a mark, the replay itself has brought the generators that it uses to their place.
    drawn = global_state.changed(global_state.capture(), start)
    global_state.restore({name: callers[name] for name in progress.first_globals.keys() - drawn} | state)
