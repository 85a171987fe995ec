"""Puts one pass together with counters, so that its position can be read, and replays it to a saved position."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT, counters, logger, shortcuts
from torchdata.dataloader2._resume.counters import Counters, Layer
from torchdata.dataloader2._resume.files import FileCounter, resolved, shorter_file
from torchdata.dataloader2._resume.listings import Listers
from torchdata.dataloader2._resume.records import Counts, FileCounts, Start
from torchdata.dataloader2._run.counting import Counter
from torchdata.dataloader2._run.passes import Pass
from torchdata.datapipes import _generators
from torchdata.datapipes._chain import Chain, Step
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import Traits

_PROGRESS_SECONDS = 10.0
_PRIME = 2**61 - 1
# Called for each item of a replay, so that a worker can show that it is alive.
Tick = Callable[[], None] | None


class ShortcutFailed(Exception):
    """A stage that ran drew from a generator that the stages left out use too. Only a full replay is exact."""


def skip(items: Iterator[Any], count: int | None, tick: Tick) -> int:
    """Drop up to `count` items, and return how many there were."""
    found, due = 0, time.monotonic() + _PROGRESS_SECONDS
    for found, _ in enumerate(itertools.islice(items, count), 1):
        if tick is not None:
            tick()
        if time.monotonic() >= due:
            due += _PROGRESS_SECONDS
            logger.warning("Resuming: replayed %d%s items.", found, "" if count is None else f" of {count}")
    return found


class _Meter:
    """Counts what enters and what leaves a stage. Of a filter, it also keeps a checksum of which items it drops."""

    def __init__(self, stage: Layer, is_filter: bool) -> None:
        self._stage, self._is_filter = stage, is_filter
        self._entered, self._left = Counter(), Counter()
        # What the stage had done before this process ran it.
        self._entered_before = self._dropped_before = 0
        self._check: int | None = 0

    def go_on_from(self, saved: Counts, name: str) -> None:
        self._dropped_before = saved.get(counters.DROPPED + name, 0)
        unknown = (0, None if self._dropped_before else 0)
        self._entered_before, self._check = saved.get(counters.FILTERED + name, unknown)

    def dropped(self) -> int:
        return self._dropped_before + self._entered() - self._left()

    def filtered(self) -> tuple[int, int | None]:
        return self._entered_before + self._entered(), self._check

    def __call__(self, items: Iterator[Any]) -> Iterator[Any]:
        outputs = self._stage(self._entered.counted(items))
        return self._left.counted(self._checked(outputs) if self._is_filter else outputs)

    def _checked(self, outputs: Iterator[Any]) -> Iterator[Any]:
        last = 0
        for item in outputs:
            entered = self._entered()
            if entered != last + 1 and self._check is not None:
                self._check = (self._check * 1_000_003 + self._entered_before + entered) % _PRIME
            last = entered
            yield item


class CountedPass:
    """The items of `run`, without its relays, as `body`.

    It replays the pass up to `start.progress`, with the stages at its end left out up to the progress's mark. If it
    `jumps`, the source is at the position already. `taken` has the source's items counted, from that number on.
    """

    def __init__(self, run: Pass, start: Start, taken: int | None = None, jumps: bool = False) -> None:
        self.run, self.counters, self.jumps = run, Counters(), jumps
        self._progress, self._saved, self._names = start.progress, start.progress.counts, _names(run)
        self.listers = Listers(run)
        self.listers.check(start.listings or ())
        self._files: dict[str, FileCounter] = {}
        # By id: the pipes whose skipping is counted already, and the stages that run as plain generators.
        self._counted: set[int] = set()
        self._bypassed: set[int] = set()
        mark = None if jumps else start.progress.mark
        self.shortcut = shortcuts.choose(run, mark, start.fast_forward)
        self._is_skipping = mark is not None and mark.items > 0
        self.body = run.own(self._build(taken))
        self.listers.route(self._bypassed)
        run.route_other_pipes()

    def _build(self, taken: int | None) -> Iterator[Any]:
        source, steps = self.run.chain
        layers, are_deferred = list[Layer](), self._route_inputs(source)
        if taken is not None and steps:
            self.counters.add(counters.TAKEN, counter := Counter(taken))
            layers.append(counter.counted)
        # Counted are all stages that a later resume could leave out; left out are those that this one can.
        last = len(steps) - len(list(itertools.takewhile(shortcuts.can_be_left_out, (s.traits for s in steps[::-1]))))
        first_left_out = self.shortcut.start if self._is_skipping else len(steps)
        are_deferred = self._add_stages(layers, steps[:last], are_deferred)
        self._count_other_skips()
        items = _through(layers, self.run.stalls.watch_source(source, self.listers.read(source)))
        for place, step in enumerate(steps[last:], last):
            if are_deferred and (step.traits.looks or step.traits.changes):
                items = self._after_skipping(resolved, 0, items) if place >= first_left_out else resolved(items)
                are_deferred = False
            items = self._last_stage(step, place >= first_left_out, items)
        return self._after_skipping(resolved, 0, items) if are_deferred else items

    def _route_inputs(self, source: Step) -> bool:
        """Count files in the branches that `source` joins or repeats. True if placeholders may come out of it."""
        run, (pipe, traits), are_deferred = self.run, source, False
        passes_on = not (traits.looks or traits.changes)
        for branch in run.inputs.get(id(pipe), ()) if traits.settings is not None and not traits.lists else ():
            above = [traits for _, traits in run.upstream(branch)]
            # If a pass that a thread reads ahead in is cut short and repeated, its files' counts depend on timing.
            if any(each.groups for each in above) and not (run.stalls and any(each.reads_ahead for each in above)):
                chain, layers = Chain.of(branch), list[Layer]()
                if self._add_stages(layers, chain.steps, self._route_inputs(chain.source)):
                    are_deferred = passes_on
                    layers += [] if passes_on else [resolved]
                run.route(pipe, branch, partial(self._read_branch, chain.source, layers))
        return are_deferred

    def _read_branch(self, source: Step, layers: list[Layer]) -> Iterator[Any]:
        return _through(layers, self.listers.read(source))

    def _add_stages(self, layers: list[Layer], steps: list[Step], are_deferred: bool) -> bool:
        """Add stages that always run. True if placeholders may come out of the last."""
        place = 0
        while place < len(steps):
            step, reader = steps[place], _archive_reader(steps[place:])
            if are_deferred and (step.traits.looks or step.traits.changes):
                layers.append(resolved)
                are_deferred = False
            if reader:
                layer, are_deferred = self._count_files(reader)
                layers.append(self.run.stalls.watch(reader[-1], layer))
            else:
                layers.append(self._metered(step) if _is_filter(step.traits) else self._stage(step))
            place += len(reader) or 1
        return are_deferred

    def _stage(self, step: Step) -> Layer:
        self._bypassed.add(id(step.pipe))
        return self.run.stage(step)

    def _count_files(self, steps: list[Step]) -> tuple[Layer, bool]:
        """The layer that runs an opener, a reader of archives and its grouping, and whether it yields placeholders."""
        at = next(place for place, step in enumerate(steps) if step.traits.groups)
        (pipe, traits), name, last = steps[at], self._names[id(steps[at].pipe)], steps[-1].traits
        self._counted.update(id(step.pipe) for step in steps)
        split: Any = last.fuses(pipe) if last.fuses else traits.groups
        if self.run.is_timed:
            split = partial(self._split_stage_by_stage, steps[at], steps[at + 1 :])
        saved, given = self._progress.files.get(name, ()), self._saved.get(counters.OPEN_FILE + name, 0)
        files = FileCounter(partial(_through, list(map(self._stage, steps[:at]))), split, saved, given)
        self._files[name] = files
        self.counters.add(counters.FILES + name, files.counts.__len__, is_event=True)
        self.counters.add(counters.OPEN_FILE + name, lambda: files.given())
        layer: Layer = partial(self.run.run_untimed, pipe, files.items)
        if saved and not at:
            # Without an opener the input is streams, which may not stay open.
            return partial(_through, [layer, resolved]), False
        return layer, bool(saved)

    def _split_stage_by_stage(self, reader: Step, later: list[Step], pairs: Iterator[Any]) -> Iterator[Iterator[Any]]:
        for items in reader.traits.groups(pairs):  # type: ignore[misc]
            yield _through([self.run.stage(step, False) for step in later], self.run.run(reader.pipe, iter, items))

    def _count_other_skips(self) -> None:
        """Count what pipes skip that nothing else counts, so that a replay can be checked."""
        covered = self._counted | {id(pipe) for pipe, traits in self.run.chain.steps if traits.is_skipping_map}
        for key, traits in self.run.traits.items():
            if traits.skipped is not None and key not in covered:
                reader = partial(_skipped_since, traits.skipped, traits.skipped())
                self.counters.add(counters.SKIPPED + self._names[key], reader, is_event=True)

    def _metered(self, step: Step, starts_late: bool = False) -> Layer:
        name, meter = self._names[id(step.pipe)], _Meter(self._stage(step), _is_filter(step.traits))
        if starts_late:
            meter.go_on_from(self._saved, name)
        self._counted.add(id(step.pipe))
        self.counters.add(counters.DROPPED + name, meter.dropped, is_event=step.traits.is_skipping_map)
        if _is_filter(step.traits):
            self.counters.add(counters.FILTERED + name, meter.filtered)
        return meter

    def _last_stage(self, step: Step, is_left_out: bool, items: Iterator[Any]) -> Iterator[Any]:
        """`items` through one of the stages at the chain's end that hold nothing."""
        pipe, traits = step
        is_counted = traits.looks and not traits.is_one_for_one
        layer = self._metered(step, is_left_out or self.jumps) if is_counted else self._stage(step)
        if (is_left_out or self.jumps) and self._progress.mark and traits.on_resume is not None:
            traits.on_resume()
        if is_left_out and (traits.looks or traits.reads_ahead):
            layer = partial(self._after_skipping, layer, self._saved.get(counters.DROPPED + self._names[id(pipe)], 0))
        return self.counters.delayed(layer, items) if traits.reads_ahead else layer(items)

    def _after_skipping(self, layer: Layer, dropped: int, items: Iterator[Any]) -> Iterator[Any]:
        """`layer`, left out until the replay reaches the mark: meanwhile `dropped` items go, and the others pass."""
        if self._is_skipping:
            deque(itertools.islice(items, dropped), maxlen=0)
            for item in items:
                yield item
                if not self._is_skipping:
                    break
        yield from layer(items)

    def replay(self, tick: Tick) -> None:
        """Bring `body` to the position. The global generators end up as they were at the mark, or after it."""
        progress, done = self._progress, 0
        if progress.mark is not None and self._is_skipping:
            done, generators = progress.mark.items, progress.mark.generators or {}
            has_left_out = any(traits.looks for _, traits in self.run.chain.steps[self.shortcut.start :])
            drawn, found = _generators.watch(), skip(self.body, done, tick)
            if has_left_out and any(found < done or state != generators.get(name) for name, state in drawn().items()):
                raise ShortcutFailed
            if found < done:
                raise _shorter()
            self._is_skipping = False
            self._check([name for name in self._saved if name.startswith(counters.DROPPED)])
            _generators.restore(generators if has_left_out else {})
        if skip(self.body, progress.items - done, tick) < progress.items - done:
            raise _shorter()
        # An event would have made another mark, so none lies between the last mark and the position.
        self._check(self.counters.events if self._saved else [])
        check = counters.checksum(self.counters.read())
        if None not in (check, progress.check) and check != progress.check and not self.has_run_ahead:
            raise _differs("a filter has dropped other items than in the saved run")

    def _check(self, names: list[str]) -> None:
        """Raise if these counts of dropped samples and finished files are not what they were in the saved run."""
        now = self.counters.read()
        for name in names:
            then = self._saved.get(name, 0 if name.startswith(counters.DROPPED) else now.get(name))
            if then and name not in now:
                raise ValueError(
                    f"The saved position counts {then} items that were {name}, and the pipeline no longer has that "
                    f"stage there. Keep it until this epoch is over. {RESTART_HINT}"
                )
            if self.has_run_ahead or now.get(name, 0) == then:
                continue  # With a thread, the counts depend on how far it has come.
            if name.startswith(counters.FILES) and now[name] > then:
                raise shorter_file()
            if name.startswith((counters.DROPPED, counters.SKIPPED)):
                raise _differs(f"{then} items were {name} in the saved run, and {now[name]} now")

    @property
    def has_run_ahead(self) -> bool:
        """Whether a thread that reads ahead by an amount that varies has taken part in the replay."""
        steps = self.run.chain.steps
        last = itertools.takewhile(lambda step: shortcuts.can_be_left_out(step.traits), reversed(steps))
        delayed = {id(pipe) for pipe, _ in (*last, *self.run.relays)}
        return not self.jumps and any(each.reads_ahead and key not in delayed for key, each in self.run.traits.items())

    @property
    def has_drawn_ahead(self) -> bool:
        """Whether any stage that reads ahead has taken part in the replay."""
        left_out = {id(pipe) for pipe, _ in (*self.run.chain.steps[self.shortcut.start :], *self.run.relays)}
        return not self.jumps and any(each.reads_ahead and key not in left_out for key, each in self.run.traits.items())

    def files(self, counts: Counts, since: Counts | None = None) -> FileCounts:
        """The files that were finished at `counts`, without those that were at `since`."""
        return {
            name: tuple(files.counts[(since or {}).get(counters.FILES + name, 0) : counts[counters.FILES + name]])
            for name, files in self._files.items()
        }


