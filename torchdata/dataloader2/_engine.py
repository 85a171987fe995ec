"""Starts and ends epochs in the main process, over whatever a reading service has made of the graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT, logger, shortcuts
from torchdata.dataloader2._resume.carry import DECLARED, described
from torchdata.dataloader2._resume.epoch import Epoch, of_process
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.process import ProcessGraph
from torchdata.dataloader2._resume.records import EpochSeeds, Origin, PastEpoch, Position, Progress, Start
from torchdata.dataloader2._resume.replay import ShortcutFailed
from torchdata.dataloader2._resume.seeking import cannot_seek
from torchdata.dataloader2._run import profile
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2.graph.settings import fill_in_seeds, set_graph_random_seed
from torchdata.dataloader2.graph.utils import is_pipe, pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.layout import hooks_of, runner_of
from torchdata.dataloader2.reading_service.sequential import is_built_in
from torchdata.dataloader2.stats import Recorder
from torchdata.datapipes import _generators
from torchdata.datapipes._hashing import digest
from torchdata.datapipes._traits import is_stock


class Engine:
    def __init__(self, datapipe: Any, service: Any, recorder: Recorder | None, peers: Peers) -> None:
        self.datapipe, self.peers = datapipe, peers
        self._service, self._recorder = service, recorder
        self._runner = runner_of(service, datapipe)
        self._main = ProcessGraph(datapipe, hooks_of(service).values(), is_main=True)
        # The last epoch that has started. It stays if the next one fails to.
        self.epoch: Epoch | None = None
        # The state before the last failed start, so that a retry begins from the same place.
        self._attempted: Origin | None = None
        self._warnings: set[str] = set()

    def start(self, seeds: EpochSeeds, origin: Origin | None) -> Epoch:
        """Start an epoch on all ranks. `origin` is what a saved run had carried up to here."""
        error = self._conclude(True)
        start = origin if origin is not None else self.next_origin()
        told, seeds = self.peers.share_origin(start), self.peers.with_shared_seed(seeds)
        if origin:
            return self._on_all_ranks(partial(self._resume, seeds, Position(origin), None), told)
        return self._on_all_ranks(partial(self._go_on, seeds, start, error), told)

    def resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None, told: Sequence[bytes]) -> Epoch:
        """Go on with a saved epoch, on all ranks."""
        return self._on_all_ranks(partial(self._resume, self.peers.with_shared_seed(seeds), saved, fast_forward), told)

    def _on_all_ranks(self, open_epoch: Callable[[], Epoch], told: Sequence[bytes]) -> Epoch:
        """An epoch starts on all ranks with the same plans, or on none."""
        try:
            epoch = open_epoch()
            plans = sorted({digest(each) for each in {id(each): each for each in epoch.plans if each}.values()})
        except Exception:
            self.peers.report_failure()
            raise
        self.peers.confirm_start([plans, epoch.readers])
        epoch.connect(self.peers, tuple(told))
        self.epoch, self._attempted = epoch, None
        return epoch

    def _go_on(self, seeds: EpochSeeds, origin: Origin, error: Exception | None) -> Epoch:
        """Open an epoch on the graphs as the last one has left them. `error` is a child's failure at its end."""
        last = self.epoch
        if self._attempted is not None:
            self._main.carry.restore(of_process(origin.changes, 0, {}), may_lose=True)
        self._attempted = origin
        if last is not None and self._runner is not None and (past := last.as_past()):
            self._remember(last, past)
        if error is not None:
            raise error
        return self._open(seeds, Position(origin), kept=last.caches_kept if last else ())

    def _resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None) -> Epoch:
        self._settle()
        callers, history = _generators.capture(), saved.origin.history
        for past in history:
            self._repeat(past)
        slow_because = None
        if fast_forward is None and not saved.readers and (history or not is_built_in(self._service)):
            # If a shortcut fails, the epoch is started a second time, which a hook or a custom service would notice.
            fast_forward, slow_because = False, "a hook, a memory cache or a custom reading service shapes the graph"
        datapipe = self.datapipe
        while True:
            _generators.restore(callers | saved.main.first_globals)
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
        starts = [
            Start(past.seeds, caches_wanted=n, plans=of_process(past.plans, i, {})) for i, n in enumerate(counts, 1)
        ]
        self._runner.remember(epoch.number, starts)

    def _repeat(self, past: PastEpoch) -> None:
        """Run an epoch that changed the graph, as far as is needed to change it in the same way."""
        _generators.restore(past.first_globals)
        in_main, *in_children = past.caches or (0,)
        # Children fill their caches by themselves, unless the main process needs their items for one of its own.
        needs_items = in_main > self._main.loaded_caches().bit_count()
        epoch = self._open(past.seeds, Position(plans=past.plans), wanted=() if needs_items else in_children or [0])
        if needs_items:
            self._main.fill_caches(in_main)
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
    ) -> Epoch:
        """Seed and reset the graph, which must have settled, and bring every process to its part of `saved`."""
        runner, origin = self._runner, saved.origin
        starts = [
            Start(
                seeds,
                changes=of_process(origin.changes, process, {}) if is_restored else None,
                may_lose=origin.may_lose,
                caches_kept=kept[process] if kept else None,
                caches_wanted=wanted[min(process, len(wanted)) - 1] if process and wanted else None,
                fast_forward=fast_forward,
                last_plans=of_process(origin.plans, process, {}),
                plans=of_process(saved.plans, process, {}),
                listings=of_process(saved.listings, process, None),
            )
            for process in range(1 if runner is None else 1 + runner.children)
        ]
        self._main.prepare(starts[0])
        first_globals, old = _generators.capture(), self.datapipe
        generator = self._seed(seeds)
        run = Pass(self.datapipe, None if self._recorder is None else profile.MAIN)
        epoch = Epoch(seeds, generator, self._main, run, runner, saved, first_globals)
        jumps = runner is not None and _workers_find_position(epoch, saved, fast_forward)
        workers = saved.workers if jumps else ()
        if runner is not None:
            children = [
                (
                    start._replace(progress=of_process(workers, child, Progress())),
                    of_process(origin.changes, child + 1, {}),
                )
                for child, start in enumerate(starts[1:])
            ]
            epoch.start_children(children, None if self._recorder is None else self._recorder.add)
        taken = sum(each.items for each in workers) if epoch.reads_workers else None
        main = starts[0]._replace(progress=saved.main)
        epoch.started.insert(0, self._main.open(run, main, self.datapipe is not old, None, taken, jumps))
        return epoch

    def _seed(self, seeds: EpochSeeds) -> SeedGenerator:
        generator = SeedGenerator._from_state(seeds.generator)
        if self._service is not None:
            self.peers.use_seed(seeds)
            if reset := self._service.initialize_iteration(generator):
                self.datapipe = reset(self.datapipe)
            generator._move_on()
        elif is_pipe(self.datapipe):
            (set_graph_random_seed if seeds.is_seeded else fill_in_seeds)(self.datapipe, generator)
        return generator

    def finish(self) -> None:
        """The epoch has run out."""
        epoch = self.epoch
        assert epoch is not None
        epoch.has_run_out = True
        error = self._conclude(epoch.ends_together)
        is_shared = epoch.ends_together and self.peers.has_memory
        epoch.peers = self.peers.share_origin(self.next_origin()) if is_shared else ()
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
        if not self.peers.has_memory and not (epoch and any(epoch.caches_kept)):
            return error
        # For the main process, the workers and the dispatcher: the caches that are loaded in all of them.
        roles = [[], [], []] if epoch is None else epoch.roles()
        common = [reduce(and_, (epoch.caches_kept[each] for each in role), -1) if epoch else -1 for role in roles]
        common = self.peers.common_bits(common) if with_peers else common
        if epoch is not None and epoch.keep_shared_caches(common):
            self._warn(
                "`in_memory_cache` has filled in some workers or ranks and not in others, after a `shuffle` that comes "
                "before the sharding. They would yield the same items, so it starts again, which is slow. Shard first "
                "and shuffle after the cache, or give it more room."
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
        own, epoch = self._main.carry.changes(), self.epoch
        if epoch is None:
            # A `state_dict` that fails before anything has run has nothing to tell.
            return Origin((), ({path: value for path, value in own.items() if value or path[-1] != DECLARED},))
        past = epoch.as_past()
        # Workers often hold equal values, and a pickle stores one object once.
        one: dict[bytes | None, bytes | None] = {}
        changes = [own, *(report.changes for report in epoch.ended[1:])]
        return Origin(
            (*epoch.origin.history, past) if past else epoch.origin.history,
            tuple({path: one.setdefault(value, value) for path, value in each.items()} for each in changes),
            epoch.plans,
        )

    @property
    def may_carry(self) -> bool:
        """Whether the epoch under way may leave anything to the next, here or on another rank."""
        epoch = self.epoch
        return self.peers.has_memory or bool(epoch and (epoch.has_memory or epoch.origin or epoch.has_grown))

    def report(self) -> None:
        if self._recorder is not None:
            self._recorder.add(self._main.run.news() or [])

    def _close(self) -> None:
        if self._runner is not None:
            self._runner.interrupt()
        if self.epoch is not None:
            self.epoch.items = iter(())
        self._main.run.close()
        self.report()

    def _settle(self) -> None:
        """End the pass, and wait until the graph is fit for another."""
        self._close()
        self._main.close()

    def shutdown(self) -> None:
        self._close()
        self._main.current.body = iter(())
        call_each(filter(is_stock, pipes_of(self.datapipe)), "shutdown")


def _workers_find_position(epoch: Epoch, saved: Position, fast_forward: bool | None) -> bool:
    """Whether the main process can start where the workers do. Otherwise it reads their items from the start."""
    steps = epoch.run.chain.steps
    if saved.readers:
        if not epoch.reads_workers:
            raise cannot_seek()
        if fast_forward is False and any(shortcuts.remembers(step, None) for step in steps):
            raise ValueError(
                f"`fast_forward=False` cannot run the functions that come after the workers on the items before the "
                f"position, since the source seeks. Move them before `pin_memory`. {RESTART_HINT}"
            )
        return True
    is_known = bool(saved.workers) and not any(shortcuts.remembers(step, fast_forward) for step in steps)
    return epoch.reads_workers and (not saved.taken or (is_known and (fast_forward is not False or not steps)))


def _report_resume(epoch: Epoch, saved: Position, slow_because: str | None) -> None:
    found = {described(path) for each in saved.origin.changes for path, value in each.items() if value is not None}
    if found := {name for name in found if not name.endswith(DECLARED)}:
        logger.warning(
            "Resuming restores these variables, which earlier epochs had changed: %s. If one must not be restored, "
            "such as a file descriptor, give its object `state_dict` and `load_state_dict`.",
            ", ".join(sorted(found)),
        )
    reasons = [report.slow_because for report in epoch.started]
    for process in epoch.roles()[2] if saved.items else ():
        if epoch.started[process].calls_functions or epoch.started[process].reads_archives:
            reasons.append(
                "`sharding_round_robin_dispatch` deals every item anew. Put it right after the list of files"
            )
    if saved.items and slow_because and any(report.calls_functions for report in epoch.started):
        reasons.append(slow_because)
    if reason := next(filter(None, reasons), None):
        logger.warning("Resuming replays the skipped items in full, because %s.", reason)
