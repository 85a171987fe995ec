"""What a loader must know when Lightning trains from it. Lightning is never imported; its loop is among the callers.

Lightning tells a loader none of these, and each would make a resumed run lose or repeat batches:

- It takes one batch ahead from a loader without a length, and it redoes a batch that an error has kept from training.
- It ends an epoch at `len` or `limit_train_batches`, before the loader has run out.
- After some checkpoints from an epoch's end it starts the next epoch, and after others it asks for the rest of the old.
- It saves the loader's state always, but loads it only if it was in mid-epoch and had not set the loader up before.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from torchdata.datapipes._callers import callers, is_named

_Checkpoint = TypeVar("_Checkpoint")

# For each loop, the number of steps that it had finished when it last asked one of its loaders for a batch.
_asked_at: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class _Progress(NamedTuple):
    """All that we read of Lightning's progress."""

    # The batches that it has trained on, over all epochs.
    steps: int
    # Whether it has taken the epoch's last batch.
    is_at_end: bool
    # Whether it has counted the epoch as done.
    is_between_epochs: bool
    # Whether it has resumed into an epoch that had begun, even one with no batch left.
    is_continuing: bool


def _progress(loop: Any) -> _Progress:
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.total
    current, total = batches.current, batches.total
    # Lightning counts the epoch as over after a checkpoint from the last `on_train_batch_end`. It knows such a
    # checkpoint by these counters, and no longer does once a step of the run has raised.
    has_moved_on = batches.is_last_batch and total.ready == total.processed == total.completed + 1
    return _Progress(
        total.processed,
        batches.is_last_batch or current.ready >= loop.max_batches,
        epochs.processed == epochs.started,
        loop.restarting and current.processed > 0 and not has_moved_on,
    )