def _is_filter(traits: Traits) -> bool:
    return bool(traits.functions) and traits.drops and not (traits.holds or traits.reads_ahead)


def _skipped_since(skipped: Callable[[], int], first: int) -> int:
    return skipped() - first


def _shorter() -> ValueError:
    return ValueError(
        f"The data has become shorter since the state was saved: the epoch now ends before the saved position. "
        f"{RESTART_HINT}"
    )


def _differs(how: str) -> ValueError:
    return ValueError(
        f"The replay differs from the saved run, so going on would lose or repeat samples: up to the saved position, "
        f"{how}. A function may have been edited, fail only now and then, or draw random numbers that the training "
        f"loop draws too. If it is among the last stages, `fast_forward=True` leaves it out. {RESTART_HINT}"
    )


def _through(layers: list[Layer], items: Iterator[Any]) -> Iterator[Any]:
    return reduce(lambda items, layer: layer(items), layers, items)


def _names(run: Pass) -> dict[int, str]:
    """A name for each pipe, by id, that stays the same when maps are added or removed."""
    seen: dict[str, int] = {}
    names, others = {}, 0
    for pipe in run.pipes:
        traits, name = run.traits[id(pipe)], pipe_name(pipe)
        if traits.is_skipping_map:
            # Among neighbouring maps it does not matter which has dropped an item. Across a `batch` it does.
            name = f"{name} after stage {others}, number"
        elif not (traits.is_one_for_one or traits.lists or traits.opens):
            others += 1
        seen[name] = seen.get(name, 0) + 1
        names[id(pipe)] = f"{name} {seen[name]}"
    return names


def _archive_reader(steps: list[Step]) -> list[Step]:
    """The first of `steps`, if they are an opener or none, a reader of archives, and its grouping or none."""
    end = 0
    if steps[0].traits.opens:
        end = 1
        while end < len(steps) and _passes_files_on(steps[end].traits):
            end += 1
    if end == len(steps) or not steps[end].traits.groups:
        return []
    fuses = steps[end + 1].traits.fuses if end + 1 < len(steps) else None
    return steps[: end + 1 + bool(fuses and fuses(steps[end].pipe))]


def _passes_files_on(traits: Traits) -> bool:
    return traits.is_stateless and not (traits.functions or traits.reads_ahead or traits.syncs)
