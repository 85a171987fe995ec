"""Starts and ends epochs in the main process, over whatever a reading service has made of the graph."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torchdata.dataloader2._resume import replay
from torchdata.dataloader2._resume.carry import Carry
from torchdata.dataloader2._resume.position import EpochSeeds, Origin, PastEpoch, Position
from torchdata.dataloader2._run import profile
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2._workers.protocol import Summary
from torchdata.dataloader2._workers.source import WorkerSource
from torchdata.dataloader2.graph.settings import fill_in_seeds, set_graph_random_seed
from torchdata.dataloader2.graph.utils import is_pipe, is_stock, pipes_of
from torchdata.dataloader2.random import SeedGenerator, global_state
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.dataloader2.reading_service import DistributedReadingService
from torchdata.dataloader2.reading_service.layout import hooks_of
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.dataloader2.stats import Recorder


class Epoch:
    """One epoch's iterator, and the records from which its position is made."""

    def __init__(self, seeds: EpochSeeds, generator: SeedGenerator, run: Pass, workers: WorkerSource | None) -> None:
        self.seeds = seeds
        # As the services have left it.
        self.generator = generator
        self.run, self.workers = run, workers
        self.items: Iterator[Any] = iter(())
        # Items yielded, those before a resume included.
        self.count = self.resumed_at = 0
        self.is_finished = False
        self.origin = Origin()
        self.first_globals: GlobalState = {}
        self.grew = False
        self.first_caches: tuple[int, ...] = ()

    def position(self) -> Position:
        if self.is_finished or not self.count:
            return Position(self.origin)
        if self.workers is not None and self.run.source is self.workers and not self.run.stages:
            # The items come straight from the workers, which can then do the replay among themselves.
            return Position(self.origin, self.count, workers=tuple(self.workers.progress(self.count)))
        return Position(self.origin, self.count, replay.progress_in_main(self.run, self.count, self.first_globals))

    def history_after(self, caches: tuple[int, ...]) -> tuple[PastEpoch, ...]:
        """The epochs that formed the graph, given the memory caches that were loaded once this one was over."""
        if any(after > before for after, before in zip(caches, self.first_caches, strict=False)):
            return (*self.origin.history, PastEpoch(self.seeds, caches, self.first_globals))
        return (*self.origin.history, PastEpoch(self.seeds, (), {})) if self.grew else self.origin.history