class FitLoop:
    """One loader's view of the Lightning loop that trains from it."""

    def __init__(self, loop: Any) -> None:
        self._loop: Callable[[], Any] = weakref.ref(loop)
        # For a number of steps, the loader's checkpoint from before it read the batch that follows them.
        self._history: dict[int, Any] = {}
        self._takes_ahead = self._has_loaded = self._owes_empty_epoch = self._is_catching_up = False

    @classmethod
    def of(cls, loader: Any, known: "FitLoop | None") -> "FitLoop | None":
        """The running loop, if `loader` is one of its training loaders. That is `known`, if it is for that loop."""
        running = list(callers("pytorch_lightning", "lightning.pytorch"))
        loop = next((each for each in running if is_named(each, "_FitLoop")), None)
        if loop is None:
            return None
        if known is not None and known._loop() is loop:
            if not any(each is loop._combined_loader._iterator for each in running):
                known._history.clear()
            elif not _progress(loop).is_at_end:
                # Lightning is starting the shorter loader of a list again, within its own epoch.
                known._owes_empty_epoch = False
            return known
        try:
            if loop._combined_loader is None or not any(each is loader for each in loop._combined_loader.flattened):
                return None
            _progress(loop), loop._combined_loader_states_to_load, loop._data_fetcher, loop._combined_loader._iterator
            is_readable = True
        except AttributeError:
            is_readable = False
        # Releases without `is_resuming` miscount the steps of a resumed epoch, or start it twice.
        if loop.trainer.ckpt_path is not None and not (is_readable and hasattr(loop, "is_resuming")):
            raise RuntimeError(
                "DataLoader2 cannot resume under this release of Lightning without losing or repeating batches. Use a "
                "release from 2.5.3 to 2.6."
            )
        return cls(loop) if is_readable else None

    def has_loaded(self, is_mid_epoch: bool) -> None:
        """Note that the loader has loaded Lightning's checkpoint. Raises if Lightning would not go on from there."""
        loop = self._loop()
        combined, batches = loop._combined_loader, loop.epoch_loop.batch_progress
        is_continuing = _progress(loop).is_continuing
        if is_mid_epoch and self._is_catching_up and not is_continuing:
            raise RuntimeError(
                "This checkpoint is from the end of an epoch that was stopped early, and Lightning would skip the rest "
                "of that epoch. Give the Trainer `max_steps`, with which it finishes the epoch, or resume from a "
                "checkpoint of `ModelCheckpoint(every_n_train_steps=...)`."
            )
        is_cycled = combined._mode == "max_size_cycle" and len(combined.flattened) > 1
        if is_mid_epoch and is_cycled and not all(map(_has_length, combined.flattened)):
            raise RuntimeError(
                "Lightning does not save which loaders of a list have run out, so without their lengths it would not "
                "end the resumed epoch at the right batch. Give each a length with `set_length`, or return "
                '`CombinedLoader(loaders, "min_size")` or "max_size".'
            )
        if is_mid_epoch or not batches.current.processed:
            # After an error in an epoch's last batch, this flag would make Lightning go on to validation without it.
            batches.is_last_batch = False
        self._has_loaded, self._owes_empty_epoch = True, not is_mid_epoch

    def unloaded_state(self, loader: Any, has_yielded: bool) -> dict[str, Any] | None:
        """The loader's state, if Lightning has passed over it. The loader must load it."""
        loop = self._loop()
        if self._has_loaded or loop is None or not (states := loop._combined_loader_states_to_load):
            return None
        self._has_loaded = self._is_catching_up = True
        if loop.trainer.reload_dataloaders_every_n_epochs and not _progress(loop).is_continuing:
            return None  # The state is that of another epoch's loader, which may have had other data.
        if has_yielded:
            raise RuntimeError(
                "This DataLoader2 has yielded a batch before Lightning restored the checkpoint, so it cannot resume. "
                "Give `fit` a new loader. If it has no length, `trainer.estimated_stepping_batches` takes a batch too: "
                "use `trainer.max_steps` in its place, or give the pipe a length with `set_length`."
            )
        stateful = [
            id(each)
            for each in loop._combined_loader.flattened
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ]
        if len(stateful) != len(states):
            raise RuntimeError(
                f"The checkpoint has the states of {len(states)} training loaders, and this run has {len(stateful)}. "
                f"Return the loaders that it was saved with, or set `reload_dataloaders_every_n_epochs` to start "
                f"other loaders afresh."
            )
        return states[stateful.index(id(loader))]

    def wants_empty_epoch(self) -> bool:
        """Whether Lightning is asking for the rest of an epoch that had ended. The loader's next epoch must wait."""
        loop = self._loop()
        self._owes_empty_epoch = self._owes_empty_epoch and loop is not None and _progress(loop).is_continuing
        return self._owes_empty_epoch

    def before_next(self, checkpoint: Callable[[], Any]) -> None:
        """Remember the position before an item, in case Lightning saves before it has trained on that item."""
        if (loop := self._loop()) is None or (fetcher := loop._data_fetcher) is None:
            return
        steps = _asked_at[loop] = _progress(loop).steps
        self._takes_ahead = fetcher.length is None and getattr(fetcher, "prefetch_batches", 0) > 0
        self._history.pop(steps - 1, None)
        # One step may take several items from a loader, and it is the first that counts.
        if (step := steps + (self._takes_ahead and fetcher.fetched > 0)) not in self._history:
            # A graph that cannot be pickled is an error only if someone asks for a state.
            with suppress(TypeError):
                self._history[step] = checkpoint()

    def as_trained(self, now: _Checkpoint) -> tuple[_Checkpoint, bool]:
        """The checkpoint after the last batch that Lightning has trained on, and whether that ended its epoch."""
        if (loop := self._loop()) is None:
            return now, False
        progress = _progress(loop)
        if _asked_at.get(loop) == progress.steps:
            # Lightning has yet to train on the batch that it last asked for, unless there was none.
            has_ended = progress.is_between_epochs and not self._takes_ahead
        else:
            has_ended = progress.is_at_end
        return (now, True) if has_ended else (self._history.get(progress.steps, now), False)


def _has_length(loader: Any) -> bool:
    with suppress(TypeError):
        return len(loader) >= 0
    return False
