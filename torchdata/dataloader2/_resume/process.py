"""One process's part in resuming, epoch after epoch; and what the main process knows of each child's."""

import bisect
import random
import time
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

from torchdata.dataloader2._resume import counters, seeking
from torchdata.dataloader2._resume.carry import Carry, Changes
from torchdata.dataloader2._resume.records import EndReport, EpochSeeds, Mark, Progress, Start, StartReport
from torchdata.dataloader2._resume.replay import CountedPass, ShortcutFailed, Tick
from torchdata.dataloader2._resume.seeking import SeekingPass
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random.later_passes import LaterPasses, SeedStream
from torchdata.datapipes import _generators
from torchdata.datapipes._hashing import digest
from torchdata.datapipes._traits import Cache, is_stock, traits_of
from torchdata.datapipes.utils.topology import reshuffles

# The items of a replay after the last mark run through all stages. They are at most one in this many, or this few.
_MARK_SPACING, _MARK_DISTANCE = 24, 4
# A worker spends at most one part in this many of its time on saving the user's variables.
_MEMORY_SPACING = 20
# The main process drops the notes that its position has passed whenever so many more have come.
_MOST_NOTES = 256

# After so many items, the field of `Progress` with this name has this value. Of `files`, it has only the new ones.
Note = tuple[int, str, Any]


