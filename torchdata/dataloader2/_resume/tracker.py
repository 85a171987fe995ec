"""One process's part in resuming, epoch after epoch; and the main process's notes on each worker's."""

import bisect
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchdata.dataloader2._resume import gauges, shortcuts
from torchdata.dataloader2._resume.carry import Carry, Changes
from torchdata.dataloader2._resume.position import Ledgers, Mark, Opening, Order, Progress, Readings, Summary
from torchdata.dataloader2._resume.track import ShortcutFailed, Tick, Track
from torchdata.dataloader2._run.counting import Counter
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import has_method, pipes_of
from torchdata.dataloader2.random import global_state
from torchdata.dataloader2.random.later_passes import LaterPasses, SeedStream, is_shuffle
from torchdata.datapipes._traits import Cache, is_stock, traits_of

# At most one in this many skipped items lies after the last mark, and so is decoded again.
_SPACING = 24
# The main process drops the marks that its position has passed once it has this many.
_MOST_MARKS = 256

# A mark as a tuple, and the shards that have been finished since the one before.
Note = tuple[int, Any, Readings, Ledgers]


class Tracker:
    """For each epoch: `prepare`, seed the graph, `open`, read, `close`."""

    def __init__(self, datapipe: Any, hooks: Iterable[Any], is_main: bool = False) -> None:
        # Nothing seeds the main process's generators, so there the seeds of later passes are carried on.
        self._seed_stream = SeedStream()
        is_carried = is_main and any(traits_of(pipe).passes > 1 for pipe in pipes_of(datapipe))
        self.carry = Carry(datapipe, [*hooks, *[self._seed_stream] * is_carried])
        self._carries_seeds = is_carried
        self.run = Pass(())
        self.track = Track(self.run, Order(), self.carry, None, False)
        self.order = Order()
        # The global generators that have changed since the pass began.
        self.drawn: Callable[[], global_state.GlobalState] = dict
        # By the pipe's id.
        self._caches: dict[int, Cache] = {}
        self._later_passes: LaterPasses | None = None
        self._generators: list[tuple[random.Random, Any]] = []
        self._after_first_item: Changes | None = None

    def prepare(self, order: Order | None) -> None:
        order = order or Order()
        if order.changes is not None:
            self.carry.restore(order.changes)
        for bit, cache in enumerate(self._caches.values()):
            if order.caches_kept is not None and not order.caches_kept >> bit & 1:
                cache.forget()

    def open(
        self,
        run: Pass,
        order: Order | None,
        grew: bool,
        tick: Tick = None,
        taken: int | None = None,
        jumps: bool = False,
    ) -> Opening:
        """Bring `run` to the order's position.

        `taken` has the source's items counted, from this number on. With `jumps`, it is at the position already.
        """
        self.order = order = order or Order()
        self.run, (source, steps) = run, run.chain
        self.drawn, self._after_first_item = global_state.watch(), None
        self._caches = {key: traits.cache for key, traits in run.traits.items() if traits.cache}
        carried = (getattr(pipe, name) for pipe in run.pipes for name in getattr(type(pipe), "_carried", ()))
        self._generators = [(generator, generator.getstate()) for generator in carried]
        once = {id(pipe) for pipe, _ in steps}
        shuffles = [pipe for pipe in run.pipes if id(pipe) not in once and is_shuffle(pipe)]
        if not (order.goes_on and self._carries_seeds):
            self._seed_stream.state = None
        self._later_passes = LaterPasses(shuffles, self._seed_stream) if shuffles and not order.is_legacy else None
        seeks, caches = self._seek(), self.loaded_caches()
        count = source.pipe.position if seeks else Counter(taken) if taken is not None and steps else None
        self.track = Track(run, order, self.carry, count, jumps or seeks)
        if self._caches:
            self.track.gauges.add(gauges.CACHES, self.loaded_caches, is_event=True)
        self.track.replay(tick)
        return Opening(
            grew,
            bool(self.carry or self._caches),
            any(
                traits.functions or not is_stock(pipe)
                for pipe, traits in zip(run.pipes, run.traits.values(), strict=True)
            ),
            caches,
            source.pipe._layout()[0] if seeks else 0,
            self.track.shortcut.obstacle if order.progress.items and not self.track.jumps else None,
            seeks and order.progress.mark is not None and self._draws_in_thread(),
            any(traits.groups for traits in run.traits.values()),
        )

    @property
    def reshuffles(self) -> bool:
        """Whether the order depends on the state of torch's global generator at the start of the pass."""
        return self._later_passes is not None

    def _seek(self) -> bool:
        """Tell the sources that seek which epoch this is. True if the position is that of the chain's source."""
        order, run = self.order, self.run
        seeks, taken = (
            shortcuts.is_seekable(run.chain) and order.run is not None,
            order.progress.readings.get(gauges.TAKEN),
        )
        if not seeks and (order.cuts or (taken is not None and run.chain.source.traits.seeks)):
            raise shortcuts.cannot_seek()
        sources = [pipe for pipe in run.pipes if run.traits[id(pipe)].seeks]
        for number, pipe in enumerate(sources) if order.run is not None else ():
            cuts: list[Any] = list(order.cuts)
            if seeks and (cuts or taken):
                shares, share = pipe._layout()
                cuts.append([(taken or 0) if index == share else 0 for index in range(shares)])
            pipe.seek((order.run[0] + number) % 2**64, order.run[1], cuts)  # type: ignore[index]
        # A position that was found by counting items must be found so again.
        return seeks and (taken is not None or not order.progress.items)

    def fill_wanted_caches(self, tick: Callable[[], None]) -> bool:
        """If this is an earlier epoch that is run again, do all that it is for, and return True."""
        if self.order.caches_wanted is not None:
            self.fill_caches(self.order.caches_wanted, tick)
        return self.order.caches_wanted is not None

    def items(self, note: Callable[[Note], None] | None = None) -> Iterator[Any]:
        """A child's output. `note` gets each mark before its item comes."""
        track = self.track
        items = track.body
        if note is not None:
            is_seeking = gauges.TAKEN in track.gauges.read()
            items = self.run.own(self._seeking(items, note) if is_seeking else self._marked(items, note))
        for pipe, traits in self.run.relays:
            items = self.run.own(self.run.run(pipe, traits.body, items))  # type: ignore[arg-type]
        return items

    def fill_caches(self, count: int, tick: Callable[[], None] = lambda: None) -> None:
        while self.loaded_caches().bit_count() < count and next(self.track.body, self) is not self:
            tick()

    def _marked(self, items: Iterator[Any], note: Callable[[Note], None]) -> Iterator[Any]:
        """Marks at growing distances, a few hundred in an epoch of any length, and after each event."""
        track = self.track
        read, events = track.gauges.read, track.gauges.events
        readings = last = {**read(), **dict.fromkeys(events, 0), **self.order.progress.readings}
        due = first = self.order.progress.items + 1
        for index, item in enumerate(items, first):
            if events:
                readings = read()
                for name in events:
                    if readings[name] != last[name]:
                        due = index
            if index == due:
                if index == 1 and self.carry:
                    self._after_first_item = self.carry.changes()
                readings = readings if events else read()
                note((index, self.drawn(), readings, track.ledgers(readings, last)))
                due, last = index + 1 + index // _SPACING, readings
            yield item

    def _draws_in_thread(self) -> bool:
        """Whether a function runs, in a fixed order, on items that are read ahead."""
        has_function = False
        for _, traits in self.run.chain.steps:
            has_function = has_function or (bool(traits.functions) and traits.in_order)
            if has_function and traits.reads_ahead:
                return True
        return False

    def _seeking(self, items: Iterator[Any], note: Callable[[Note], None]) -> Iterator[Any]:
        """A mark for each item. It needs no generators, since they are seeded from the position before each item."""
        read, is_due = self.track.gauges.read, any(traits.looks for _, traits in self.run.chain.steps)
        seed, readings = torch.initial_seed() + (len(self.order.cuts) << 64), read()
        # Seeding while a thread draws would make the numbers depend on timing.
        index, stays_due = self.order.progress.items, not self._draws_in_thread()
        while True:
            if is_due:
                global_state.seed_cpu(seed + (readings[gauges.TAKEN] << 96))
                is_due = stays_due
            if (item := next(items, self)) is self:
                return
            note((index := index + 1, {}, readings := read(), {}))
            yield item

    def loaded_caches(self) -> int:
        return sum(cache.is_loaded() << bit for bit, cache in enumerate(self._caches.values()))

    def close(self) -> None:
        """End the pass, and wait until the graph is fit for another."""
        self.track.close()
        self.run.settle()
        if self._later_passes is not None:
            self._later_passes.close()

    def summary(self, was_cut: bool = False) -> Summary:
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
        return Summary(changes, self.loaded_caches(), *self._shuffled_caches(), unsteady)

    def _shuffled_caches(self) -> tuple[int, int]:
        """As bits: the caches that come after a shuffle, and those that come after a shuffle and then sharding."""
        # For each pipe: 1 if its items have been shuffled, 2 if they have been sharded after that.
        levels: dict[int, int] = {}
        for pipe in self.run.pipes if self._caches else ():
            level = max((levels.get(id(source), 0) for source in self.run.inputs[id(pipe)]), default=0)
            level = max(level, has_method(pipe, "set_seed") and bool(getattr(pipe, "_enabled", True)))
            levels[id(pipe)] = 2 if level and is_sharding_point(pipe) else level
        shuffled, shared = (
            sum((levels[key] >= least) << bit for bit, key in enumerate(self._caches)) for least in (1, 2)
        )
        return shuffled, shared


