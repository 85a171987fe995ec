"""Lets transformers' Trainer train from a DataLoader2, and resume it. transformers is imported when training starts.

The Trainer works out its place in the data from its step count, which is wrong once the global batch size has changed.
Here the loader's state gives the place in the data, and `TrainerState.epoch` says how much training is left.
"""

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchdata.dataloader2.dataloader2 import DataLoader2

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# The name of the loader's state in a checkpoint's folder.
_STATE_FILE = "loader.pt"
_END = object()


class TrainerMixin(_Trainer):
    """Makes a transformers `Trainer` take a `DataLoader2` as `train_dataset`, and keep its state in each checkpoint.

    Put it first among the bases, as in `class MyTrainer(TrainerMixin, Trainer)`. A resumed run goes on with the next
    batch and finishes `num_train_epochs` or `max_steps`, also with another global batch size.
    """

    def get_train_dataloader(self) -> Any:
        """What the training loop iterates over: the loader's batches."""
        return self._feed if self.is_in_train else self.train_dataset

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        from transformers import TrainerCallback

        if not isinstance(self.train_dataset, DataLoader2):
            raise TypeError(
                f"TrainerMixin needs a DataLoader2 as `train_dataset`, but got {type(self.train_dataset).__name__}."
            )
        if not hasattr(super(), "_init_training_state"):
            raise RuntimeError("TrainerMixin does not know this release of transformers. Use one such as 5.27.")
        if self.get_sp_size() > 1:
            raise ValueError("TrainerMixin cannot tell which batches sequence parallelism has trained on. Turn it off.")
        self._feed = _Feed(self.train_dataset, self.args)
        if resume_from_checkpoint is not None:
            self._feed.resume(resume_from_checkpoint)
        callback = TrainerCallback()
        callback.on_step_end = self._feed.on_step_end  # type: ignore[method-assign, assignment]
        # It comes first because the other callbacks save, log and stop by what it sets.
        self.callback_handler.callbacks.insert(0, callback)
        try:
            return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **options)
        finally:
            self.callback_handler.callbacks.remove(callback)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """The Trainer's numbers of epochs and steps, corrected for what a resumed run has left."""
        epochs, steps_per_epoch, *others, batches_per_epoch, max_steps = super().set_initial_training_values(
            args, dataloader
        )
        epochs, max_steps = self._feed.plan(epochs, steps_per_epoch, batches_per_epoch, max_steps)
        return epochs, steps_per_epoch, *others, batches_per_epoch, max_steps

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *others: Any) -> tuple[int, int]:
        """The epoch to start with, and the number of batches to skip. The loader has skipped them already."""
        super()._init_training_state(max_steps, steps_per_epoch, epochs, *others)
        return epochs if self.state.global_step >= max_steps else self._feed.epoch, 0

    def _save_checkpoint(self, model: Any, trial: Any, *others: Any) -> None:
        # Not `on_save`, which a checkpoint from `enable_jit_checkpoint` does not call.
        if self.args.should_save:
            folder = os.path.join(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            os.makedirs(folder, exist_ok=True)
            torch.save(self._feed.trained_state, os.path.join(folder, _STATE_FILE))
        super()._save_checkpoint(model, trial, *others)


class _Feed:
    """Hands a loader's batches to one run of a Trainer, and keeps the loader's state as of the last optimizer step."""

    def __init__(self, loader: DataLoader2[Any], args: Any) -> None:
        self._loader, self._args = loader, args
        # The steps and the epochs, with a fraction, that were done before this run.
        self._start_step, self._start_epochs = 0, 0.0
        # The epoch that the Trainer is in, and the batches of it that it has taken, with those before it resumed.
        self.epoch = self._batches = 0
        self._has_started = self._is_at_end = False
        self.trained_state = self._taken_state = loader.state_dict()

    def resume(self, folder: str) -> None:
        from transformers import TrainerState

        saved = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
        self._start_step, self._start_epochs = saved.global_step, saved.epoch or 0.0
        if self._args.ignore_data_skip:
            self._start_epochs = math.floor(self._start_epochs)
        elif os.path.exists(path := os.path.join(folder, _STATE_FILE)):
            self.trained_state = torch.load(path, weights_only=True)
            self._loader.load_state_dict(self.trained_state)
        else:
            raise FileNotFoundError(
                f"{path} is missing, so the loader cannot go on where it was. To resume from a checkpoint that was "
                f"saved without TrainerMixin, and start the data again, pass `ignore_data_skip=True`."
            )

    def plan(self, epochs: int, steps_per_epoch: int, batches_per_epoch: int, max_steps: int) -> tuple[int, int]:
        """Take the numbers of a run that starts afresh, and return the epochs and steps that this run ends with."""
        self._steps_per_epoch, self._batches_per_epoch, self._whole_run = steps_per_epoch, batches_per_epoch, max_steps
        self.epoch = math.floor(self._start_epochs)
        self._batches = round((self._start_epochs - self.epoch) * batches_per_epoch)
        if self._args.max_steps < 0:
            return epochs, self._start_step + self._steps_left()
        if self._start_step:
            epochs = max(epochs, self.epoch + 1 + math.ceil((max_steps - self._start_step) / steps_per_epoch))
        return epochs, max_steps

    def _steps_left(self) -> int:
        """Until `num_train_epochs`. After a change of batch size, it is an estimate until the epoch runs out."""
        steps = min(self._batches // self._args.gradient_accumulation_steps, self._steps_per_epoch - 1)
        done = self.epoch * self._steps_per_epoch + (self._steps_per_epoch if self._is_at_end else steps)
        return max(self._whole_run - done, 0)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._has_started:
            self.epoch, self._batches = self.epoch + 1, 0
        self._has_started = True
        batches = iter(self._loader)
        following, taken = next(batches, _END), 0
        while (batch := following) is not _END:
            state = self._loader.state_dict()
            # Only by reading one batch ahead can a checkpoint say that the epoch is over.
            following, taken = next(batches, _END), taken + 1
            self._batches, self._is_at_end = self._batches + 1, following is _END
            self._taken_state = self._loader.state_dict() if self._is_at_end else state
            if taken == self._batches_per_epoch and not self._is_at_end and self._has_length():
                raise ValueError(
                    f"`len(loader)` is {taken}, but the loader has more batches, which the Trainer would drop. Correct "
                    f"the declared length, or remove it and set `max_steps`."
                )
            yield batch

    def _has_length(self) -> bool:
        from transformers.trainer_utils import has_length

        return has_length(self._loader)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The Trainer has now trained on all the batches that it has taken."""
        self.trained_state = self._taken_state
        done = 1 if self._is_at_end else min(self._batches, self._batches_per_epoch - 0.5) / self._batches_per_epoch
        state.epoch = float(self.epoch + done)
        control.should_epoch_stop |= self._is_at_end
        if args.max_steps < 0:
            state.max_steps = state.global_step + self._steps_left()
