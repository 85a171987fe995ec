"""The base of the stages that shuffle."""

import random
from typing import TypeVar

import torch
from torch.utils.data import IterDataPipe

from torchdata.datapipes._base import Stage, T_co

_Self = TypeVar("_Self", bound="Shuffling")


class Shuffling(Stage[T_co]):
    """A stage that is seeded and switched off as torch's `Shuffler` is, so that either loader can drive it."""

    input_name = "datapipe"
    # A loader may put a `reset` of its own on the pipe, to seed later passes.
    _run_state = ("reset",)

    def __init__(self, datapipe: IterDataPipe) -> None:
        self.datapipe = datapipe
        self._enabled = True
        self._seed: int | None = None
        self._rng = random.Random()

    def set_shuffle(self: _Self, shuffle: bool = True) -> _Self:
        """Turn shuffling on or off, and return the pipe."""
        self._enabled = shuffle
        return self

    def set_seed(self: _Self, seed: int) -> _Self:
        """Seed the next pass only, and return the pipe."""
        self._seed = seed
        return self

    def reset(self) -> None:
        """Start a pass with the pending seed, or with one draw from torch's global generator."""
        if self._enabled:
            seed, self._seed = self._seed, None
            self._rng.seed(int(torch.empty((), dtype=torch.int64).random_()) if seed is None else seed)
