"""Puts one pass together so that its position can be read, and brings it to a saved position."""

import itertools
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT, gauges, logger, shortcuts
from torchdata.dataloader2._resume.carry import Carry, declares_state
from torchdata.dataloader2._resume.gauges import Gauges, Layer
from torchdata.dataloader2._resume.ledger import Ledger, resolved, shorter_shard
from torchdata.dataloader2._resume.position import Ledgers, Order, Readings
from torchdata.dataloader2._run.counting import Counter, StallCheck
from torchdata.dataloader2._run.passes import Chain, Pass, Step
from torchdata.dataloader2._run.profile import stage_name
from torchdata.dataloader2.random import global_state
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import Traits, is_stock

_PROGRESS_SECONDS = 10.0
# Called for each item of a replay, so that a worker can show that it is alive.
Tick = Callable[[], None] | None


class ShortcutFailed(Exception):
    """A stage that ran drew from a generator that the skipped stages use too. Only a full replay is exact."""


def is_skipping_map(step: Step) -> bool:
    """Whether the stage is a map that leaves out the items on which it fails."""
    return bool(step.traits.functions and step.traits.skipped)


class Track:
    """The items of `run`, from `order.progress` on. The chain's output is `body`; `finish` adds the relays.

    With `jumps`, the source has been put at the position, and all stages can start anywhere. Otherwise the pass is
    replayed, with the stages at its end left out up to the progress's mark.
    """

    def __init__(self, run: Pass, order: Order, carry: Carry, taken: Callable[[], int] | None, jumps: bool) -> None:
        self.run, self.gauges = run, Gauges()
        self._order, self._carry, self.jumps = order, carry, jumps
        self._saved = order.progress.readings
        self._names = _names(run)
        self._ledgers: dict[str, Ledger] = {}
        # The pipes whose skipping is counted already.
        self._counted: set[int] = set()
        self._reported: set[str] = set()
        mark = None if jumps else order.progress.mark
        self.shortcut = shortcuts.choose(run, self._names, mark, order.fast_forward)
        self._is_skipping = mark is not None and mark.items > 0
        self._stalls = StallCheck() if any(traits.passes > 1 for traits in run.traits.values()) else None
        self._tell_cycles(self._stalls)
        self.body = run.own(self._build(taken))
        run.time_other_pipes()

    def _tell_cycles(self, check: StallCheck | None) -> None:
        for traits in self.run.traits.values() if self._stalls is not None else ():
            if traits.after_pass is not None:
                traits.after_pass(check)

    def _build(self, taken: Callable[[], int] | None) -> Iterator[Any]:
        source, steps = self.run.chain
        layers: list[Layer] = []
        if taken is not None:
            self.gauges.add(gauges.TAKEN, taken)
            self._counted.add(id(source.pipe))
            layers += [taken.counted] if isinstance(taken, Counter) else []
        if self._stalls is not None and source.traits.drops:
            self._stalls.watch(stage_name(source.pipe), None, left := Counter())
            layers.append(left.counted)
        # Counted are all stages that a later resume could leave out; left out are those that this one can.
        counted = len(steps) - sum(1 for _ in itertools.takewhile(_can_be_skipped, reversed(steps)))
        start = self.shortcut.start if self._is_skipping else len(steps)
        is_deferred = self._route_inputs(source)
        is_deferred = self._add_stages(layers, steps[:counted], is_deferred)
        self._count_other_skips()
        for place, step in enumerate(steps[counted:], counted):
            if is_deferred and (step.traits.looks or step.traits.changes):
                layers.append(self._after_skipping(resolved) if place >= start else resolved)
                is_deferred = False
            layers.append(self._last_stage(step, is_left_out=place >= start))
        if is_deferred:
            layers.append(self._after_skipping(resolved))
        return _through(layers, self.run.read(source))

    def _route_inputs(self, source: Step) -> bool:
        """Keep ledgers in the branches that `source` joins or repeats. True if placeholders may come out of it."""
        run, (pipe, traits), is_deferred = self.run, source, False
        passes_on = not (traits.looks or traits.changes)
        for branch in run.inputs.get(id(pipe), ()) if traits.settings is not None and not traits.lists else ():
            above = self._upstream(branch)
            # If a pass that a thread reads ahead in is cut short and repeated, its shards' counts depend on timing.
            if any(each.groups for each in above) and not (self._stalls and any(each.reads_ahead for each in above)):
                chain, layers = Chain.of(branch), list[Layer]()
                if self._add_stages(layers, chain.steps, self._route_inputs(chain.source)):
                    is_deferred = passes_on
                    layers += [] if passes_on else [resolved]
                run.route(pipe, branch, partial(self._read_branch, chain.source, layers))
        return is_deferred

    def _upstream(self, pipe: Any) -> list[Traits]:
        found, stack = {}, [pipe]
        while stack:
            if id(pipe := stack.pop()) not in found and id(pipe) in self.run.inputs:
                found[id(pipe)] = self.run.traits[id(pipe)]
                stack += self.run.inputs[id(pipe)]
        return list(found.values())

    def _read_branch(self, source: Step, layers: list[Layer]) -> Iterator[Any]:
        return _through(layers, self.run.read(source))

    def _add_stages(self, layers: list[Layer], steps: list[Step], is_deferred: bool) -> bool:
        """Add stages that always run. True if placeholders may come out of the last."""
        place = 0
        while place < len(steps):
            step, reader = steps[place], _shard_reader(steps[place:])
            if is_deferred and (step.traits.looks or step.traits.changes):
                layers.append(resolved)
                is_deferred = False
            if reader:
                layer, is_deferred = self._ledger(reader)
                layers.append(self._metered(reader[-1], layer, is_gauged=False))
            else:
                layers.append(self._metered(step, self._stage(step), is_gauged=_is_filter(step)))
            place += len(reader) or 1
        return is_deferred

    def _stage(self, step: Step) -> Layer:
        return partial(self.run.run, step.pipe, step.traits.body)  # type: ignore[arg-type]

    def _ledger(self, steps: list[Step]) -> tuple[Layer, bool]:
        """The layer that runs an opener, a reader of shards and its grouping, and whether it yields placeholders."""
        at = next(place for place, step in enumerate(steps) if step.traits.groups)
        (pipe, traits), name, run = steps[at], self._names[id(steps[at].pipe)], self.run
        groups: Any = traits.groups
        self._counted.update(id(step.pipe) for step in steps)
        if run.is_timed:

            def split(pairs: Iterator[Any]) -> Iterator[Iterator[Any]]:
                for items in groups(pairs):
                    yield _through(list(map(self._stage, steps[at + 1 :])), run.run(pipe, iter, items))
        else:
            split = steps[-1].traits.fuses(pipe) if steps[-1].traits.fuses else groups  # type: ignore[assignment]
        saved, given = self._order.progress.ledgers.get(name, ()), self._saved.get(gauges.OPEN_SHARD + name, 0)
        ledger = self._ledgers[name] = Ledger(
            partial(_through, list(map(self._stage, steps[:at]))), split, saved, given
        )
        self.gauges.add(gauges.SHARDS + name, ledger.counts.__len__, is_event=True)
        self.gauges.add(gauges.OPEN_SHARD + name, lambda: ledger.given())
        layer: Layer = partial(run.run_untimed, pipe, ledger.items)
        if saved and not at:
            # Without an opener the input is streams, which may not stay open.
            return lambda pairs: resolved(layer(pairs)), False
        return layer, bool(saved)

    def _count_other_skips(self) -> None:
        """Count what pipes skip that neither a ledger nor a counter covers, so that a replay can be checked."""
        covered = self._counted | {id(step.pipe) for step in self.run.chain.steps if is_skipping_map(step)}
        for key, traits in self.run.traits.items():
            if traits.skipped is not None and key not in covered:
                reader = partial(lambda skipped, first: skipped() - first, traits.skipped, traits.skipped())
                self.gauges.add(gauges.SKIPPED + self._names[key], reader, is_event=True)

    def _metered(self, step: Step, layer: Layer, is_gauged: bool) -> Layer:
        """`layer`, with counters on both sides if anything reads them."""
        is_watched = self._stalls is not None and step.traits.drops
        if not (is_gauged or is_watched):
            return layer
        name = gauges.DROPPED + self._names[id(step.pipe)]
        entered, left = Counter(self._saved.get(name, 0) if self.jumps else 0), Counter()
        if is_gauged:
            self._counted.add(id(step.pipe))
            self.gauges.add(name, lambda: entered() - left(), is_event=is_skipping_map(step))
        if self._stalls is not None and is_watched:
            self._stalls.watch(stage_name(step.pipe), entered, left)
        return lambda items: left.counted(layer(entered.counted(items)))

    def _last_stage(self, step: Step, is_left_out: bool) -> Layer:
        """One of the stages at the chain's end that hold nothing."""
        (pipe, traits), name, layer = step, self._names[id(step.pipe)], self._stage(step)
        if traits.reads_ahead and traits.functions and traits.in_order:
            layer = self._watching_draws(layer, name, drew := [self._saved.get(gauges.DREW_AHEAD + name, False)])
        if is_left_out and (traits.looks or traits.reads_ahead):
            layer = self._after_skipping(layer, self._saved.get(gauges.DROPPED + name, 0))
        if (is_left_out or self.jumps) and self._order.progress.mark and traits.on_resume is not None:
            traits.on_resume()
        if traits.reads_ahead:
            layer = self.gauges.delayed(layer)
            if traits.functions and traits.in_order:
                self.gauges.add(gauges.DREW_AHEAD + name, lambda: drew[0])
        is_declared = declares_state(pipe) or any(map(declares_state, traits.functions))
        is_searched = self.jumps and not (is_stock(pipe) and all(map(shortcuts.is_plain, traits.functions)))
        if (is_declared or is_searched) and self._carry.has(pipe):
            if (is_left_out or self.jumps) and gauges.STATE + name in self._saved:
                self._carry.restore(self._saved[gauges.STATE + name], only=pipe)
            self.gauges.add(gauges.STATE + name, partial(self._carry.changes, pipe))
        return self._metered(step, layer, is_gauged=traits.looks and not traits.is_one_for_one)

    def _watching_draws(self, layer: Layer, name: str, drew: list[bool]) -> Layer:
        """Notes in `drew` whether random numbers are drawn while the stage fills up from empty."""

        def watched(items: Iterator[Any]) -> Iterator[Any]:
            entered = Counter()
            outputs = layer(entered.counted(items))
            for left in itertools.count():
                drawn = global_state.watch() if entered() == left and not drew[0] else None
                if (item := next(outputs, name)) is name:
                    return
                if drawn is not None and drawn():
                    drew[0] = True
                yield item

        return watched

    def _after_skipping(self, layer: Layer, dropped: int = 0) -> Layer:
        """`layer`, left out until the replay reaches the mark: meanwhile `dropped` items go, and the others pass."""

        def skipping(items: Iterator[Any]) -> Iterator[Any]:
            if self._is_skipping:
                deque(itertools.islice(items, dropped), maxlen=0)
                for item in items:
                    yield item
                    if not self._is_skipping:
                        break
            yield from layer(items)

        return skipping

    def replay(self, tick: Tick) -> None:
        """Bring `body` to the position. The global generators end up as they were at the mark, or after it."""
        progress = self._order.progress
        mark, done = progress.mark, 0
        if self.jumps:
            return
        if mark is not None and self._is_skipping:
            has_left_out = any(traits.functions for _, traits in self.run.chain.steps[self.shortcut.start :])
            is_checked = has_left_out and not self._order.fast_forward
            drawn, done = global_state.watch(), mark.items
            found = self.skip(done, tick, progress.items)
            if is_checked and any(
                found < done or state != (mark.generators or {}).get(n) for n, state in drawn().items()
            ):
                raise ShortcutFailed
            if found < done:
                raise _shorter()
            self._is_skipping = False
            self._check([name for name in self._saved if name.startswith(gauges.DROPPED)])
            global_state.restore((mark.generators or {}) if has_left_out else {})
        if self.skip(progress.items - done, tick, progress.items, done) < progress.items - done:
            raise _shorter()
        if self._saved:
            # An event would have made another mark, so none lies between the last mark and the position.
            self._check(self.gauges.events)

    def skip(self, count: int, tick: Tick, total: int, done: int = 0) -> int:
        """Drop up to `count` items, and return how many there were."""
        found, due = 0, time.monotonic() + _PROGRESS_SECONDS
        for found, _ in enumerate(itertools.islice(self.body, count), 1):
            if tick is not None:
                tick()
            if time.monotonic() >= due:
                due += _PROGRESS_SECONDS
                logger.warning("Resuming: replayed %d of %d items.", done + found, total)
        return found

    def _check(self, names: list[str]) -> None:
        """Say so if these counts of dropped samples and finished shards are not what they were in the saved run."""
        now = self.gauges.read()
        for name in names:
            then = self._saved.get(name, 0 if name.startswith(gauges.DROPPED) else now.get(name))
            if then and name not in now:
                raise ValueError(
                    f"The saved position counts {then} items that were {name}, and the pipeline no longer has that "
                    f"stage there. Keep it until this epoch is over. {RESTART_HINT}"
                )
            if self.has_run_ahead or now.get(name, 0) == then or name in self._reported:
                continue  # With a thread, the counts depend on how far it has come.
            if name.startswith(gauges.SHARDS) and now[name] > then:
                raise shorter_shard()
            if name.startswith((gauges.DROPPED, gauges.SKIPPED)):
                self._reported.add(name)
                warnings.warn(
                    f"Up to the saved position, {then} items were {name} in the saved run, and {now[name]} now. So "
                    f"the rest of this epoch may miss or repeat samples. {RESTART_HINT}",
                    stacklevel=1,
                )

    @property
    def has_run_ahead(self) -> bool:
        """Whether a stage that reads ahead has taken part in the replay."""
        left_out = {id(pipe) for pipe, _ in (*self.run.chain.steps[self.shortcut.start :], *self.run.relays)}
        return not self.jumps and any(each.reads_ahead and key not in left_out for key, each in self.run.traits.items())

    def ledgers(self, readings: Readings, since: Readings | None = None) -> Ledgers:
        """The shards that were finished at `readings`, without those that were at `since`."""
        return {
            name: tuple(ledger.counts[(since or {}).get(gauges.SHARDS + name, 0) : readings[gauges.SHARDS + name]])
            for name, ledger in self._ledgers.items()
        }

    def relayed(self, items: Iterator[Any], relay: Step) -> Iterator[Any]:
        """`items`, through one of the run's relays."""
        return self.run.own(self.gauges.delayed(self._stage(relay))(items))

    def close(self) -> None:
        self.body = iter(())
        self._tell_cycles(None)


