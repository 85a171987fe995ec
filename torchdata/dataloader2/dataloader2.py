"""The loader: its epochs, its iterator, and its state."""

import copy
import enum
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any, Generic

from torchdata.dataloader2 import _division
from torchdata.dataloader2._blueprint import Blueprint, check_depth
from torchdata.dataloader2._engine import Engine
from torchdata.dataloader2._lightning import FitLoop
from torchdata.dataloader2._resume import fitting, loading
from torchdata.dataloader2._resume import state as saved_state
from torchdata.dataloader2._resume.epoch import Epoch
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.records import (
    FINISHED,
    RUNNING,
    STARTED,
    Checkpoint,
    EpochSeeds,
    Layout,
    Origin,
    Position,
)
from torchdata.dataloader2._resume.state import (
    RANDOMNESS_STATE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    SERIALIZED_DATAPIPE_KEY_NAME,
)
from torchdata.dataloader2.adapter import Adapter
from torchdata.dataloader2.error import PauseIteration
from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.graph.serialization import Snapshot, unwrap
from torchdata.dataloader2.graph.utils import as_iterable
from torchdata.dataloader2.random.seed_generator import SeedGenerator, checked_seed
from torchdata.dataloader2.reading_service import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
)
from torchdata.dataloader2.reading_service.in_process import checked_count
from torchdata.dataloader2.reading_service.layout import default_service, layout_of
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.dataloader2.stats import Recorder, Stats
from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import is_initialized

__all__ = [
    "RANDOMNESS_STATE_KEY_NAME",
    "READING_SERVICE_STATE_KEY_NAME",
    "SERIALIZED_DATAPIPE_KEY_NAME",
    "DataLoader2",
    "DataLoader2Iterator",
]


class _Phase(enum.Enum):
    """Where a loader is in its life."""

    # No epoch is open: none has started, the last failed to, or a state has just been loaded.
    IDLE = enum.auto()
    # An epoch has started, and nothing has been asked of it.
    FRESH = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    # The epoch has run out, or has ended in an error.
    OVER = enum.auto()
    SHUT_DOWN = enum.auto()


_RUNNING = _Phase.RUNNING

# `os.getpid()`, which is a system call, and would take a tenth of the time of each small item.
_own_pid = os.getpid()


def _note_fork() -> None:
    global _own_pid
    _own_pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class DataLoader2Iterator(Iterator[T_co]):
    """Yields one epoch. Only a loader's newest iterator is valid."""

    def __init__(self, dataloader: "DataLoader2[T_co]", iterator_id: int) -> None:
        self.dataloader = dataloader
        self.iterator_id = iterator_id
        self.limit_counter: int | None = None
        self.limit_threshold: int | None = None

    def __next__(self) -> T_co:
        loader = self.dataloader
        if loader._fit_loop is not None and self.iterator_id == loader.valid_iterator_id:
            loader._catch_up_with(loader._fit_loop)
            if loader._fit_loop.wants_empty_epoch():
                raise StopIteration
        if self.iterator_id != loader.valid_iterator_id or loader._phase is not _RUNNING or loader._pid != _own_pid:
            loader._before_next(self.iterator_id)
        if self.limit_threshold == 0 and loader._phase is _RUNNING:
            loader._pause()
        if loader._phase is not _RUNNING:
            raise StopIteration
        epoch = loader._epoch
        assert epoch is not None
        if loader._fit_loop is not None:
            loader._fit_loop.before_next(loader._checkpoint)
        try:
            item = next(epoch.items) if loader._recorder is None else loader._recorder.next_of(epoch.items)
        except PauseIteration:
            raise StopIteration from None
        except StopIteration:
            if not loader._ran_out(epoch):
                raise
            return next(self)
        except BaseException as error:
            loader._failed(epoch, error)
            raise
        epoch.count += 1
        loader._has_yielded = True
        if self.limit_threshold is not None:
            self.limit_counter = (self.limit_counter or 0) + 1
            if self.limit_counter >= self.limit_threshold:
                self.limit_counter = 0
                loader._pause()
        return item

    def limit(self, num_batches: int | None) -> None:
        """Pause after every `num_batches` further items, until called with None. A paused iterator stops its loop."""
        if num_batches is not None and num_batches < 0:
            raise ValueError(f"`num_batches` must be 0 or more, or None for no limit, but got {num_batches}.")
        self.limit_counter, self.limit_threshold = 0, num_batches
        self.dataloader._limit(num_batches)

    def resume(self) -> None:
        """Go on after a pause, with the next item of the same epoch."""
        self.dataloader._resume()

    def __getattr__(self, name: str) -> Any:
        """Other attributes are those of the graph's iterator."""
        epoch = getattr(vars(self).get("dataloader"), "_epoch", None)
        if epoch is None:
            raise AttributeError(name)
        return getattr(epoch.items, name)