class Logbook:
    """What the main process knows of one child's epoch.

    `changes` is what earlier epochs left in the child. No position will ever lie before `consumed()` of its items.
    """

    def __init__(self, order: Order, changes: Changes, consumed: Callable[[], int]) -> None:
        self._order, self._changes, self._consumed = order, changes, consumed
        self.done = order.progress.items
        self._keep(order.progress, [order.progress.mark] if order.progress.mark else [])

    def _keep(self, progress: Progress, marks: list[Mark]) -> None:
        self._marks = marks
        self._ledgers = {name: list(counts) for name, counts in progress.ledgers.items()}
        self._most = _MOST_MARKS

    def order(self) -> Order:
        """What to tell the child at the start."""
        return self._order

    def hear(self, notes: list[Note]) -> None:
        for items, generators, readings, ledgers in notes:
            for name, counts in ledgers.items():
                self._ledgers.setdefault(name, []).extend(counts)
            self._marks.append(Mark(items, generators, readings))
        if len(self._marks) > self._most:
            # A new list, since another thread may be searching the old one.
            self._marks = self._marks[max(self._place(self._marks, self._consumed()) - 2, 0) :]
            self._most = 2 * len(self._marks) + _MOST_MARKS

    @staticmethod
    def _place(marks: list[Mark], items: int) -> int:
        return bisect.bisect_right(marks, items, key=lambda mark: mark.items)

    def mark(self, items: int) -> Mark | None:
        marks = self._marks
        return marks[place - 1] if (place := self._place(marks, items)) else None

    def progress(self, items: int) -> Progress:
        progress = Progress(items, self.mark(items))
        finished = {name: progress.readings.get(gauges.SHARDS + name, 0) for name in self._ledgers.copy()}
        return progress._replace(ledgers={name: tuple(self._ledgers[name][:end]) for name, end in finished.items()})

    def replacement(self, items: int, error: Exception | None = None) -> Order:
        """What to tell a new child that is to go on after `items`. `error` is why another could not."""
        if error is not None and not isinstance(error, ShortcutFailed):
            raise error
        progress = self.progress(items)
        self._keep(progress, self._marks[: self._place(self._marks, items)])
        fast_forward = False if error else self._order.fast_forward
        return self._order._replace(changes=self._changes, progress=progress, fast_forward=fast_forward)

    def next_pass(self) -> None:
        """The main process reads the child again in the same epoch."""
        run = self._order.run
        self._order = Order(run and ((run[0] + 2**32) % 2**64, run[1]), is_legacy=self._order.is_legacy)
        self.done = 0
        self._keep(Progress(), [])
