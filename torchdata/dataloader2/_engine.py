"""Starts and ends epochs in the main process, over whatever a reading service has made of the graph."""

import warnings
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

from torchdata.dataloader2._resume import logger, shortcuts
from torchdata.dataloader2._resume.carry import DECLARED, described
from torchdata.dataloader2._resume.epoch import Epoch
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.position import EpochSeeds, Order, Origin, PastEpoch, Position, Progress
from torchdata.dataloader2._resume.track import ShortcutFailed
from torchdata.dataloader2._resume.tracker import Tracker
from torchdata.dataloader2._run import profile
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2.graph.settings import fill_in_seeds, set_graph_random_seed
from torchdata.dataloader2.graph.utils import is_pipe, pipes_of
from torchdata.dataloader2.random import SeedGenerator, global_state
from torchdata.dataloader2.reading_service.layout import hooks_of, runner_of
from torchdata.dataloader2.reading_service.sequential import is_built_in
from torchdata.dataloader2.stats import Recorder
from torchdata.datapipes._traits import is_stock


class Engine:
    def __init__(self, datapipe: Any, service: Any, recorder: Recorder | None, peers: Peers) -> None:
        self.datapipe = datapipe
        self._service, self._recorder, self._peers = service, recorder, peers
        self._runner = runner_of(service, datapipe)
        self._tracker = Tracker(datapipe, hooks_of(service).values(), is_main=True)
        # The last epoch that has started. It stays if the next one fails to.
        self.epoch: Epoch | None = None
        # What a start that has failed had set out from. It may have changed the graph since.
        self._attempted: Origin | None = None
        self._warnings: set[str] = set()

    def start(self, seeds: EpochSeeds, origin: Origin | None, is_legacy: bool) -> Epoch:
        """Start an epoch on all ranks. `origin` is what a saved run had carried up to here."""
        error = self._conclude(True)
        last, start = self.epoch, origin if origin is not None else self.next_origin()
        peers = self._peers.share_origin(start)
        try:
            if origin:
                epoch = self._resume(seeds, Position(origin, is_legacy=is_legacy), None)
            else:
                if self._attempted is not None:
                    self._tracker.carry.restore(start.changes[0] if start.changes else {})
                self._attempted = start
                if last is not None and self._runner is not None and (past := last.as_past()):
                    self._remember(last, past)
                fresh = Position(start, is_legacy=is_legacy)
                epoch = self._open(seeds, fresh, kept=last.caches_kept if last else (), error=error)
        except Exception:
            self._peers.report_failure()
            raise
        return self._begun(epoch, peers)

    def resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None, peers: Sequence[bytes]) -> Epoch:
        """Go on with a saved epoch. The ranks have agreed on its seeds before, and need not be in step."""
        try:
            epoch = self._resume(seeds, saved, fast_forward)
        except Exception:
            self._peers.report_failure()
            raise
        return self._begun(epoch, peers)

    def _begun(self, epoch: Epoch, peers: Sequence[bytes]) -> Epoch:
        epoch.connect(self._peers, tuple(peers))
        self.epoch, self._attempted = epoch, None
        return epoch

    def _resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None) -> Epoch:
        self._settle()
        callers, history = global_state.capture(), saved.origin.history
        for past in history:
            self._repeat(past)
        slow_because = None
        if fast_forward is None and (history or not is_built_in(self._service)):
            # If the shortcut fails, the epoch is started a second time, which a hook or a custom service would notice.
            fast_forward, slow_because = False, "a hook, a memory cache or a custom reading service shapes the graph"
        datapipe = self.datapipe
        while True:
            global_state.restore(callers | saved.main.first_globals)
            try:
                epoch = self._open(seeds, saved, fast_forward, is_restored=True)
                break
            except ShortcutFailed:
                self._settle()
                self.datapipe, fast_forward = datapipe, False
                slow_because = (
                    "an earlier stage draws from a global generator that the last maps use too. Give that stage a "
                    "generator of its own"
                )
        epoch.arrive(callers)
        _report_resume(epoch, saved, slow_because)
        return epoch

    def _remember(self, epoch: Epoch, past: PastEpoch) -> None:
        """Have children that start later repeat this epoch."""
        assert self._runner is not None
        counts = past.caches[1:] or [0] * self._runner.children
        orders = [Order(past.seeds.run, caches_wanted=count, is_legacy=past.is_legacy) for count in counts]
        self._runner.remember(epoch.number, orders)

    def _repeat(self, past: PastEpoch) -> None:
        """Run an epoch that changed the graph, as far as is needed to change it in the same way."""
        global_state.restore(past.first_globals)
        in_main, *in_children = past.caches or (0,)
        # Children fill their caches by themselves, unless the main process needs their items for one of its own.
        needs_items = in_main > self._tracker.loaded_caches().bit_count()
        wanted = () if needs_items else in_children or [0]
        epoch = self._open(past.seeds, Position(is_legacy=past.is_legacy), wanted=wanted)
        if needs_items:
            self._tracker.fill_caches(in_main)
        if self._runner is not None:
            if not needs_items:
                self._runner.drain()
            self._remember(epoch, past)
        self._settle()

    def _open(
        self,
        seeds: EpochSeeds,
        saved: Position,
        fast_forward: bool | None = None,
        *,
        is_restored: bool = False,
        kept: Sequence[int] = (),
        wanted: Sequence[int] = (),
        error: Exception | None = None,
    ) -> Epoch:
        """Seed and reset the graph, which must have settled, and bring every process to its part of `saved`."""
        tracker, runner, changes = self._tracker, self._runner, saved.origin.changes

        def changes_of(process: int) -> Any:
            return changes[process] if process < len(changes) else {}

        def order(process: int, progress: Progress) -> Order:
            return Order(
                seeds.run,
                changes_of(process) if is_restored else None,
                kept[process] if kept else None,
                progress,
                saved.cuts if process or runner is None else (),
                fast_forward,
                wanted[min(process, len(wanted)) - 1] if process and wanted else None,
                saved.is_legacy,
                seeds.is_seeded and bool(seeds.run and seeds.run[1]),
            )

        tracker.prepare(order(0, saved.main))
        first_globals, old = global_state.capture(), self.datapipe
        generator = SeedGenerator._from_state(seeds.generator)
        seeds = self._seed(generator, seeds)
        if error is not None:
            # Only now, when the other ranks have their seed and can be told.
            raise error
        run = Pass(self.datapipe, None if self._recorder is None else profile.MAIN)
        epoch = Epoch(seeds, generator, tracker, run, runner, saved, first_globals)
        jumps = epoch.reads_workers and (bool(saved.workers) or not saved.items)
        if saved.workers and not epoch.reads_workers and (saved.shares or saved.cuts):
            raise shortcuts.cannot_seek()
        if jumps and saved.workers and not saved.shares and not fast_forward:
            jumps = not run.chain.steps or (fast_forward is None and not any(map(shortcuts.remembers, run.chain.steps)))
        workers = saved.workers if jumps else ()
        if runner is not None:
            progress = [*workers, *[Progress()] * (runner.children - len(workers))]
            orders = [(order(child, each), changes_of(child)) for child, each in enumerate(progress, 1)]
            epoch.start_children(orders, None if self._recorder is None else self._recorder.add)
        taken = sum(each.items for each in workers) if epoch.reads_workers else None
        opening = tracker.open(run, order(0, saved.main), self.datapipe is not old, None, taken, jumps)
        epoch.openings.insert(0, opening)
        return epoch

    def _seed(self, generator: SeedGenerator, seeds: EpochSeeds) -> EpochSeeds:
        is_fresh = seeds.shared is None
        if self._service is None:
            if is_pipe(self.datapipe):
                (set_graph_random_seed if seeds.is_seeded else fill_in_seeds)(self.datapipe, generator)
        else:
            self._peers.use_seed(seeds.shared)
            if reset := self._service.initialize_iteration(generator):
                self.datapipe = reset(self.datapipe)
            generator._move_on()
        shared = self._peers.shared_seed
        run = seeds.run or (seeds.generator[0] if shared is None else shared, 0)
        return seeds._replace(shared=shared, run=self._peers.first_run(run) if is_fresh else run)

    def finish(self) -> None:
        """The epoch has run out."""
        epoch = self.epoch
        assert epoch is not None
        epoch.has_run_out = True
        error = self._conclude(epoch.ends_together)
        is_shared = epoch.ends_together and self._peers.has_memory
        epoch.peers = self._peers.share_origin(self.next_origin()) if is_shared else ()
        if error is not None:
            raise error

    def _conclude(self, with_peers: bool) -> Exception | None:
        """End the epoch, and learn what it leaves to the next. A child's failure is returned, not raised."""
        self._settle()
        epoch, error = self.epoch, None
        if epoch is not None and not epoch.is_finished:
            try:
                epoch.conclude()
            except Exception as failure:
                error = failure
            epoch.peers = ()
            for message in epoch.doubts():
                self._warn(message)
        if not self._peers.has_memory and not (epoch and any(epoch.caches_kept)):
            return error
        # For the main process, the workers and the dispatcher: the caches that are loaded in all of them.
        roles = [[], [], []] if epoch is None else epoch.roles()
        common = [reduce(and_, (epoch.caches_kept[each] for each in role), -1) if epoch else -1 for role in roles]
        common = self._peers.common_bits(common) if with_peers else common
        if epoch is not None and epoch.keep_shared_caches(common):
            self._warn(
                "`in_memory_cache` has filled in some workers or ranks and not in others, after a `shuffle` that comes "
                "before the sharding. Their shares would overlap, so it starts again. Shard first and shuffle after "
                "the cache, or give it room for a whole share."
            )
        return error

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=1)

    def next_origin(self) -> Origin:
        """What the epochs so far leave to the next. The last must be finished."""
        if self._attempted is not None:
            return self._attempted
        own, epoch = self._tracker.carry.changes(), self.epoch
        if epoch is None:
            # A `state_dict` that fails before anything has run has nothing to tell.
            return Origin((), ({path: value for path, value in own.items() if value or path[-1] != DECLARED},))
        past = epoch.as_past()
        # Workers often hold equal values, and a pickle stores one object once.
        one: dict[bytes | None, bytes | None] = {}
        changes = [own, *(summary.changes for summary in epoch.summaries[1:])]
        return Origin(
            (*epoch.origin.history, past) if past else epoch.origin.history,
            tuple({path: one.setdefault(value, value) for path, value in each.items()} for each in changes),
        )

    @property
    def may_carry(self) -> bool:
        """Whether the epoch under way may leave anything to the next, here or on another rank."""
        epoch = self.epoch
        return self._peers.has_memory or bool(epoch and (epoch.has_memory or epoch.origin or epoch.has_grown))

    def report(self) -> None:
        if self._recorder is not None:
            self._recorder.add(self._tracker.run.news() or [])

    def _close(self) -> None:
        if self._runner is not None:
            self._runner.interrupt()
        if self.epoch is not None:
            self.epoch.items = iter(())
        self._tracker.run.close()
        self.report()

    def _settle(self) -> None:
        """End the pass, and wait until the graph is fit for another."""
        self._close()
        self._tracker.close()

    def shutdown(self) -> None:
        self._close()
        self._tracker.track.close()
        call_each(filter(is_stock, pipes_of(self.datapipe)), "shutdown")


def _report_resume(epoch: Epoch, saved: Position, slow_because: str | None) -> None:
    found = {described(path) for each in saved.origin.changes for path, value in each.items() if value is not None}
    if found := {name for name in found if not name.endswith(DECLARED)}:
        logger.warning(
            "Resuming restores these variables, which earlier epochs had changed: %s. If one must not be restored, "
            "such as a file descriptor, give its object `state_dict` and `load_state_dict`.",
            ", ".join(sorted(found)),
        )
    reasons = [opening.slow_because for opening in epoch.openings]
    for role in epoch.roles()[2] if saved.items else ():
        if epoch.openings[role].calls_functions or epoch.openings[role].reads_shards:
            reasons.append(
                "`sharding_round_robin_dispatch` deals every item anew. Put it right after the list of files"
            )
    if saved.items and slow_because and epoch.calls_functions:
        reasons.append(slow_because)
    if reason := next(filter(None, reasons), None):
        logger.warning("Resuming replays the skipped items in full, because %s.", reason)
