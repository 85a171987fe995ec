"""One epoch as the main process sees it: its items, its position, and what it leaves to the next."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchdata.dataloader2._resume import gauges, logger, shortcuts
from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.position import (
    EpochSeeds,
    Mark,
    Opening,
    Order,
    PastEpoch,
    Position,
    Progress,
    Readings,
    Summary,
)
from torchdata.dataloader2._resume.tracker import Logbook, Tracker
from torchdata.dataloader2._run.counting import Counter
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2.random import SeedGenerator, global_state
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.dataloader2.reading_service.interface import Runner

# The ranks tell each other their positions at growing distances, so that at most one item in this many comes after.
_SHARING_SPACING = 16


class Epoch:
    """Processes are numbered as in `Origin.changes`: the main process, each worker, the dispatcher."""

    def __init__(
        self,
        seeds: EpochSeeds,
        generator: SeedGenerator,
        tracker: Tracker,
        run: Pass,
        runner: Runner | None,
        saved: Position,
        first_globals: GlobalState,
    ) -> None:
        self.seeds, self.origin = seeds, saved.origin
        # As the services have left it.
        self.generator = generator
        self.run, self.runner = run, runner
        self._tracker, self._saved, self._first_globals = tracker, saved, first_globals
        # Whether each item's place among the workers' items is known, so that they can do a replay themselves.
        self.reads_workers = run.chain.source.pipe is runner and shortcuts.is_stateless(run.chain.steps)
        self.items: Iterator[Any] = iter(())
        # Items yielded, those before a resume included.
        self.count = self.resumed_at = saved.items
        # The runner's name for this epoch.
        self.number = 0
        self.openings: list[Opening] = []
        # The positions that the ranks have last told each other.
        self.peers: tuple[bytes, ...] = ()
        self.has_run_out = self.is_finished = False
        # Once it is finished, for each process.
        self.summaries: list[Summary] = []
        self.caches_kept: list[int] = []
        self._logbooks: list[Logbook] = []
        self._read: Callable[[], Readings] = dict
        self._body_items = saved.main.items
        self._sync: Any = None
        self._ranks = 1
        self._lost: list[int] = []
        # The workers' count of items less the loader's. After a change of layout, the workers count from 0.
        self._offset = 0

    def start_children(self, orders: list[tuple[Order, Changes]], report: Callable[[Any], None] | None) -> None:
        assert self.runner is not None
        self._logbooks = [
            Logbook(order, changes, partial(self._consumed, child)) for child, (order, changes) in enumerate(orders)
        ]
        if any(order.progress.mark or order.progress.items for order, _ in orders):
            self._offset = sum(book.done for book in self._logbooks) - self._saved.main.items
        self.number, self.openings = self.runner.start(self._logbooks, report, self._saved.is_legacy)

    def arrive(self, callers: GlobalState) -> None:
        """After a replay: leave the global generators as they were at the position, or else as in `callers`."""
        saved, track = self._saved, self._tracker.track
        generators = saved.main.mark and saved.main.mark.generators
        if (track.jumps and saved.main.mark and generators is None) or any(each.draws_anew for each in self.openings):
            logger.warning(
                "Resuming gives the same samples, but not the same random numbers in a stage that runs ahead in a "
                "thread. If that matters, use workers, and put `prefetch` last."
            )
        drawn = self._tracker.drawn()
        # Where a thread had run ahead, the replay itself has brought the generators that it uses to their place.
        known = {} if track.has_run_ahead else generators or {}
        global_state.restore({name: callers[name] for name in saved.main.first_globals.keys() - drawn} | known)
        # A position that another rank had saved for this one lies a little behind.
        self._body_items += track.skip(saved.items - saved.main.items, None, saved.items, saved.main.items)

    def connect(self, peers: Peers, told: tuple[bytes, ...]) -> None:
        """Add the relays, and with them the other ranks. From now on `items` can be read."""
        track, self.peers, self._ranks = self._tracker.track, told, peers.size
        items = track.body
        for relay in self.run.relays:
            if relay.pipe is peers.sync and peers.size > 1:
                items = self._synced(items, relay, peers)
            else:
                items = track.relayed(items, relay)
        if track.gauges and not self.run.relays:
            items = self.run.own(track.gauges.latched(items))
        self._read = track.gauges.read
        if self._is_synced_last and peers.votes_on_all and not self._shares_known:
            items = self.run.own(self._sharing(items, peers))
        self.items = items

    def _synced(self, items: Iterator[Any], relay: Any, peers: Peers) -> Iterator[Any]:
        track, sync = self._tracker.track, relay.pipe
        self._sync = sync
        # With padding, the loader yields more items than the graph does.
        track.gauges.add(gauges.ITEMS, counter := Counter(self._body_items))
        items = track.gauges.latched(counter.counted(items))
        read = track.gauges.read
        sync._own_shares = (lambda: self._own_shares(read())) if self._shares_known else None
        # Workers that read ahead are past the last item anyway.
        is_harmless = self.runner is None or self.runner.reads_ahead or not self.has_memory
        has_cache = any(traits.cache for traits in self.run.traits.values())
        sync._undoing = self._undoing if is_harmless and not has_cache else None
        sync._resumed_at = self.resumed_at
        items = track.relayed(items, relay)
        track.gauges.add(gauges.SHARES, lambda: sync._shares)
        return self.run.own(track.gauges.latched(items))

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        generators, changes = global_state.capture(), self._tracker.carry.changes()
        try:
            yield
        finally:
            global_state.restore(generators)
            self._tracker.carry.restore({path: value for path, value in changes.items() if value is not None})

    def _sharing(self, items: Iterator[Any], peers: Peers) -> Iterator[Any]:
        """Now and then, right after a vote, the ranks swap positions, so that any one's state resumes all quickly."""
        due = self.count + 1
        for count, item in enumerate(items, due):
            if count == due:
                self.peers = peers.share(self.position(count)) or self.peers
                due += 1 + count // _SHARING_SPACING
            yield item

    @property
    def _is_synced_last(self) -> bool:
        return self._sync is not None and self.run.relays[-1].pipe is self._sync

    @property
    def ends_together(self) -> bool:
        """Whether all ranks are at this epoch's end at this moment."""
        return self._ranks == 1 or (self._is_synced_last and self._sync._ended_together)

    @property
    def has_ended_everywhere(self) -> bool:
        return self._sync is None or self._sync._ended_together

    @property
    def is_tied_to_process(self) -> bool:
        """Whether the items come from processes or threads, which a fork does not inherit."""
        return self.runner is not None or any(each.reads_ahead or each.syncs for each in self.run.traits.values())

    @property
    def is_waiting_on_workers(self) -> bool:
        """Whether asking for another item runs no stage of the user's in this process."""
        return self.reads_workers and not self.openings[0].calls_functions

    @property
    def has_memory(self) -> bool:
        return any(opening.has_memory for opening in self.openings)

    @property
    def has_grown(self) -> bool:
        return any(opening.grew for opening in self.openings)

    @property
    def calls_functions(self) -> bool:
        return any(opening.calls_functions for opening in self.openings)

    @property
    def is_whole(self) -> bool:
        """Whether the epoch ran under one layout, and no rank left it early."""
        return not self._saved.cuts and not (self._sync is not None and self._sync._was_left)

    @property
    def _shares_known(self) -> bool:
        """Whether the source seeks, and is divided among all ranks and workers as the loader has told it."""
        if self.runner is None:
            return self.openings[0].shares == self._ranks
        workers = self.openings[1 : 1 + self.runner.num_workers]
        return self.reads_workers and all(opening.shares == self._ranks * len(workers) for opening in workers)

    def _taken(self, readings: Readings, count: int) -> list[int]:
        """How many items of each worker have been used up."""
        assert self.runner is not None
        return self.runner.split(readings.get(gauges.TAKEN, readings.get(gauges.ITEMS, count) + self._offset))

    def _consumed(self, child: int) -> int:
        """A number of this child's items that no position will ever lie before."""
        assert self.runner is not None
        if not self.reads_workers:
            return self.runner.received(child)
        readings = self._read()
        if self.run.chain.steps and gauges.TAKEN not in readings:
            return 0  # Still resuming.
        return self._taken(readings, self.count)[child]

    def _own_shares(self, readings: Readings, count: int = 0) -> list[int]:
        if self.runner is None:
            return [2 * readings[gauges.TAKEN]]
        taken = self._taken(readings, count)
        marks = (book.mark(items) for book, items in zip(self._logbooks, taken, strict=False))
        samples = (mark.readings[gauges.TAKEN] if mark and mark.readings else 0 for mark in marks)
        most = max(taken)
        return [2 * number + (items == most) for number, items in zip(samples, taken, strict=True)]

    def position(self, count: int) -> Position:
        """Where the loader is, given that it has yielded `count` items."""
        if count == self.resumed_at:
            return self._saved
        readings = self._read()
        shares, items = readings.pop(gauges.SHARES, ()), readings.get(gauges.ITEMS, count)
        workers: tuple[Progress, ...] = ()
        if self.reads_workers:
            taken = self._taken(readings, count)
            workers = tuple(book.progress(each) for book, each in zip(self._logbooks, taken, strict=False))
        if self._shares_known and self._ranks == 1:
            shares = tuple(self._own_shares(readings, count))
        main = self._main_progress(items, readings)
        return Position(self.origin, count, main, workers, self._saved.cuts, shares, self._saved.is_legacy)

    def _main_progress(self, items: int, readings: Readings) -> Progress:
        """The main process shares the global generators with the training loop, so it has no marks but this one."""
        track, start = self._tracker.track, self._first_globals
        if (self.reads_workers or track.jumps) and not self.openings[0].calls_functions:
            return Progress(items, Mark(items, {}, readings))
        generators = global_state.changed(global_state.capture(), start)
        is_ahead = bool(generators) and any(traits.reads_ahead for _, traits in self.run.relays)
        # A source that seeks never goes back to the start.
        names = [] if self._shares_known else [*generators, *["torch"] * self._tracker.reshuffles]
        mark = Mark(items, None if is_ahead else generators, readings)
        return Progress(items, mark, {name: start[name] for name in names}, track.ledgers(readings))

    def conclude(self) -> None:
        """Once the pass has settled: learn what each process carries on, as far as that does not depend on timing."""
        runner, self.is_finished = self.runner, True
        is_ahead = any(traits.reads_ahead for traits in self.run.traits.values())
        # What a thread has read, or a rank has read only to count it, is none of the epoch's.
        has_dropped = self._sync is not None and self._sync._was_cut
        is_sure = not is_ahead or (self.has_run_out and not has_dropped)
        ended = [] if runner is None else runner.summaries()
        was_cut = [not is_sure]
        if runner is not None:
            was_cut += [not is_sure or (runner.reads_ahead and (each is None or has_dropped)) for each in ended]
        asked: list[Any] = list(ended)
        try:
            if runner is not None and self.has_memory and (None in ended or any(was_cut[1:])):
                asked = runner.conclude(was_cut[1:]) or asked
        finally:
            before = [*self.origin.changes, *itertools.repeat({}, 1 + len(ended))]
            self._lost = [child for child, each in enumerate(asked, 1) if not each and self.openings[child].has_memory]
            self.summaries = [self._tracker.summary(was_cut[0])]
            self.summaries += [each or Summary(before[child]) for child, each in enumerate(asked, 1)]
            self.caches_kept = [self._confirmed(process, cut) for process, cut in enumerate(was_cut)]

    def _confirmed(self, process: int, was_cut: bool) -> int:
        """The caches that may stay loaded. One that fixes a shuffle must have filled before the last item used."""
        summary, first = self.summaries[process], self.openings[process].caches
        if process in self._lost:
            return first
        if not (was_cut and summary.shuffled_caches):
            return summary.caches
        readings = self._read()
        if process:
            is_known = self.reads_workers and self.runner is not None and process <= self.runner.num_workers
            mark = (
                self._logbooks[process - 1].mark(self._taken(readings, self.count)[process - 1]) if is_known else None
            )
            readings = (mark and mark.readings) or {}
        return summary.caches & (~summary.shuffled_caches | first | readings.get(gauges.CACHES, 0))

    def roles(self) -> list[list[int]]:
        """The numbers of the main process, of the workers, and of the dispatcher."""
        workers = 0 if self.runner is None else self.runner.num_workers
        return [[0], list(range(1, 1 + workers)), list(range(1 + workers, len(self.openings)))]

    def keep_shared_caches(self, common: list[int]) -> bool:
        """Of the caches that fix a shuffle which all shares must agree on, keep `common`. True if any other goes."""
        before = list(self.caches_kept)
        for role, bits in zip(self.roles(), common, strict=True):
            for process in role:
                self.caches_kept[process] &= ~self.summaries[process].shared_caches | bits
        return self.caches_kept != before

    def doubts(self) -> Iterator[str]:
        """Why later epochs may not be what another run would make of them."""
        if names := sorted({name for summary in self.summaries for name in summary.unsteady}):
            yield (
                f"The epoch was left early, and the workers had read ahead by an amount that varies. That has changed "
                f"{', '.join(names)}, so if later epochs depend on it, they differ from run to run. Set it anew at "
                f"the start of each pass, or draw from the global generators, which are seeded for each epoch."
            )
        if self._lost:
            yield (
                "A worker has died, and with it what this epoch had changed in its pipes and functions. The next "
                "epoch starts from what they held before this one."
            )

    def as_past(self) -> PastEpoch | None:
        """This finished epoch, if it has changed the graph for good."""
        counts, is_legacy = tuple(kept.bit_count() for kept in self.caches_kept), self._saved.is_legacy
        if any(count > opening.caches.bit_count() for count, opening in zip(counts, self.openings, strict=True)):
            return PastEpoch(self.seeds, counts, self._first_globals, is_legacy)
        return PastEpoch(self.seeds, (), {}, is_legacy) if self.has_grown else None
