"""The loader: its epochs, its iterator, and its state."""

import copy
import enum
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, Generic

from torchdata.dataloader2._blueprint import Blueprint
from torchdata.dataloader2._engine import Engine
from torchdata.dataloader2._lightning import FitLoop
from torchdata.dataloader2._resume import state as saved_state
from torchdata.dataloader2._resume.epoch import Epoch
from torchdata.dataloader2._resume.peers import Peers
from torchdata.dataloader2._resume.position import Position
from torchdata.dataloader2._resume.state import (
    RANDOMNESS_STATE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    SERIALIZED_DATAPIPE_KEY_NAME,
    Checkpoint,
    Seeding,
)
from torchdata.dataloader2.adapter import Adapter
from torchdata.dataloader2.error import PauseIteration
from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.graph.serialization import Snapshot, unwrap
from torchdata.dataloader2.graph.utils import as_iterable
from torchdata.dataloader2.random.seed_generator import checked_seed
from torchdata.dataloader2.reading_service import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
)
from torchdata.dataloader2.reading_service.layout import layout_of, place_of, ranked_members, warn_of_unsharded_ranks
from torchdata.dataloader2.reading_service.sequential import is_built_in, members
from torchdata.dataloader2.stats import Recorder, Stats
from torchdata.datapipes._base import T_co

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
        profile: whether to time the stages, for `stats`.
        save_graph: whether a state holds the pickled graph, which then replaces the graph of the loader that loads
            it. With False, a state holds only seeds and position, and is applied to the loader's own graph.
    """

    # Until `__init__` has got far enough for there to be something to shut down.
    _phase = _Phase.SHUT_DOWN

    def __init__(
        self,
        datapipe: DataPipe | None,
        datapipe_adapter_fn: Iterable[Adapter] | Adapter | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        profile: bool = False,
        save_graph: bool = True,
    ) -> None:
        adapters: Any = datapipe_adapter_fn
        self.datapipe_adapter_fns = adapters and list(adapters if isinstance(adapters, Iterable) else [adapters])
        self._unused_service = Snapshot(reading_service)
        self.reading_service: Any = self._unused_service.copy()
        self.reading_service_state: bytes | None = None
        self.valid_iterator_id: int | None = None
        self._recorder = Recorder() if profile else None
        self._seeding = Seeding()
        self._engine: Engine | None = None
        self._epoch: Epoch | None = None
        self._save_graph, self._has_yielded = save_graph, False
        # What fixed the order when the epoch started.
        self._outline: Any = None
        # Whether someone relies on `len`, and has yet to be told that it is wrong.
        self._checks_length: bool | None = None
        # Set while Lightning trains from this loader.
        self._fit_loop: FitLoop | None = None
        # A loaded state, until its epoch starts.
        self._loaded: Checkpoint | None = None
        self._loaded_from: dict[str, Any] | None = None
        self._fast_forward: bool | None = None
        self._pid = os.getpid()
        datapipe = as_iterable(unwrap(datapipe))
        if datapipe is not None and self.datapipe_adapter_fns:
            datapipe = Snapshot(datapipe).copy()
            for adapter in self.datapipe_adapter_fns:
                datapipe = adapter(datapipe)
        self._graph = Blueprint(datapipe, save_graph)
        self.datapipe: Any = self._graph.copy()
        self._phase = _Phase.IDLE
        # At exit, `__del__` may come only after the modules that it needs have been torn down.
        weakref.finalize(self, _shut_down_if_alive, weakref.ref(self))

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
        engine = self._engine = self._engine or self._initialize()
        engine.datapipe, loaded, outline = self.datapipe, self._loaded, self._graph.outline()
        try:
            if loaded is not None and loaded.is_under_way:
                epoch = engine.resume(loaded.seeds, loaded.position, self._fast_forward, loaded.peers)
                self._seeding.generator, self._seeding.run = epoch.generator, epoch.seeds.run
            if loaded is None or not loaded.is_under_way or loaded.is_left:
                origin = None if loaded is None or loaded.is_left else loaded.next_origin
                epoch = engine.start(self._seeding.next_epoch(), origin, self._seeding.is_legacy)
        finally:
            self.datapipe = engine.datapipe
        self._epoch, self._outline, self._phase = epoch, outline, _Phase.FRESH
        self._seeding.generator, self._seeding.run = epoch.generator, epoch.seeds.run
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
            else:
                self._warn_of_length(epoch.count, "more")

    def _initialize(self) -> Engine:
        service = self.reading_service
        warn_of_unsharded_ranks(self.datapipe, service, self._seeding.seed is not None)
        if service is not None and self.reading_service_state is None:
            self.datapipe = service.initialize(self.datapipe)
        elif isinstance(service, CheckpointableReadingServiceInterface) and self.reading_service_state is not None:
            self.datapipe = service.restore(self.datapipe, self.reading_service_state)
        elif service is not None:
            raise TypeError(
                f"Cannot restore from non-checkpointable reading service {type(service).__name__}: the state is that "
                f"of a checkpointable one. Use the service that it was saved with."
            )
        peers = Peers(self._graph.graph, service, copy.copy if self._save_graph else saved_state.as_data)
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
        epoch.items = iter(())
        epoch.run.failed(error)
        if epoch is self._epoch:
            self._phase = _Phase.OVER

    def seed(self, seed: int) -> None:
        """Fix the order of the next epoch and of all after it. The seed must be below 2**64."""
        seed = checked_seed(seed)
        # A script that seeds as it starts has, in the saved run, done so before the saved epoch.
        if self._loaded is None or not self._loaded.is_under_way or seed != self._seeding.seed:
            self._seeding.seed, self._seeding.is_pending = seed, True
            self._loaded_from = None

    def __len__(self) -> int:
        """The number of items in a whole epoch, on this rank. A TypeError says why, if it cannot be known exactly."""
        length = self._graph.length(self.reading_service)
        self._checks_length = self._checks_length is not False
        return length

    def __bool__(self) -> bool:
        return True

    def stats(self) -> Stats:
        """Where the time has gone in all epochs so far. Print it for a table."""
        if self._recorder is None:
            raise RuntimeError("`stats` needs a loader that was made with `profile=True`.")
        if self._engine is not None:
            self._engine.report()
        return self._recorder.stats()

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
        self.shutdown()

    def state_dict(self) -> dict[str, Any]:
        """The seeds and the position after the last item yielded, and the graph if it is saved. Cheap at every step."""
        if self._fit_loop is not None and self._phase is not _Phase.SHUT_DOWN:
            self._catch_up_with(self._fit_loop)
        if self._loaded_from is not None:
            return dict(self._loaded_from)
        checkpoint = self._loaded or self._checkpoint()
        if self._fit_loop is not None and self._loaded is None:
            checkpoint, has_left = self._fit_loop.as_trained(checkpoint)
            if has_left and checkpoint.status == saved_state.RUNNING:
                checkpoint = self._left(checkpoint)
        return saved_state.write(checkpoint, self._graph.crc, self._place(), self._graph.seeks)

    def _catch_up_with(self, fit_loop: FitLoop) -> None:
        """Load the state that Lightning's checkpoint has for this loader, if Lightning has not."""
        if (state := fit_loop.unloaded_state(self, self._has_yielded)) is not None:
            self.load_state_dict(state)

    def _left(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint from which the next epoch starts, although this one has not run out."""
        if self._engine is not None and self._engine.may_carry:
            # What this epoch leaves behind is found by going back to its position, and ending it there.
            return replace(checkpoint, is_left=True)
        return replace(checkpoint, status=saved_state.FINISHED, position=Position(), peers=())

    def _place(self) -> saved_state.Place:
        service = self.reading_service
        is_in_step = all(member._uneven != "keep" for member in ranked_members(service))
        return saved_state.Place(*layout_of(service), *place_of(service), is_in_step)

    def _checkpoint(self) -> Checkpoint:
        service = self.reading_service
        is_checkpointable = isinstance(service, CheckpointableReadingServiceInterface) and not is_built_in(service)
        service_state = service.checkpoint() if is_checkpointable else None
        checkpoint = Checkpoint(self._graph.pickled(), service_state, copy.copy(self._seeding))
        if self._engine is None or (epoch := self._engine.epoch) is None:
            return checkpoint
        checkpoint.seeds, checkpoint.position, checkpoint.peers = epoch.seeds, Position(epoch.origin), epoch.peers
        if epoch.is_finished:
            checkpoint.status, checkpoint.next_origin = saved_state.FINISHED, self._engine.next_origin()
            return checkpoint
        checkpoint.status = saved_state.RUNNING if epoch.count else saved_state.STARTED
        checkpoint.outline = self._outline
        if not any(isinstance(each, CheckpointableReadingServiceInterface) for each in members(service)):
            checkpoint.position = epoch.position(epoch.count)
        return checkpoint

    def load_state_dict(
        self, state_dict: dict[str, Any], *, restart_epoch: bool = False, fast_forward: bool | None = None
    ) -> None:
        """Take over a state, so that the loader goes on with the next item. No item may have been taken from it yet.

        Unless the loader was made with `save_graph=False`, a saved graph is unpickled and replaces the loader's own,
        so load only states that you trust. The adapters are not applied to it again.

        Args:
            restart_epoch: replay the saved epoch from its start. This works with any pipeline, workers and ranks.
            fast_forward: whether to leave out the graph's last maps for the items that are skipped. By default, they
                are left out where that is known to change nothing.
        """
        if self._has_yielded:
            raise RuntimeError(
                "This DataLoader2's iterator has already been created and has yielded items, so it cannot load a "
                "state. Make a new loader."
            )
        checkpoint = saved_state.load(state_dict, self._place(), restart_epoch)
        graph = self._graph.for_checkpoint(checkpoint)
        if not self._save_graph:
            checkpoint.position = saved_state.as_data(checkpoint.position, with_text=True)
            checkpoint.next_origin = saved_state.as_data(Position(checkpoint.next_origin), with_text=True).origin
        is_unchanged = checkpoint.is_own and not restart_epoch and checkpoint.datapipe == graph.pickled()
        if checkpoint.datapipe is not None and not self._save_graph:
            # They were packed for a state that may hold anything.
            checkpoint.peers = ()
        checkpoint.datapipe = graph.pickled()
        if self._engine is not None:
            # An epoch has started, or has failed to.
            self.shutdown()
            self._engine, self._phase, self.reading_service = None, _Phase.IDLE, self._unused_service.copy()
        self._graph, self.datapipe = graph, graph.copy()
        self.reading_service_state, self._seeding = checkpoint.service_state, checkpoint.seeding
        self._loaded, self._fast_forward = checkpoint, fast_forward
        self._loaded_from = dict(state_dict) if is_unchanged else None
        self._fit_loop = FitLoop.of(self, self._fit_loop)
        if self._fit_loop is not None:
            self._fit_loop.has_loaded(checkpoint.status == saved_state.RUNNING and not checkpoint.is_left)

    @classmethod
    def from_state(
        cls,
        state: dict[str, Any],
        reading_service: ReadingServiceInterface | None,
        *,
        restart_epoch: bool = False,
        fast_forward: bool | None = None,
    ) -> "DataLoader2[T_co]":
        """A new loader that has loaded `state`; see `load_state_dict`."""
        loader: DataLoader2[T_co] = DataLoader2(None, reading_service=reading_service)
        loader.load_state_dict(state, restart_epoch=restart_epoch, fast_forward=fast_forward)
        return loader

    def _restore_checkpoint_beginning_of_epoch(self) -> None:
        """After `load_state_dict`, the same as having given it `restart_epoch=True`."""
        self._loaded, self._loaded_from = (self._loaded or self._checkpoint()).restarted(), None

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
