"""One epoch as the main process sees it: its items, its position, and what it leaves to the next."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from torchdata.dataloader2._resume import counters, logger
from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.process import ChildProgress, ProcessGraph
from torchdata.dataloader2._resume.records import (
    Counts,
    EndReport,
    EpochSeeds,
    Mark,
    PastEpoch,
    Plans,
    Position,
    Progress,
    RankRecord,
    Start,
    StartReport,
)
from torchdata.dataloader2._resume.replay import CountedPass, skip
from torchdata.dataloader2._resume.seeking import memory_of
from torchdata.dataloader2._run.counting import Counter
from torchdata.dataloader2._run.passes import Pass
from torchdata.dataloader2._workers.source import WorkerSource
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.lockstep import Lockstep
from torchdata.datapipes import _generators
from torchdata.datapipes._generators import GlobalState

# The ranks tell each other their positions at growing distances, so that at most one item in this many comes after.
_SHARING_SPACING = 16


class Epoch:
    """Processes are numbered as in `Origin`: the main process, each worker, the dispatcher."""

    def __init__(
        self,
        seeds: EpochSeeds,
        generator: SeedGenerator,
        main: ProcessGraph,
        run: Pass,
        runner: WorkerSource | None,
        saved: Position,
        first_globals: GlobalState,
    ) -> None:
        self.seeds, self.origin = seeds, saved.origin
        # As the services have left it.
        self.generator = generator
        self.run, self.runner = run, runner
        self._main, self._saved, self._first_globals = main, saved, first_globals
        # Whether each item's place among the workers' items is known, so that they can find a position themselves.
        self.reads_workers = run.chain.source.pipe is runner and run.chain.is_stateless
        self.items: Iterator[Any] = iter(())
        # Items yielded, those before a resume included.
        self.count = self.resumed_at = saved.items
        # The runner's name for this epoch.
        self.number = 0
        self.started: list[StartReport] = []
        # The positions that the ranks have last told each other.
        self.peers: tuple[bytes, ...] = ()
        self.has_run_out = self.has_failed = self.is_finished = False
        # Once it is finished, for each process.
        self.ended: list[EndReport] = []
        self.caches_kept: list[int] = []
        self._children: list[ChildProgress] = []
        self._read: Callable[[], Counts] = dict
        self._taken = saved.main.items
        self._lockstep: Lockstep | None = None
        self._first_changes: Changes = {}
        self._lost: list[int] = []
        # The workers' count of items less the graph's. Those of a source that seeks only tell whose turn it is.
        self._offset = 0

    def start_children(self, starts: list[tuple[Start, Changes]], report: Callable[[Any], None] | None) -> None:
        assert self.runner is not None
        self._children = [
            ChildProgress(start, changes, partial(self._consumed, child))
            for child, (start, changes) in enumerate(starts)
        ]
        if any(start.progress != Progress() for start, _ in starts):
            self._offset = sum(child.done for child in self._children) - self._saved.main.items
        self.number, self.started = self.runner.start(self._children, report, self.seeds.later_passes == "global")

    def arrive(self, callers: GlobalState) -> None:
        """After a replay: leave the global generators as they were at the position, or else as in `callers`."""
        saved, current = self._saved, self._main.current
        generators = saved.main.mark and saved.main.mark.generators
        if current.jumps and saved.main.mark and generators is None:
            logger.warning(
                "Resuming gives the same samples, but not the same random numbers in a stage that runs ahead in a "
                "thread of the training process. If that matters, use workers."
            )
        drawn = self._main.drawn()
        # Where a thread had run ahead, the replay itself has brought the generators that it uses to their place.
        known = {} if current.has_drawn_ahead else generators or {}
        _generators.restore({name: callers[name] for name in saved.main.first_globals.keys() - drawn} | known)
        # A position that another rank had saved for this one lies a little behind.
        self._taken += skip(current.body, saved.taken - saved.main.items, None)

    def connect(self, peers: Peers, told: tuple[bytes, ...]) -> None:
        """Add the relays, and with them the other ranks. From now on `items` can be read."""
        run, own, self.peers = self.run, self._main.current.counters, told
        items = self._main.current.body
        if self.readers and self.runner is not None:
            self._first_changes = self._main.carry.changes()
            if (memory := self._saved.main.memory) and memory.is_changed and memory.changes is not None:
                self._main.carry.restore(memory.changes)
        for relay in run.relays:
            if (lockstep := peers.lockstep) is not None and relay.pipe is lockstep and peers.size > 1:
                self._lockstep = lockstep
                # Ranks pass items to each other, so the loader's count is not the graph's.
                own.add(counters.ITEMS, counter := Counter(self._taken))
                items = own.latched(counter.counted(items))
                lockstep.begin(partial(self._record_now, own.read_so_far()), self.resumed_at, run.writes)
                own.add(counters.RANKS, lockstep.latest_records)
                items = run.own(own.latched(run.own(run.stage(relay)(items))))
            else:
                items = run.own(own.delayed(run.stage(relay), items))
        if own and not run.relays:
            items = run.own(own.latched(items))
        self._read = own.read
        if self._is_in_step and (peers.has_memory or not self.readers):
            items = run.own(self._sharing(items, peers))
        self.items = items

    def _sharing(self, items: Iterator[Any], peers: Peers) -> Iterator[Any]:
        """Now and then, right after a vote, the ranks swap positions, so that any one's state resumes all quickly."""
        due = self.count + 1
        for count, item in enumerate(items, due):
            if count == due:
                self.peers = peers.share(self.position(count)) or self.peers
                due += 1 + count // _SHARING_SPACING
            yield item

    @property
    def _is_in_step(self) -> bool:
        """Whether all ranks yield each item at the same moment."""
        lockstep = self._lockstep
        return lockstep is not None and lockstep.uneven != "keep" and self.run.relays[-1].pipe is lockstep

    @property
    def ends_together(self) -> bool:
        """Whether all ranks are at this epoch's end at this moment."""
        return self._lockstep is None or (self._is_in_step and self._lockstep.has_ended_together)

    @property
    def has_ended_everywhere(self) -> bool:
        return self._lockstep is None or self._lockstep.has_ended_together

    @property
    def is_tied_to_process(self) -> bool:
        """Whether the items come from processes or threads, which a fork does not inherit."""
        has_threads = any(each.reads_ahead or each.syncs for each in self.run.traits.values())
        return self.runner is not None or has_threads or any(self.plans)

    @property
    def is_waiting_on_workers(self) -> bool:
        """Whether asking for another item runs no stage of the user's in this process."""
        return self.reads_workers and not self.started[0].calls_functions

    @property
    def has_memory(self) -> bool:
        return any(report.has_memory for report in self.started)

    @property
    def has_grown(self) -> bool:
        return any(report.grew for report in self.started)

    @property
    def is_whole(self) -> bool:
        """Whether the epoch has surely had the batches that `len` counts, and no rank has left it early."""
        return not self._saved.readers and not (self._lockstep is not None and self._lockstep.was_left)

    @cached_property
    def plans(self) -> tuple[Plans, ...]:
        """Each process's plans. Equal ones are one object, which a pickle stores once."""
        return _interned([report.plans for report in self.started])

    @cached_property
    def readers(self) -> int:
        """As in `Position`."""
        if self.runner is None:
            return self.started[0].readers
        workers = self.started[1 : 1 + self.runner.num_workers]
        return min(report.readers for report in workers) if self.reads_workers else 0

    def _taken_from_workers(self, counts: Counts, count: int) -> list[int]:
        """How many items of each worker have been used up."""
        assert self.runner is not None
        return self.runner.split(counts.get(counters.TAKEN, counts.get(counters.ITEMS, count) + self._offset))

    def _consumed(self, child: int) -> int:
        """A number of this child's items that no position will ever lie before."""
        assert self.runner is not None
        if not self.reads_workers:
            return self.runner.received(child)
        counts = self._read()
        if self.run.chain.steps and counters.TAKEN not in counts:
            return 0  # Still resuming.
        return self._taken_from_workers(counts, self.count)[child]

    def _record_now(self, read: Callable[[], Counts]) -> RankRecord:
        return self._record(read(), 0)

    def _record(self, counts: Counts, count: int) -> RankRecord:
        record = [counts.get(counters.ITEMS, count)]
        if counters.CURSOR in counts:
            record += 0, *counts[counters.CURSOR]
        elif self.readers:
            taken = self._taken_from_workers(counts, count)
            most = max(taken)
            for child, items in zip(self._children, taken, strict=False):
                record += int(items == most), *child.value("cursor", items)
        return tuple(record)

    def position(self, count: int, asks_ranks: bool = True) -> Position:
        """Where the loader is, given that it has yielded `count` items."""
        if count == self.resumed_at:
            return self._saved
        counts = self._read()
        ranks: tuple[RankRecord, ...] = (self._record(counts, count),)
        if self._lockstep is not None:
            ranks = self._lockstep.records_at(counts.pop(counters.RANKS), count, ranks[0], asks_ranks)
        workers: tuple[Progress, ...] = ()
        if self.reads_workers:
            taken = self._taken_from_workers(counts, count)
            workers = tuple(child.progress(items) for child, items in zip(self._children, taken, strict=False))
        main = self._main_progress(counts.get(counters.ITEMS, count), counts)
        listings = _interned([report.listings for report in self.started])
        return Position(
            self.origin,
            count,
            main.items,
            main,
            workers,
            self.plans,
            listings,
            ranks,
            self.readers,
            self._saved.was_replanned,
        )

    def _main_progress(self, items: int, counts: Counts) -> Progress:
        """The main process shares the global generators with the training loop, so it has no marks but this one."""
        current, first, cursor = self._main.current, self._first_globals, counts.pop(counters.CURSOR, None)
        is_ahead = any(traits.reads_ahead for _, traits in self.run.relays)
        progress = Progress(items, Mark(items, {}, counts), cursor=cursor)
        if (self.reads_workers or current.jumps) and not self.started[0].calls_functions:
            return progress
        generators = _generators.changed(_generators.capture(), first)
        progress = progress._replace(mark=Mark(items, None if generators and is_ahead else generators, counts))
        is_exact = not (is_ahead or self.has_failed)
        if not isinstance(current, CountedPass):
            return progress._replace(memory=current.memory(cursor, is_exact))
        if self.readers:
            return progress._replace(memory=memory_of(self._main.carry, self._first_changes, (), is_exact))
        first_globals = {name: first[name] for name in [*generators, *["torch"] * self._main.reshuffles]}
        return progress._replace(
            check=counters.checksum(counts), first_globals=first_globals, files=current.files(counts)
        )

    def conclude(self) -> None:
        """Once the pass has settled: learn what each process carries on, as far as that does not depend on timing."""
        runner, self.is_finished = self.runner, True
        is_ahead = any(traits.reads_ahead for traits in self.run.traits.values())
        # What a thread has read is none of the epoch's, and neither is what follows an item that a rank has dropped.
        has_dropped = self._lockstep is not None and self._lockstep.was_cut
        is_sure = not is_ahead or (self.has_run_out and not has_dropped)
        ended = [] if runner is None else runner.end_reports()
        was_cut = [not is_sure]
        if runner is not None:
            was_cut += [not is_sure or (runner.reads_ahead and (each is None or has_dropped)) for each in ended]
        asked: list[Any] = list(ended)
        try:
            if runner is not None and self.has_memory and (None in ended or any(was_cut[1:])):
                asked = runner.conclude(was_cut[1:]) or asked
        finally:
            self._lost = [child for child, each in enumerate(asked, 1) if not each and self.started[child].has_memory]
            self.ended = [self._main.end_report(was_cut[0])]
            self.ended += [each or EndReport(of_process(self.origin.changes, n, {})) for n, each in enumerate(asked, 1)]
            self.caches_kept = [self._confirmed(process, cut) for process, cut in enumerate(was_cut)]

    def _confirmed(self, process: int, was_cut: bool) -> int:
        """The caches that may stay loaded. One that fixes a shuffle must have filled before the last item used."""
        report, first = self.ended[process], self.started[process].caches
        if process in self._lost:
            return first
        if not (was_cut and report.shuffled_caches):
            return report.caches
        counts = {} if process else self._read()
        if self.reads_workers and process in self.roles()[1]:
            items = self._taken_from_workers(self._read(), self.count)[process - 1]
            counts = self._children[process - 1].progress(items).counts
        return report.caches & (~report.shuffled_caches | first | counts.get(counters.CACHES, 0))

    def roles(self) -> list[list[int]]:
        """The numbers of the main process, of the workers, and of the dispatcher."""
        workers = 0 if self.runner is None else self.runner.num_workers
        return [[0], list(range(1, 1 + workers)), list(range(1 + workers, len(self.started)))]

    def keep_shared_caches(self, common: list[int]) -> bool:
        """Of the caches that fix a shuffle which all workers must agree on, keep `common`. True if any other goes."""
        before = list(self.caches_kept)
        for role, bits in zip(self.roles(), common, strict=True):
            for process in role:
                self.caches_kept[process] &= ~self.ended[process].shared_caches | bits
        return self.caches_kept != before

    def doubts(self) -> Iterator[str]:
        """Why later epochs may not be what another run would make of them."""
        if names := sorted({name for report in self.ended for name in report.unsteady}):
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
        counts = tuple(kept.bit_count() for kept in self.caches_kept)
        if any(count > report.caches.bit_count() for count, report in zip(counts, self.started, strict=True)):
            return PastEpoch(self.seeds, counts, self._first_globals, self.plans)
        return PastEpoch(self.seeds, (), {}, self.plans) if self.has_grown else None


def of_process(values: tuple[Any, ...], process: int, default: Any) -> Any:
    return values[process] if process < len(values) else default


def _interned(values: list[Any]) -> tuple[Any, ...]:
    for number in range(1, len(values)):
        values[number] = values[number - 1] if values[number] == values[number - 1] else values[number]
    return tuple(values) if any(values) else ()
