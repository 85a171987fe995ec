"""The loader: its epochs, its iterator, and its state."""

import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from time import perf_counter
from typing import Any, Generic

from torchdata.dataloader2._blueprint import Blueprint
from torchdata.dataloader2._engine import Engine, Epoch
from torchdata.dataloader2._resume import state as saved_state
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
from torchdata.dataloader2.linter import _warn_of_mistakes
from torchdata.dataloader2.random.seed_generator import checked_seed
from torchdata.dataloader2.reading_service import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
)
from torchdata.dataloader2.reading_service.layout import layout_of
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


class DataLoader2Iterator(Iterator[T_co]):
    """Yields one epoch. Only a loader's newest iterator is valid."""

    def __init__(self, dataloader: "DataLoader2[T_co]", iterator_id: int) -> None:
        self.dataloader = dataloader
        self.iterator_id = iterator_id
        self.limit_counter: int | None = None
        self.limit_threshold: int | None = None

    def __next__(self) -> T_co:
        loader = self.dataloader
        epoch = loader._epoch
        if self.iterator_id != loader.valid_iterator_id or epoch is None:
            raise RuntimeError(
                "This iterator has been invalidated, because its DataLoader2 has been shut down or another iterator "
                "has been created from it. A loader runs one epoch at a time; for two at once, make two loaders."
            )
        loader._is_touched = True
        if self.limit_threshold == 0 and not loader._is_paused:
            loader._pause()
        if loader._is_paused:
            raise StopIteration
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
    """

    # Until `__init__` has got far enough for there to be something to shut down.
    _is_shut_down = True

    def __init__(
        self,
        datapipe: DataPipe | None,
        datapipe_adapter_fn: Iterable[Adapter] | Adapter | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        profile: bool = False,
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
        self._is_touched = self._is_paused = self._is_over = False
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
        self._graph = Blueprint(datapipe)
        _warn_of_mistakes(datapipe)
        self.datapipe: Any = self._graph.copy()
        self._is_shut_down = False
        # At exit, `__del__` may come only after the modules that it needs have been torn down.
        weakref.finalize(self, _shut_down_if_alive, weakref.ref(self))

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        """Start an epoch, unless nothing has been asked of the last one yet. Earlier iterators become invalid."""
        if self.datapipe is None:
            raise RuntimeError("Please provide datapipe to this DataLoader2, or call `load_state_dict` first.")
        if self._is_shut_down:
            raise RuntimeError("Cannot iterate over this DataLoader2: it has already been shut down. Make a new one.")
        if self._epoch is None or self._is_touched:
            self._start_epoch()
        self.valid_iterator_id = 0 if self.valid_iterator_id is None else self.valid_iterator_id + 1
        return DataLoader2Iterator(self, self.valid_iterator_id)

    def _start_epoch(self) -> None:
        start = perf_counter()
        if self._is_paused:
            self._resume()
        self._epoch, self._pid = None, os.getpid()
        engine = self._engine = self._engine or self._initialize()
        engine.datapipe, loaded = self.datapipe, self._loaded
        try:
            if loaded is not None and loaded.is_under_way:
                epoch = engine.start(loaded.seeds, loaded.position, self._fast_forward)
            else:
                epoch = engine.start(self._seeding.next_epoch(), Position(loaded.next_origin) if loaded else None)
        finally:
            self.datapipe = engine.datapipe
        self._epoch, self._seeding.generator = epoch, epoch.generator
        self._loaded = self._loaded_from = None
        self._is_touched = self._is_over = False
        self._graph.forget_sizes()
        if self._recorder is not None:
            self._recorder.wait_seconds += perf_counter() - start

    def _initialize(self) -> Engine:
        service = self.reading_service
        if service is not None and self.reading_service_state is None:
            self.datapipe = service.initialize(self.datapipe)
        elif isinstance(service, CheckpointableReadingServiceInterface) and self.reading_service_state is not None:
            self.datapipe = service.restore(self.datapipe, self.reading_service_state)
        elif service is not None:
            raise TypeError(
                f"Cannot restore from non-checkpointable reading service {type(service).__name__}: the state is that "
                f"of a checkpointable one. Use the service that it was saved with."
            )
        return Engine(self.datapipe, service, self._recorder)

    def _ran_out(self, epoch: Epoch) -> bool:
        """End the epoch. True if another has begun in its place."""
        if self._is_over or self._engine is None:
            return False
        self._is_over = epoch.is_finished = True
        self._engine.settle()
        if self.reading_service is not None:
            self.reading_service.finalize_iteration()
        # The state was taken after the last item, before the loader could know.
        if 0 < epoch.resumed_at == epoch.count:
            self._start_epoch()
            return True
        return False

    def _failed(self, epoch: Epoch, error: BaseException) -> None:
        epoch.items = iter(())
        epoch.run.failed(error)
        if epoch is self._epoch:
            self._is_over = True

    def seed(self, seed: int) -> None:
        """Fix the order of the next epoch and of all after it. The seed must be below 2**64."""
        seed = checked_seed(seed)
        # A script that seeds as it starts has, in the saved run, done so before the saved epoch.
        if self._loaded is None or not self._loaded.is_under_way or seed != self._seeding.seed:
            self._seeding.seed, self._seeding.is_pending = seed, True
            self._loaded_from = None

    def __len__(self) -> int:
        """The number of items in a whole epoch, on this rank. A TypeError says why, if it cannot be known exactly."""
        return self._graph.length(self.reading_service)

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
        if self._is_shut_down or self._pid != os.getpid():
            return
        self._is_shut_down, self._epoch = True, None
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
        """The graph, the seeds and the position after the last item yielded, as plain data. Cheap at every step."""
        if self._loaded_from is not None:
            return dict(self._loaded_from)
        checkpoint = self._loaded or self._checkpoint()
        return saved_state.write(checkpoint, self._graph.crc, layout_of(self.reading_service))

    def _checkpoint(self) -> Checkpoint:
        service = self.reading_service
        is_checkpointable = isinstance(service, CheckpointableReadingServiceInterface) and not is_built_in(service)
        checkpoint = Checkpoint(
            self._graph.pickled(), service.checkpoint() if is_checkpointable else None, self._seeding
        )
        if self._engine is None or (epoch := self._engine.epoch) is None:
            return checkpoint
        checkpoint.seeds = epoch.seeds
        if epoch.is_finished:
            checkpoint.status, checkpoint.next_origin = saved_state.FINISHED, self._engine.next_origin()
        elif epoch.count:
            checkpoint.status, checkpoint.sizes = saved_state.RUNNING, self._graph.sizes()
        else:
            checkpoint.status = saved_state.STARTED
        owns_position = any(isinstance(each, CheckpointableReadingServiceInterface) for each in members(service))
        checkpoint.position = Position(epoch.origin) if owns_position else epoch.position()
        return checkpoint

    def load_state_dict(
        self, state_dict: dict[str, Any], *, restart_epoch: bool = False, fast_forward: bool | None = None
    ) -> None:
        """Take over the graph and position of a state, so that the next `iter` goes on with the next item.

        The graph is unpickled, so load only states that you trust. The adapters are not applied again.

        Args:
            restart_epoch: replay the saved epoch from its start. This works with any number of workers and ranks.
            fast_forward: whether to leave out the graph's last maps for the items that are skipped. By default, they
                are left out where that is known to change nothing.
        """
        if self.valid_iterator_id is not None:
            raise RuntimeError(
                "This DataLoader2's iterator has already been created, so it cannot load a state. Make a new loader."
            )
        checkpoint = saved_state.load(state_dict, layout_of(self.reading_service), restart_epoch)
        graph = Blueprint.load(checkpoint.datapipe)
        graph.check_sizes(checkpoint.sizes)
        if self._engine is not None:
            # An earlier state has failed to resume.
            self.shutdown()
            self._engine, self._is_shut_down, self.reading_service = None, False, self._unused_service.copy()
        self._graph, self.datapipe = graph, graph.copy()
        self.reading_service_state, self._seeding = checkpoint.service_state, checkpoint.seeding
        self._loaded, self._fast_forward = checkpoint, fast_forward
        self._loaded_from = None if restart_epoch else dict(state_dict)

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
        self._is_paused = self._call_service("pause")

    def _resume(self) -> None:
        if hasattr(self.reading_service, "_resume") and not self._is_paused:
            warnings.warn("Resume is called when `DataLoader2` is not paused, and does nothing.", stacklevel=3)
        else:
            self._is_paused = False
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