def _is_filter(step: Step) -> bool:
    return bool(step.traits.functions) and step.traits.drops and not step.traits.holds


def _can_be_skipped(step: Step) -> bool:
    return shortcuts.can_be_skipped(step.traits) and not step.traits.syncs


def _shorter() -> ValueError:
    return ValueError(
        f"The data has become shorter since the state was saved: the epoch now ends before the saved position. "
        f"{RESTART_HINT}"
    )


def _through(layers: list[Layer], items: Iterator[Any]) -> Iterator[Any]:
    return reduce(lambda items, layer: layer(items), layers, items)


def _names(run: Pass) -> dict[int, str]:
    """A name for each pipe, by id, that stays the same when maps are added or removed."""
    seen: dict[str, int] = {}
    names, others = {}, 0
    for pipe in run.pipes:
        step, name = Step(pipe, run.traits[id(pipe)]), pipe_name(pipe)
        if is_skipping_map(step):
            # Among neighbouring maps it does not matter which has dropped an item. Across a `batch` it does.
            name = f"{name} after stage {others}, number"
        elif not (step.traits.is_one_for_one or step.traits.lists or step.traits.opens):
            others += 1
        seen[name] = seen.get(name, 0) + 1
        names[id(pipe)] = f"{name} {seen[name]}"
    return names


def _shard_reader(steps: list[Step]) -> list[Step]:
    """The first of `steps`, if they are an opener or none, a reader of shards, and a grouping of its items or none."""
    end = 0
    if steps[0].traits.opens:
        end = 1
        while end < len(steps) and shortcuts.is_stateless(steps[end : end + 1]) and _is_in_step(steps[end]):
            end += 1
    if end == len(steps) or not steps[end].traits.groups:
        return []
    fuses = steps[end + 1].traits.fuses if end + 1 < len(steps) else None
    return steps[: end + 1 + bool(fuses and fuses(steps[end].pipe))]


def _is_in_step(step: Step) -> bool:
    return not (step.traits.functions or step.traits.reads_ahead or step.traits.syncs)
