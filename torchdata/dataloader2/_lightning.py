"""What a loader must know when Lightning trains from it. Lightning is never imported; its loop is among the callers.

Lightning tells a loader none of these, and each would make a resumed run lose or repeat batches:

- It takes one batch ahead from a loader without a length, and it redoes a batch whose step has raised.
- It ends an epoch at `len` or `limit_train_batches`, before the loader has run out.
- After some checkpoints from an epoch's end it starts the next epoch, and after others it asks for the rest of the old.
- It saves the loader's state always, but loads it only if it was in mid-epoch and had not set the loader up before.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torchdata.dataloader2._resume.state import Checkpoint
from torchdata.datapipes._callers import callers, is_named


class _Progress(NamedTuple):
    """All that we read of Lightning's progress through the epoch."""

    # Whether it has taken a batch whose step has yet to end.
    is_in_step: bool
    # Whether it has taken its last batch.
    is_at_end: bool
    # Whether it has resumed into an epoch that had begun, even one with no batch left.
    is_continuing: bool


def _progress(loop: Any) -> _Progress:
    batches = loop.epoch_loop.batch_progress
    current = batches.current
    # After a checkpoint from the last `on_train_batch_end`, Lightning counts the epoch as over.
    has_moved_on = batches.is_last_batch and current.completed == current.processed - 1
    return _Progress(
        current.ready > current.processed,
        batches.is_last_batch or current.ready >= loop.max_batches,
        loop.restarting and current.processed > 0 and not has_moved_on,
    )


class FitLoop:
    """One loader's view of the Lightning loop that trains from it."""

    def __init__(self, loop: Any) -> None:
        self._loop = weakref.ref(loop)
        # The checkpoints from before the loader's last calls of `next`.
        self._history: deque[Checkpoint] = deque(maxlen=2)
        self._takes_ahead = self._has_loaded = self._owes_empty_epoch = False

    @classmethod
    def of(cls, loader: Any, known: "FitLoop | None") -> "FitLoop | None":
        """The running loop, if `loader` is one of its training loaders. That is `known`, if it is for that loop."""
        loops = (each for each in callers("pytorch_lightning", "lightning.pytorch") if is_named(each, "_FitLoop"))
        if (loop := next(loops, None)) is None:
            return None
        if known is not None and known._loop() is loop:
            known._history.clear()
            return known
        try:
            if loop._combined_loader is None or not any(each is loader for each in loop._combined_loader.flattened):
                return None
            _progress(loop), loop._combined_loader_states_to_load, loop._data_fetcher
        except AttributeError:
            loop = None
        # Releases without `is_resuming` miscount the steps of a resumed epoch, or start it twice.
        if not hasattr(loop, "is_resuming"):
            warnings.warn(
                "DataLoader2 does not know this release of Lightning, so a resumed run may lose or repeat batches. Use "
                "a release from 2.5.3 to 2.6.",
                stacklevel=1,
            )
        return None if loop is None else cls(loop)

    def has_loaded(self, is_mid_epoch: bool) -> None:
        """Note that the loader has loaded Lightning's checkpoint."""
        self._has_loaded, self._owes_empty_epoch = True, not is_mid_epoch

    def unloaded_state(self, loader: Any, has_yielded: bool) -> tuple[dict[str, Any], bool] | None:
        """The loader's state, if Lightning has passed over it, and whether Lightning goes on with the next epoch."""
        loop = self._loop()
        if self._has_loaded or loop is None or not (states := loop._combined_loader_states_to_load):
            return None
        self._has_loaded, progress = True, _progress(loop)
        if loop.trainer.reload_dataloaders_every_n_epochs and not progress.is_continuing:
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
            warnings.warn(
                f"The checkpoint has the states of {len(states)} training loaders, and this run has {len(stateful)}, "
                f"so this DataLoader2 starts from its first epoch.",
                stacklevel=1,
            )
            return None
        return states[stateful.index(id(loader))], not progress.is_continuing

    def wants_empty_epoch(self) -> bool:
        """Whether Lightning is asking for the rest of an epoch that had ended. The loader's next epoch must wait."""
        is_owed, self._owes_empty_epoch, loop = self._owes_empty_epoch, False, self._loop()
        return is_owed and loop is not None and _progress(loop).is_continuing

    def before_next(self, checkpoint: Callable[[], Checkpoint]) -> None:
        """Remember the position before an item, in case Lightning saves before it has trained on that item."""
        if fetcher := getattr(self._loop(), "_data_fetcher", None):
            self._takes_ahead = fetcher.length is None and getattr(fetcher, "prefetch_batches", 0) > 0
        # A graph that cannot be pickled is an error only if someone asks for a state.
        with suppress(TypeError):
            self._history.append(checkpoint())

    def as_trained(self, now: Checkpoint) -> tuple[Checkpoint, bool]:
        """The checkpoint after the last batch that Lightning has trained on, and whether that ended its epoch."""
        if (loop := self._loop()) is None:
            return now, False
        progress = _progress(loop)
        if progress.is_at_end and not progress.is_in_step:
            return now, True
        behind = min(self._takes_ahead + progress.is_in_step, len(self._history))
        return self._history[-behind] if behind else now, False
