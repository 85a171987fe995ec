"""Runs a pass from a cursor of a source that seeks. The source does the arithmetic."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from torchdata.dataloader2._resume import RESTART_HINT, counters
from torchdata.dataloader2._resume.carry import Carry, Changes
from torchdata.dataloader2._resume.counters import Counters
from torchdata.dataloader2._resume.records import Memory, Plans, Progress, Start
from torchdata.dataloader2._resume.replay import Tick, skip
from torchdata.dataloader2._run.passes import Pass
from torchdata.datapipes import _generators
from torchdata.datapipes._chain import Chain
from torchdata.datapipes._hashing import derived_seed, digest
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes.iter.seeking.source import SKIPPED, Cursor, Plan, Seekable


def seeking_source(datapipe: Any) -> Seekable[Any] | None:
    """The graph's source, if that can start anywhere and so can all stages after it."""
    chain = Chain.of(datapipe)
    chain.take_relays()
    return chain.source.pipe if isinstance(chain.source.pipe, Seekable) and chain.is_stateless else None


def named_seekables(pipes: list[Any]) -> dict[str, Seekable[Any]]:
    """Those of `pipes` that seek, under the names that their plans have in a state."""
    seen: collections.Counter[str] = collections.Counter()
    found = {}
    for pipe in pipes:
        if isinstance(pipe, Seekable):
            seen[pipe_name(pipe)] += 1
            found[f"{pipe_name(pipe)} {seen[pipe_name(pipe)]}"] = pipe
    return found


def begin_epoch(run: Pass, start: Start) -> Plans:
    """Give each pipe that seeks its saved plan, or have it make a new one. Those within another need none."""
    plans, pipes = {}, named_seekables(run.pipes)
    outermost = [name for name, pipe in pipes.items() if id(pipe) not in run.contained]
    for name in start.plans or outermost:
        if (pipe := pipes.get(name)) is not None:
            is_replaced = name not in start.last_plans and start.last_plans.keys() - outermost
            if pipe.epoch_size and is_replaced and not (start.plans or start.may_lose):
                raise ValueError(
                    f"With `epoch_size`, an epoch goes on where the last one ended, but that one was read through "
                    f"{', '.join(start.last_plans)}, and not {name}. Put the source and its windows back as they "
                    "were, or load with `restart_epoch=True` to start the data again."
                )
            try:
                plans[name] = pipe.begin_epoch(start.last_plans.get(name), start.plans.get(name))
            except ValueError as error:
                raise ValueError(f"{error} {RESTART_HINT}" if start.plans else str(error)) from error
    return plans


# A process that is given this finds its variables by running its stages from the start of its plan.
FROM_THE_START = Memory(())


def restorable(progress: Progress) -> Progress:
    """`progress`, with a replay in the place of variables that could not be saved."""
    memory = progress.memory
    is_lost = memory is not None and memory.is_changed and (memory.changes is None or None in memory.changes.values())
    return progress._replace(memory=FROM_THE_START) if is_lost else progress


def cannot_seek() -> ValueError:
    return ValueError(
        f"The position was saved from a source that seeks. The pipeline now has another source, or the source is "
        f"followed by a stage that holds or numbers items, such as `shuffle` or `header`. Undo that until this epoch "
        f"is over. {RESTART_HINT}"
    )


class SeekingPass:
    """The items of `run` after `start.progress.cursor`, without its relays, as `body`.

    With `seeds_globals`, it seeds the global generators from the cursor before each item, so that a position needs
    none of their state.
    """

    jumps, has_drawn_ahead = True, False

    def __init__(self, run: Pass, start: Start, plan: Plan, carry: Carry, seeds_globals: bool, tick: Tick) -> None:
        self.run, self.counters, self._carry = run, Counters(), carry
        source, progress = run.chain.source, start.progress
        target = source.pipe.first_cursor if progress.cursor is None else progress.cursor
        self._cursor: Cursor = target if progress.memory is None else progress.memory.cursor or source.pipe.first_cursor
        self._pairs = run.own(source.pipe.read(plan, source.pipe.share[1], self._cursor))
        self._first_changes = carry.changes()
        is_random = seeds_globals and any(traits.looks for traits in self._stages_that_draw())
        self._seed = derived_seed(torch.initial_seed(), digest(plan)) if is_random else None
        self.slow_because = None
        if progress.memory == FROM_THE_START and self._cursor < target and start.fast_forward is None:
            self.slow_because = (
                "a callable object or closure has changed in a way that cannot be saved. If no later item depends on "
                "that, as with a cache, load with `fast_forward=True`"
            )
        if progress.memory is not None:
            if progress.memory.is_changed and progress.memory.changes is not None:
                carry.restore(progress.memory.changes)
            # The variables were saved a little earlier than the cursor, and catch up by running.
            if self._cursor < target:
                skip(self._through_stages(target, Counters()), None, tick)
        self.counters.add(counters.CURSOR, lambda: self._cursor)
        self.body = run.own(self._through_stages(None, self.counters))

    def _stages_that_draw(self) -> list[Any]:
        # A source whose cursor is no count runs its stages under generators of its own.
        source, steps = self.run.chain
        return [traits for _, traits in self.run.upstream(source.pipe) * source.pipe.cursor_is_count + steps]

    def _source_items(self, until: Cursor | None) -> Iterator[Any]:
        for self._cursor, item in self._pairs:  # noqa: B020
            if item is not SKIPPED:
                yield item
            if until is not None and self._cursor >= until:
                return

    def _through_stages(self, until: Cursor | None, own_counters: Counters) -> Iterator[Any]:
        run, (source, steps) = self.run, self.run.chain
        items = run.stalls.watch_source(source, run.run(source.pipe, lambda _: self._source_items(until), ()))
        has_drawn, is_seeded = False, self._seed is None
        for step in steps:
            has_drawn = has_drawn or (bool(step.traits.functions) and step.traits.in_order)
            if step.traits.reads_ahead and has_drawn and not is_seeded:
                # The stages before this one draw for items that are read ahead, so the seeding must go with them.
                items, is_seeded = self._seeded(items, lambda: self._cursor), True
            if step.traits.on_resume is not None and (until is not None or self._cursor != source.pipe.first_cursor):
                step.traits.on_resume()
            layer = run.stage(step)
            items = own_counters.delayed(layer, items) if step.traits.reads_ahead else layer(items)
        if is_seeded:
            return items
        return self._seeded(items, lambda: own_counters.read().get(counters.CURSOR, self._cursor))

    def _seeded(self, items: Iterator[Any], cursor: Any) -> Iterator[Any]:
        while True:
            _generators.seed_cpu(derived_seed(self._seed, *cursor()))  # type: ignore[arg-type]
            if (item := next(items, self)) is self:
                return
            yield item

    def memory(self, cursor: Cursor, is_exact: bool = True) -> Memory | None:
        """The user's variables as they are now. They are of no use if the graph has run past `cursor`."""
        is_ahead = any(traits.reads_ahead for _, traits in self.run.chain.steps)
        return memory_of(self._carry, self._first_changes, cursor, is_exact and not is_ahead)


def memory_of(carry: Carry, first: Changes, cursor: Cursor, is_exact: bool) -> Memory | None:
    if not carry:
        return None
    changes = carry.changes()
    is_exact = is_exact and not carry.has_run_ahead(first, changes)
    return Memory(cursor, changes if is_exact else None, changes != first, carry.differing(first, changes))
