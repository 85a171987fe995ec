"""Starts and ends epochs in the main process, over whatever a reading service has made of the graph."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import MapDataPipe

from torchdata.dataloader2._resume import replay
from torchdata.dataloader2._resume.carry import Carry
from torchdata.dataloader2._resume.position import EpochSeeds, Origin, PastEpoch, Position
from torchdata.dataloader2._run import profile
from torchdata.dataloader2._run.passes import Pass, call_each
from torchdata.dataloader2._workers.source import WorkerSource
from torchdata.dataloader2.graph.settings import fill_in_seeds, set_graph_random_seed
from torchdata.dataloader2.graph.utils import is_pipe, pipes_of
from torchdata.dataloader2.random import SeedGenerator, global_state
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.dataloader2.reading_service import DistributedReadingService
from torchdata.dataloader2.reading_service.layout import hooks_of, is_built_in, members
from torchdata.dataloader2.stats import Recorder
from torchdata.datapipes.iter import MapToIterConverter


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
        self.first_caches = 0

    @property
    def is_remote(self) -> bool:
        """Whether the items come straight from the workers, which can then do a replay among themselves."""
        return self.workers is not None and self.run.source is self.workers and not self.run.stages

    def position(self) -> Position:
        if self.is_finished or not self.count:
            return Position(self.origin)
        if self.workers is not None and self.is_remote:
            return Position(self.origin, self.count, workers=tuple(self.workers.progress(self.count)))
        return Position(self.origin, self.count, *replay.progress_in_main(self.run, self.count, self.first_globals))

    def history_after(self, loaded_caches: int) -> tuple[PastEpoch, ...]:
        """The epochs that formed the graph, given how many memory caches were loaded once this one was over."""
        if loaded_caches > self.first_caches:
            # One more than there are makes the graph run to its end.
            return (*self.origin.history, PastEpoch(self.seeds, self.count + self.is_finished, self.first_globals))
        return (*self.origin.history, PastEpoch(self.seeds, 0, {})) if self.grew else self.origin.history


class Engine:
    def __init__(self, datapipe: Any, service: Any, recorder: Recorder | None) -> None:
        self.datapipe = datapipe
        self._service, self._recorder = service, recorder
        self._ranked = [member for member in members(service) if isinstance(member, DistributedReadingService)]
        self._carry = Carry(datapipe, hooks_of(service).values())
        self.epoch: Epoch | None = None

    def start(self, seeds: EpochSeeds, saved: Position | None = None, fast_forward: bool | None = None) -> Epoch:
        """Start an epoch: at its first item, or where `saved` says."""
        if saved is None or not (saved.origin or saved.items):
            epoch = self._open(seeds)
            epoch.run.open()
        else:
            callers = global_state.capture()
            try:
                epoch = self._resume(seeds, saved, fast_forward, callers)
            except BaseException:
                global_state.restore(callers)
                raise
        epoch.items = epoch.run.finish()
        return epoch

    def _resume(self, seeds: EpochSeeds, saved: Position, fast_forward: bool | None, callers: GlobalState) -> Epoch:
        for past in saved.origin.history:
            global_state.restore(past.first_globals)
            run = self._open(past.seeds).run
            run.open()
            deque(itertools.islice(run.body, past.items), maxlen=0)
        if fast_forward is None and (saved.origin.history or not is_built_in(self._service)):
            # A shortcut may fail, and then the epoch is started twice, which these must not see.
            fast_forward = False
        datapipe = self.datapipe
        while True:
            global_state.restore(callers | saved.first_globals)
            try:
                epoch = self._open(seeds, saved, fast_forward)
                replay.replay_in_main(epoch.run, saved.main, fast_forward, epoch.first_globals, callers)
            except replay.ShortcutFailed:
                self.datapipe, fast_forward = datapipe, False
            else:
                epoch.count = epoch.resumed_at = saved.items
                return epoch

    def _open(self, seeds: EpochSeeds, saved: Position | None = None, fast_forward: bool | None = None) -> Epoch:
        self.settle()
        last, self.epoch = self.epoch, None
        changes = saved.origin.changes if saved else ()
        if saved is not None:
            self._carry.restore(changes[0] if changes else {})
        own_changes, first_globals, old = self._carry.changes(), global_state.capture(), self.datapipe
        generator = SeedGenerator._from_state(seeds.generator)
        seeds = self._seed(generator, seeds)
        output = MapToIterConverter(self.datapipe) if isinstance(self.datapipe, MapDataPipe) else self.datapipe
        run = Pass(output, None if self._recorder is None else profile.MAIN)
        workers = next((pipe for pipe in run.pipes if type(pipe) is WorkerSource), None)
        if workers is not None:
            report = None if self._recorder is None else self._recorder.add
            workers.begin(report, changes[1:], saved.workers if saved else (), fast_forward)
        started = [] if workers is None else workers.started
        epoch = self.epoch = Epoch(seeds, generator, run, workers)
        epoch.first_globals = first_globals
        epoch.grew = self.datapipe is not old or any(child.grew for child in started)
        epoch.first_caches = run.loaded_caches() + sum(child.before.loaded_caches for child in started)
        history = saved.origin.history if saved else last.history_after(epoch.first_caches) if last else ()
        epoch.origin = Origin(history, (own_changes, *(child.before.changes for child in started)))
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
        return seeds._replace(shared=self._ranked[0]._shared_seed if self._ranked else None)

    def next_origin(self) -> Origin:
        """What the finished epoch has left to the next."""
        epoch = self.epoch
        assert epoch is not None
        children = [] if epoch.workers is None else epoch.workers.summaries()
        loaded = epoch.run.loaded_caches() + sum(child.loaded_caches for child in children)
        return Origin(epoch.history_after(loaded), (self._carry.changes(), *(child.changes for child in children)))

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
        call_each(pipes_of(self.datapipe), "shutdown")