class ProcessGraph:
    """The graph of one process. For each epoch: `prepare`, seed the graph, `open`, read, `close`."""

    def __init__(self, datapipe: Any, hooks: Iterable[Any], is_main: bool = False) -> None:
        # Nothing seeds the main process's generators, so there the seeds of later passes are carried on.
        self._seed_stream, self._is_main = SeedStream(), is_main
        pipes = pipes_of(datapipe) if is_main else []
        self._carries_seeds = any(traits.passes > 1 and not traits.seeks for traits in map(traits_of, pipes))
        self.carry = Carry(datapipe, [*hooks, *[self._seed_stream] * self._carries_seeds])
        self.run, self.start = Pass(()), Start()
        self.current: CountedPass | SeekingPass = CountedPass(self.run, self.start)
        # The global generators that have changed since the pass began.
        self.drawn: Callable[[], _generators.GlobalState] = dict
        # By the pipe's id.
        self._caches: dict[int, Cache] = {}
        self._later_passes: LaterPasses | None = None
        self._generators: list[tuple[random.Random, Any]] = []
        self._after_first_item: Changes | None = None

    def prepare(self, start: Start) -> None:
        if start.changes is not None:
            self.carry.restore(start.changes, start.may_lose)
        for bit, cache in enumerate(self._caches.values()):
            if start.caches_kept is not None and not start.caches_kept >> bit & 1:
                cache.forget()

    def open(
        self, run: Pass, start: Start, grew: bool, tick: Tick = None, taken: int | None = None, jumps: bool = False
    ) -> StartReport:
        """Bring `run` to the position. `taken` and `jumps` are those of `CountedPass`."""
        self.start, self.run, progress, source = start, run, start.progress, run.chain.source.pipe
        self.drawn, self._after_first_item = _generators.watch(), None
        self._caches = {key: traits.cache for key, traits in run.traits.items() if traits.cache}
        carried = (getattr(pipe, name) for pipe in run.pipes for name in getattr(type(pipe), "_carried", ()))
        self._generators = [(generator, generator.getstate()) for generator in carried]
        if not (start.seeds.goes_on and self._carries_seeds):
            self._seed_stream.state = None
        self._later_passes = LaterPasses.of(run, self._seed_stream, start.seeds.later_passes)
        if start.seeds.later_passes == "shared":
            run.share_generators(digest(start.seeds.shared or start.seeds.generator))
        caches, plans = self.loaded_caches(), seeking.begin_epoch(run, start)
        own_plans = [
            plans[name] for name, pipe in seeking.named_seekables(run.pipes).items() if pipe is source and name in plans
        ]
        # A position that was found by counting items must be found so again.
        if own_plans and run.chain.is_stateless and (progress.cursor is not None or not progress.items):
            self.current = SeekingPass(run, start, own_plans[0], self.carry, not self._is_main, tick)
            listings, readers, cursor = (), source.share[0], progress.cursor or source.first_cursor
            obstacle = self.current.slow_because
        elif progress.cursor is not None:
            raise seeking.cannot_seek()
        else:
            self.current = replayed = CountedPass(run, start, taken, jumps)
            if self._caches:
                replayed.counters.add(counters.CACHES, self.loaded_caches, is_event=True)
            if not jumps:
                replayed.replay(tick)
            listings, readers, cursor = replayed.listers.found, 0, None  # type: ignore[assignment]
            obstacle = replayed.shortcut.obstacle if progress.items and not jumps else None
        calls_functions = any(run.traits[id(pipe)].functions or not is_stock(pipe) for pipe in run.pipes)
        reads_archives = any(traits.groups for traits in run.traits.values())
        has_memory = bool(self.carry or self._caches)
        return StartReport(
            grew, has_memory, calls_functions, reads_archives, caches, plans, listings, readers, cursor, obstacle
        )

    @property
    def reshuffles(self) -> bool:
        """Whether the order depends on the state of torch's global generator at the start of the pass."""
        return self._later_passes is not None

    def fill_wanted_caches(self, tick: Callable[[], None]) -> bool:
        """If this is an earlier epoch that is run again, do all that it is for, and return True."""
        if self.start.caches_wanted is not None:
            self.fill_caches(self.start.caches_wanted, tick)
        return self.start.caches_wanted is not None

    def fill_caches(self, count: int, tick: Callable[[], None] = lambda: None) -> None:
        while self.loaded_caches().bit_count() < count and next(self.current.body, self) is not self:
            tick()

    def items(self, note: Callable[[Note], None] | None = None) -> Iterator[Any]:
        """A child's output. `note` gets all that the main process needs for a position, before the item."""
        current, items = self.current, self.current.body
        if note is not None:
            noted = (
                self._with_cursors(current, note) if isinstance(current, SeekingPass) else self._marked(current, note)
            )
            items = self.run.own(noted)
        for relay in self.run.relays:
            items = self.run.own(self.run.stage(relay)(items))
        return items

    def _marked(self, current: CountedPass, note: Callable[[Note], None]) -> Iterator[Any]:
        """Marks come at growing distances, a few hundred in an epoch of any length, and after each event."""
        read, events, progress = current.counters.read, current.counters.events, self.start.progress
        counts = last = {**read(), **dict.fromkeys(events, 0), **progress.counts}
        has_filter, check = any(name.startswith(counters.FILTERED) for name in read()), -1
        due = progress.items + 1
        for index, item in enumerate(current.body, due):
            if events or has_filter:
                counts = read()
                for name in events:
                    if counts[name] != last[name]:
                        due = index
                if has_filter and check != (check := counters.checksum(counts)):  # type: ignore[assignment]
                    note((index, "check", check))
            if index == due:
                if index == 1 and self.carry:
                    self._after_first_item = self.carry.changes()
                counts = read()
                note((index, "files", current.files(counts, last)))
                note((index, "mark", Mark(index, self.drawn(), counts)))
                due, last = index + max(1 + index // _MARK_SPACING, _MARK_DISTANCE), counts
            yield item

    def _with_cursors(self, current: SeekingPass, note: Callable[[Note], None]) -> Iterator[Any]:
        read, due = current.counters.read, 0.0 if self.carry else None
        for index, item in enumerate(current.body, self.start.progress.items + 1):
            note((index, "cursor", cursor := read()[counters.CURSOR]))
            if due is not None and time.monotonic() >= due:
                began = time.thread_time()
                note((index, "memory", current.memory(cursor)))
                due = time.monotonic() + _MEMORY_SPACING * (time.thread_time() - began)
            yield item

    def loaded_caches(self) -> int:
        return sum(cache.is_loaded() << bit for bit, cache in enumerate(self._caches.values()))

    def close(self) -> None:
        """End the pass, and wait until the graph is fit for another."""
        self.current.body = iter(())
        self.run.settle()
        if self._later_passes is not None:
            self._later_passes.close()

    def end_report(self, was_cut: bool = False) -> EndReport:
        """What the graph carries on. With `was_cut`, it had run ahead of the consumer by an amount that may vary."""
        if was_cut:
            if self._later_passes is not None and self._carries_seeds:
                self._later_passes.forget_progress()
            while self._generators:
                generator, first_state = self._generators.pop()
                generator.setstate(first_state)
                generator.seed(generator.getrandbits(128))
        changes, early = self.carry.changes(), self._after_first_item
        unsteady = self.carry.differing(early, changes) if was_cut and early is not None else ()
        return EndReport(changes, self.loaded_caches(), *self._shuffled_caches(), unsteady)

    def _shuffled_caches(self) -> tuple[int, int]:
        """As bits: the caches that come after a shuffle, and those that come after a shuffle and then sharding."""
        # For each pipe: 1 if its items have been shuffled, 2 if they have been sharded after that.
        levels: dict[int, int] = {}
        for pipe in self.run.pipes if self._caches else ():
            level = max([reshuffles(pipe), *(levels.get(id(source), 0) for source in self.run.inputs[id(pipe)])])
            levels[id(pipe)] = 2 if level and is_sharding_point(pipe) else level
        shuffled, shared = (
            sum((levels[key] >= least) << bit for bit, key in enumerate(self._caches)) for least in (1, 2)
        )
        return shuffled, shared


class ChildProgress:
    """What the main process knows of one child's epoch.

    `changes` is what earlier epochs left in the child. No position will ever lie before `consumed()` of its items.
    """

    def __init__(self, start: Start, changes: Changes, consumed: Callable[[], float]) -> None:
        self.start, self._changes, self._consumed = start, changes, consumed
        self._go_on_from(start.progress)

    def _go_on_from(self, progress: Progress) -> None:
        # The child's items before the position that it starts from.
        self.done = progress.items
        self._notes: dict[str, list[tuple[int, Any]]] = {
            name: [(0, getattr(progress, name))] for name in ("mark", "check", "cursor", "memory")
        }
        self._files = {name: list(counts) for name, counts in progress.files.items()}
        self._heard = 0

    def has_started(self, report: StartReport) -> None:
        """A replacement must find the same plans and files."""
        self.start = self.start._replace(plans=report.plans, listings=report.listings)
        self._notes["cursor"][0] = (0, report.cursor)

    def hear(self, notes: list[Note]) -> None:
        for items, field, value in notes:
            if field == "files":
                for name, counts in value.items():
                    self._files.setdefault(name, []).extend(counts)
            else:
                self._notes[field].append((items, value))
            # The user's variables may be large.
            self._heard += _MOST_NOTES // 4 if field == "memory" else 1
        if self._heard >= _MOST_NOTES:
            # New lists, since another thread may be searching the old ones.
            self._heard, consumed = 0, self._consumed()
            self._notes = {name: own[max(_last(own, consumed) - 1, 0) :] for name, own in self._notes.items()}

    def value(self, field: str, items: int) -> Any:
        notes = self._notes[field]
        return notes[_last(notes, items)][1]

    def progress(self, items: int) -> Progress:
        progress = Progress(items, **{name: self.value(name, items) for name in self._notes})
        finished = {name: progress.counts.get(counters.FILES + name, 0) for name in self._files.copy()}
        return progress._replace(files={name: tuple(self._files[name][:end]) for name, end in finished.items()})

    def replacement(self, items: int, error: Exception | None = None) -> Start:
        """What to tell a new child that is to go on after `items`. `error` is why another could not."""
        if error is not None and not isinstance(error, ShortcutFailed):
            raise error
        progress = self.progress(items)
        self._notes = {name: own[: _last(own, items) + 1] for name, own in self._notes.items()}
        self._files = {name: list(counts) for name, counts in progress.files.items()}
        fast_forward = False if error else self.start.fast_forward
        return self.start._replace(
            changes=self._changes, progress=seeking.restorable(progress), fast_forward=fast_forward
        )

    def next_pass(self) -> None:
        """The main process reads the child again in the same epoch."""
        self.start = Start(EpochSeeds(later_passes=self.start.seeds.later_passes), last_plans=self.start.plans)
        self._go_on_from(Progress())


def _last(notes: list[tuple[int, Any]], items: float) -> int:
    """The index of the last note that holds after so many items."""
    return max(bisect.bisect_right(notes, items, key=itemgetter(0)) - 1, 0)