class DataLoader2(Generic[T_co]):
    """Runs its own copy of a graph of pipes, epoch after epoch.

    Args:
        datapipe: the graph. It may be None until `load_state_dict`.
        datapipe_adapter_fn: one or more adapters, applied in order to the copy.
        reading_service: where the graph runs; by default, in this process. The loader works on a copy.
        num_workers: in place of a service: so many worker processes, or with 0 this process. If there is a process
            group as the first epoch starts, the data is divided among its ranks too.
        allow_unsharded: whether workers or ranks may each read data that no sharding point divides among them.
        profile: whether to time the stages, for `stats`.
        save_graph: whether a state holds the pickled graph, with any credentials in it, for `from_state`.
    """

    # Until `__init__` has got far enough for there to be something to shut down.
    _phase = _Phase.SHUT_DOWN

    def __init__(
        self,
        datapipe: DataPipe | None,
        datapipe_adapter_fn: Iterable[Adapter] | Adapter | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        num_workers: int | None = None,
        allow_unsharded: bool = False,
        profile: bool = False,
        save_graph: bool = False,
    ) -> None:
        if num_workers is not None and reading_service is not None:
            raise ValueError("DataLoader2 takes `num_workers` or a `reading_service`, but not both. Leave one out.")
        adapters: Any = datapipe_adapter_fn
        self.datapipe_adapter_fns = adapters and list(adapters if isinstance(adapters, Iterable) else [adapters])
        self._num_workers = None if num_workers is None else checked_count("num_workers", num_workers)
        self._unused_service, self._allow_unsharded = Snapshot(reading_service), allow_unsharded
        self.reading_service_state: bytes | None = None
        self.valid_iterator_id: int | None = None
        self._recorder = Recorder() if profile else None
        # The user's seed, whether it has yet to take effect, and the generator that the next epoch goes on from.
        self._seed: int | None = None
        self._is_seed_pending, self._generator = True, SeedGenerator(0)
        self._engine: Engine | None = None
        self._epoch: Epoch | None = None
        self._has_yielded = False
        # What fixed the order when the epoch started.
        self._outline: Any = None
        # Whether someone relies on `len`, and has yet to be told that it is wrong.
        self._checks_length: bool | None = None
        # Set while Lightning trains from this loader.
        self._fit_loop: FitLoop | None = None
        # A loaded state, until its epoch starts; and the state as it was given, while this loader would write the same.
        self._loaded: Checkpoint | None = None
        self._loaded_from: dict[str, Any] | None = None
        self._fast_forward: bool | None = None
        self._pid = os.getpid()
        datapipe = as_iterable(unwrap(datapipe))
        check_depth(datapipe)
        if datapipe is not None and self.datapipe_adapter_fns:
            datapipe = Snapshot(datapipe).copy()
            for adapter in self.datapipe_adapter_fns:
                datapipe = adapter(datapipe)
        self._graph, self._has_own_graph = Blueprint(datapipe, save_graph), datapipe is not None
        _division.check_pairs(datapipe)
        self.datapipe: Any = self._graph.copy()
        self._choose_service()
        self._phase = _Phase.IDLE
        # At exit, `__del__` may come only after the modules that it needs have been torn down.
        weakref.finalize(self, _shut_down_if_alive, weakref.ref(self))

    def _service_for(self, graph: Blueprint) -> tuple[Any, str | None]:
        """A new service, and a warning if it has fewer workers than were asked for."""
        service = self._unused_service.copy() if self._num_workers is None else default_service(self._num_workers)
        return service, None if self._allow_unsharded else _division.limit_workers(graph.graph, service)

    def _choose_service(self) -> None:
        service, self._slow_because = self._service_for(self._graph)
        self.reading_service: Any = service
        self._had_process_group = is_initialized()
        self._graph.forget_length()

    def _notice_process_group(self) -> None:
        """With `num_workers`, the service depends on whether there is a process group as the first epoch starts."""
        if self._num_workers is None or self._engine is not None or self._had_process_group == is_initialized():
            return
        self._choose_service()
        if self._loaded is not None:
            seed = self._seed, self._is_seed_pending
            self._load_again()
            self._seed, self._is_seed_pending = seed

    @property
    def dataset(self) -> Any:
        """The graph as it was built, under the name that frameworks know from torch's DataLoader."""
        return self._graph.graph

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        """Start an epoch, unless nothing has been asked of the last one yet. Earlier iterators become invalid."""
        if self.datapipe is None:
            raise RuntimeError("Please provide datapipe to this DataLoader2, or call `load_state_dict` first.")
        if self._phase is _Phase.SHUT_DOWN:
            raise RuntimeError("Cannot iterate over this DataLoader2: it has already been shut down. Make a new one.")
        if self._phase is not _Phase.FRESH or self._pid != os.getpid():
            self._start_epoch()
        self._fit_loop = FitLoop.of(self, self._fit_loop)
        self.valid_iterator_id = 0 if self.valid_iterator_id is None else self.valid_iterator_id + 1
        return DataLoader2Iterator(self, self.valid_iterator_id)

    def _before_next(self, iterator_id: int) -> None:
        """Called for an iterator's `next` in any but the usual case."""
        if iterator_id == self.valid_iterator_id and self._phase is _Phase.IDLE and self._loaded is not None:
            self._start_epoch()
        if iterator_id != self.valid_iterator_id or self._epoch is None:
            raise RuntimeError(
                "This iterator has been invalidated, because its DataLoader2 has been shut down or another iterator "
                "has been created from it. A loader runs one epoch at a time; for two at once, make two loaders."
            )
        if self._pid != os.getpid() and self._epoch.is_tied_to_process:
            raise RuntimeError(
                f"This iterator belongs to process {self._pid}, and a fork cannot read its workers or threads. Call "
                f"`iter(loader)` in this process, or make the loader here."
            )
        if self._phase is _Phase.FRESH:
            self._phase = _RUNNING

    def _start_epoch(self) -> None:
        start = perf_counter()
        if self._phase is _Phase.PAUSED:
            self._resume()
        self._see_last_epoch_out()
        self._epoch, self._phase, self._pid = None, _Phase.IDLE, os.getpid()
        self._notice_process_group()
        engine = self._engine = self._engine or self._initialize()
        engine.datapipe, loaded, outline = self.datapipe, self._loaded, self._graph.outline()
        try:
            if engine.epoch is None:
                engine.peers.compare_states(loaded)
            if loaded is not None and loaded.is_under_way:
                epoch = engine.resume(loaded.seeds, loaded.position, self._fast_forward, loaded.peers)
                self._generator = epoch.generator
            if loaded is None or not loaded.is_under_way or loaded.is_left:
                epoch = engine.start(
                    self._next_seeds(), None if loaded is None or loaded.is_left else loaded.next_origin
                )
        finally:
            self.datapipe = engine.datapipe
        self._epoch, self._outline, self._generator, self._phase = epoch, outline, epoch.generator, _Phase.FRESH
        self._loaded = self._loaded_from = None
        self._graph.forget_length()
        if self._recorder is not None:
            self._recorder.wait_seconds += perf_counter() - start

    def _see_last_epoch_out(self) -> None:
        """A loop that stops after `len` items has left nothing out, and its workers have run to their end already."""
        epoch = self._epoch
        if epoch is None or self._phase is not _RUNNING or self._pid != os.getpid():
            return
        if epoch.is_waiting_on_workers and self._expected_length() == epoch.count:
            try:
                has_run_out = next(epoch.items, self) is self
            except Exception:
                return  # Nobody has asked for that item.
            if has_run_out and self._engine is not None:
                # The other ranks have been told that it has run out, and wait for the same next step.
                self._phase = _Phase.OVER
                self._engine.finish()
            elif epoch.is_whole:
                self._warn_of_length(epoch.count, "more")

    def _next_seeds(self) -> EpochSeeds:
        layout = layout_of(self.reading_service)
        if self._seed is None and layout.is_distributed and layout.ranks < layout.world_size:
            # Ranks of other groups work on the same batches. Some of them may have no loader to ask for a seed.
            self._seed = 0
        goes_on = self._seed is not None and not self._is_seed_pending
        if not goes_on:
            self._generator, self._is_seed_pending = SeedGenerator(self._seed), self._seed is None
        return EpochSeeds(self._generator._state(), self._seed is not None, goes_on)

    def _initialize(self) -> Engine:
        service = self.reading_service
        if not self._allow_unsharded:
            _division.check_ranks(self.datapipe, service)
        if self._slow_because is not None:
            warnings.warn(self._slow_because, stacklevel=4)
        if service is not None and self.reading_service_state is None:
            self.datapipe = service.initialize(self.datapipe)
        elif isinstance(service, CheckpointableReadingServiceInterface) and self.reading_service_state is not None:
            self.datapipe = service.restore(self.datapipe, self.reading_service_state)
        elif service is not None:
            raise TypeError(
                f"Cannot restore from non-checkpointable reading service {type(service).__name__}: the state is that "
                f"of a checkpointable one. Use the service that it was saved with."
            )
        peers = Peers(
            self._graph.graph, service, saved_state.position_as_data if self._graph.is_left_out else copy.copy
        )
        self._layout = layout_of(service)
        return Engine(self.datapipe, service, self._recorder, peers)

    def _ran_out(self, epoch: Epoch) -> bool:
        """End the epoch. True if another has begun in its place."""
        if self._phase is not _RUNNING or self._engine is None or epoch.is_finished:
            return False
        self._phase = _Phase.OVER
        self._engine.finish()
        if self.reading_service is not None:
            self.reading_service.finalize_iteration()
        if epoch.is_whole and (length := self._expected_length()) not in (None, epoch.count):
            self._warn_of_length(length, epoch.count)
        # The state was taken after the last item, before the loader could know. Lightning ends that epoch itself.
        if 0 < epoch.resumed_at == epoch.count and epoch.has_ended_everywhere and self._fit_loop is None:
            self._start_epoch()
            return True
        return False

    def _expected_length(self) -> int | None:
        with suppress(TypeError):
            return self._graph.length(self.reading_service) if self._checks_length else None
        return None

    def _warn_of_length(self, length: int | None, count: int | str) -> None:
        self._checks_length = False
        warnings.warn(
            f"`len(loader)` is {length}, but this epoch had {count} items, so whatever relies on it is "
            f"off. After the sharding point, `set_length(n)` counts the items of all of a rank's workers together, and "
            f"`header(n)` those of each. Correct the declared length, or remove it.",
            stacklevel=1,
        )

    def _failed(self, epoch: Epoch, error: BaseException) -> None:
        epoch.items, epoch.has_failed = iter(()), True
        epoch.run.failed(error)
        if epoch is self._epoch:
            self._phase = _Phase.OVER

    def seed(self, seed: int) -> None:
        """Fix the order of the next epoch and of all after it. The seed must be below 2**64."""
        seed = checked_seed(seed)
        # A script that seeds as it starts has, in the saved run, done so before the saved epoch.
        if self._loaded is None or not self._loaded.is_under_way or seed != self._seed:
            self._seed, self._is_seed_pending = seed, True
            self._loaded_from = None

    def __len__(self) -> int:
        """The number of items in a whole epoch, on this rank. A TypeError says why, if it cannot be known exactly."""
        self._notice_process_group()
        length = self._graph.length(self.reading_service)
        self._checks_length = self._checks_length is not False
        return length

    def __bool__(self) -> bool:
        return True

    def stats(self) -> Stats:
        """What all epochs so far have left over and blended; with `profile=True`, also where the time has gone."""
        stats, engine = Stats(left_over=0), self._engine
        if engine is not None:
            engine.report()
            stats["left_over"] = 0 if engine.peers.lockstep is None else engine.peers.lockstep.left_over
            if engine.epoch is not None:
                position = engine.epoch.position(engine.epoch.count, asks_ranks=False)
                stats.update(fitting.described_source(self._graph, position, self._layout))
        stats.update({} if self._recorder is None else self._recorder.stats())
        return stats

    def shutdown(self) -> None:
        """Stop all workers and threads. The state can still be taken, but no further epoch run."""
        if self._phase is _Phase.SHUT_DOWN or self._pid != os.getpid():
            return
        self._phase, self._epoch = _Phase.SHUT_DOWN, None
        # Each step runs even if one before it fails.
        with ExitStack() as steps:
            if self.reading_service is not None:
                steps.callback(self.reading_service.finalize)
                steps.callback(self.reading_service.finalize_iteration)
            if self._engine is not None:
                self._engine.shutdown()

    def __enter__(self) -> "DataLoader2[T_co]":
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        self.shutdown()

    def __del__(self) -> None:
        # Without this module's globals, which are gone if the loader has outlived them at exit.
        if self._phase.name != "SHUT_DOWN":
            self.shutdown()

    def state_dict(self) -> dict[str, Any]:
        """The seeds and the position after the last item yielded, and the graph if it is saved. Cheap at every step."""
        if self._fit_loop is not None and self._phase is not _Phase.SHUT_DOWN:
            self._catch_up_with(self._fit_loop)
        self._notice_process_group()
        if self._loaded_from is not None:
            return dict(self._loaded_from)
        checkpoint = self._loaded or self._checkpoint()
        if self._loaded is not None:
            checkpoint = checkpoint._replace(seed=self._seed, is_pending=self._is_seed_pending)
        if self._fit_loop is not None and self._loaded is None:
            checkpoint, has_left = self._fit_loop.as_trained(checkpoint)
            if has_left and checkpoint.status == RUNNING:
                checkpoint = self._left(checkpoint)
        return saved_state.write(checkpoint, self._graph.crc, self._graph.source[1] is not None)

    def _catch_up_with(self, fit_loop: FitLoop) -> None:
        """Load the state that Lightning's checkpoint has for this loader, if Lightning has not."""
        if (state := fit_loop.unloaded_state(self, self._has_yielded)) is not None:
            self.load_state_dict(state)

    def _left(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint from which the next epoch starts, although this one has not run out."""
        if self._engine is not None and self._engine.may_carry:
            # What this epoch leaves behind is found by going back to its position, and ending it there.
            return checkpoint._replace(is_left=True)
        origin = Origin(plans=checkpoint.position.plans)
        return checkpoint._replace(status=FINISHED, position=Position(), next_origin=origin, peers=())

    def _checkpoint(self) -> Checkpoint:
        service, engine = self.reading_service, self._engine
        is_checkpointable = isinstance(service, CheckpointableReadingServiceInterface) and not is_built_in(service)
        service_state = service.checkpoint() if is_checkpointable else None
        seeding = self._seed, self._is_seed_pending, self._generator._state()
        layout = layout_of(service) if engine is None else self._layout
        checkpoint = Checkpoint(self._graph.pickled(), service_state, *seeding, layout)
        if engine is None or (epoch := engine.epoch) is None:
            return checkpoint
        checkpoint = checkpoint._replace(seeds=epoch.seeds, position=Position(epoch.origin), peers=epoch.peers)
        if epoch.is_finished:
            # A rank that is not in step may have finished while others have not, and their states ask where it is.
            position = Position(
                epoch.origin, ranks=() if layout.is_in_step else epoch.position(epoch.count, False).ranks
            )
            return checkpoint._replace(status=FINISHED, position=position, next_origin=engine.next_origin())
        if not any(isinstance(each, CheckpointableReadingServiceInterface) for each in members(service)):
            checkpoint = checkpoint._replace(position=epoch.position(epoch.count))
        return checkpoint._replace(status=RUNNING if epoch.count else STARTED, outline=self._outline)

    def load_state_dict(
        self, state_dict: dict[str, Any], *, restart_epoch: bool = False, fast_forward: bool | None = None
    ) -> None:
        """Take over a state, so that the loader goes on with the next item. No item may have been taken from it yet.

        A loader that has a pipeline goes on with that one, and runs no code from the state. One that was made with
        None unpickles the state's pipeline, so give it only states that you trust.

        Args:
            restart_epoch: start the saved epoch again. This works with any pipeline, workers and ranks.
            fast_forward: True declares that your functions remember nothing from item to item, so that they need not
                run on the items before the position. With False they run on those even after a source that seeks.
        """
        if self._has_yielded:
            raise RuntimeError(
                "This DataLoader2's iterator has already been created and has yielded items, so it cannot load a "
                "state. Make a new loader."
            )
        own_graph = self._graph if self._has_own_graph else None
        graph, checkpoint, is_unchanged = loading.load(
            state_dict, own_graph, self._layout_for, restart_epoch, fast_forward
        )
        is_used, self._graph, self.datapipe = self._engine is not None, graph, graph.copy()
        if is_used:
            # An epoch has started, or has failed to.
            self.shutdown()
            self._engine, self._phase = None, _Phase.IDLE
        if is_used or graph is not own_graph or self._num_workers is not None:
            self._choose_service()
        self.reading_service_state, self._seed = checkpoint.service_state, checkpoint.seed
        self._is_seed_pending, self._generator = checkpoint.is_pending, SeedGenerator._from_state(checkpoint.generator)
        self._loaded, self._fast_forward = checkpoint, fast_forward
        self._loaded_from = dict(state_dict) if is_unchanged else None
        self._arguments_of_load = dict(state_dict), restart_epoch
        self._fit_loop = FitLoop.of(self, self._fit_loop)
        if self._fit_loop is not None:
            self._fit_loop.has_loaded(checkpoint.status == RUNNING and not checkpoint.is_left)

    def _layout_for(self, graph: Blueprint) -> Layout:
        return layout_of(self._service_for(graph)[0])

    def _load_again(self) -> None:
        state, restart_epoch = self._arguments_of_load
        self.load_state_dict(state, restart_epoch=restart_epoch, fast_forward=self._fast_forward)

    @classmethod
    def from_state(
        cls,
        state: dict[str, Any],
        reading_service: ReadingServiceInterface | None = None,
        *,
        restart_epoch: bool = False,
        fast_forward: bool | None = None,
        **options: Any,
    ) -> "DataLoader2[T_co]":
        """A new loader of the pipeline in `state`, which must have been saved with `save_graph=True`.

        That runs code from the state. `options`, such as `num_workers`, go to the loader; see also `load_state_dict`.
        """
        loader: DataLoader2[T_co] = DataLoader2(None, reading_service=reading_service, **options)
        loader.load_state_dict(state, restart_epoch=restart_epoch, fast_forward=fast_forward)
        return loader

    def _restore_checkpoint_beginning_of_epoch(self) -> None:
        """After `load_state_dict`, the same as having given it `restart_epoch=True`."""
        self._loaded, self._loaded_from = fitting.restarted(self._loaded or self._checkpoint()), None

    def _pause(self) -> None:
        if self._call_service("pause") and self._phase in (_Phase.FRESH, _RUNNING):
            self._phase = _Phase.PAUSED

    def _resume(self) -> None:
        if hasattr(self.reading_service, "_resume") and self._phase is not _Phase.PAUSED:
            warnings.warn("Resume is called when `DataLoader2` is not paused, and does nothing.", stacklevel=3)
        else:
            self._phase = _RUNNING if self._phase is _Phase.PAUSED else self._phase
            self._call_service("resume")

    def _limit(self, num_batches: int | None) -> None:
        self._call_service("limit", num_batches)

    def _call_service(self, action: str, *arguments: Any) -> bool:
        hook = getattr(self.reading_service, f"_{action}", None)
        if hook is None:
            warnings.warn(f"ReadingService doesn't support `{action}`. InProcessReadingService does.", stacklevel=4)
        elif edit := hook(*arguments):
            self.datapipe = edit(self.datapipe, *arguments)
        return hook is not None


def _shut_down_if_alive(reference: "weakref.ref[DataLoader2[Any]]") -> None:
    if (loader := reference()) is not None:
        loader.shutdown()