class Engine:
    def __init__(self, datapipe: Any, service: Any, recorder: Recorder | None) -> None:
        self.datapipe = datapipe
        self._service, self._recorder = service, recorder
        self._ranked = [member for member in members(service) if isinstance(member, DistributedReadingService)]
        self._carry = Carry(datapipe, hooks_of(service).values())
        self.epoch: Epoch | None = None

    def start(self, seeds: EpochSeeds, saved: Position | None = None, fast_forward: bool | None = None) -> Epoch:
        """Start an epoch: at its first item, or where `saved` says."""
        self.settle()
        try:
            if saved is not None and (saved.origin or saved.items):
                epoch = self._resume(seeds, saved, fast_forward)
            else:
                epoch = self._open(seeds)
                epoch.run.open()
        except Exception:
            for service in self._ranked:
                service._report_failure()
            raise
        epoch.items = epoch.run.finish()
        return epoch

    def _resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None) -> Epoch:
        callers = global_state.capture()
        for past in saved.origin.history:
            self._repeat(past)
            self.settle()
        if fast_forward is None and (saved.origin.history or not is_built_in(self._service)):
            # A shortcut may fail, and then the epoch is started twice, which these must not see.
            fast_forward = False
        datapipe = self.datapipe
        while True:
            global_state.restore(callers | saved.main.first_globals)
            try:
                epoch = self._open(seeds, saved, fast_forward)
                replay.replay_in_main(epoch.run, saved.main, fast_forward, callers)
            except replay.ShortcutFailed:
                self.settle()
                self.datapipe, fast_forward = datapipe, False
            else:
                epoch.count = epoch.resumed_at = saved.items
                return epoch

    def _repeat(self, past: PastEpoch) -> None:
        global_state.restore(past.first_globals)
        in_main, *in_children = past.caches or (0,)
        # Children fill their caches by themselves, unless the main process needs their items for one of its own.
        needs_items = in_main > (self.epoch.run.loaded_caches() if self.epoch else 0)
        epoch = self._open(past.seeds, caches=() if needs_items else in_children)
        if needs_items:
            epoch.run.open()
            epoch.run.fill_caches(in_main)
        elif in_children and epoch.workers is not None:
            deque(epoch.workers, maxlen=0)

    def _open(
        self,
        seeds: EpochSeeds,
        saved: Position | None = None,
        fast_forward: bool | None = None,
        caches: Sequence[int] = (),
    ) -> Epoch:
        """Seed and reset the graph, which must have settled."""
        last, self.epoch = self.epoch, None
        changes = saved.origin.changes if saved else ()
        if saved is not None:
            self._carry.restore(changes[0] if changes else {})
        own_changes, first_globals, old = self._carry.changes(), global_state.capture(), self.datapipe
        generator = SeedGenerator._from_state(seeds.generator)
        seeds = self._seed(generator, seeds)
        run = Pass(self.datapipe, None if self._recorder is None else profile.MAIN)
        workers = next((pipe for pipe in run.pipes if type(pipe) is WorkerSource), None)
        if workers is not None:
            report = None if self._recorder is None else self._recorder.add
            workers.begin(report, changes[1:], saved.workers if saved else (), fast_forward, caches)
            # New workers have no past.
            last = None if workers.are_new else last
        started = [] if workers is None else workers.started
        summaries = [Summary(own_changes, run.loaded_caches()), *(child.before for child in started)]
        epoch = self.epoch = Epoch(seeds, generator, run, workers)
        epoch.first_globals = first_globals
        epoch.grew = self.datapipe is not old or any(child.grew for child in started)
        epoch.first_caches = tuple(summary.loaded_caches for summary in summaries)
        history = saved.origin.history if saved else last.history_after(epoch.first_caches) if last else ()
        epoch.origin = _origin(history, summaries)
        return epoch

    def _seed(self, generator: SeedGenerator, seeds: EpochSeeds) -> EpochSeeds:
        if self._service is None:
            if is_pipe(self.datapipe):
                (set_graph_random_seed if seeds.is_seeded else fill_in_seeds)(self.datapipe, generator)
            return seeds
        for service in self._ranked:
            service._known_seed = seeds.shared
        if reset := self._service.initialize_iteration(generator):
            self.datapipe = reset(self.datapipe)
        generator._move_on()
        return seeds._replace(shared=self._ranked[0]._shared_seed if self._ranked else None)

    def next_origin(self) -> Origin:
        """What the finished epoch has left to the next."""
        epoch = self.epoch
        assert epoch is not None
        summaries = [Summary(self._carry.changes(), epoch.run.loaded_caches())]
        summaries += [] if epoch.workers is None else epoch.workers.summaries()
        return _origin(epoch.history_after(tuple(summary.loaded_caches for summary in summaries)), summaries)

    def report(self) -> None:
        if self.epoch is not None and self._recorder is not None:
            self._recorder.add(self.epoch.run.news())

    def _close(self) -> Pass | None:
        if self.epoch is None:
            return None
        if self.epoch.workers is not None:
            self.epoch.workers.interrupt()
        self.epoch.items = iter(())
        self.epoch.run.close()
        self.report()
        return self.epoch.run

    def settle(self) -> None:
        """End the epoch, and wait until the graph is fit for another."""
        if run := self._close():
            run.settle()

    def shutdown(self) -> None:
        self._close()
        call_each(filter(is_stock, pipes_of(self.datapipe)), "shutdown")


def _origin(history: tuple[PastEpoch, ...], summaries: list[Summary]) -> Origin:
    # Workers often hold equal values, and a pickle stores one object once.
    one: dict[bytes | None, bytes | None] = {}
    changes = ({path: one.setdefault(value, value) for path, value in each.changes.items()} for each in summaries)
    return Origin(history, tuple(changes))
