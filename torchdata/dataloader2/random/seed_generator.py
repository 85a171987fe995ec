"""Two streams of seeds: one that all workers share, and one for each."""

import operator

import torch

from torchdata.dataloader2.random.philox import Stream

SeedState = tuple[int, int, int, int]


def checked_seed(seed: int) -> int:
    if operator.index(seed) >= 2**64:
        raise ValueError(f"Expected an uint64 seed (below 2**64), but got {seed}.")
    return int(seed)


class SeedGenerator:
    """Gives seeds that are equal in all workers and ranks, and seeds that differ between them.

    Without `seed`, it takes one draw from torch's global generator.
    """

    _is_spent = False

    def __init__(self, seed: int | None = None, _rngs: tuple[Stream, Stream] | None = None) -> None:
        if _rngs is None:
            self.seed(seed)
        elif seed is None:
            self._shared, self._own = _rngs
        else:
            raise ValueError("SeedGenerator takes `seed` or `_rngs`, not both.")

    def seed(self, seed: int | None = None) -> None:
        """Start both streams anew."""
        if seed is None:
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        seed = checked_seed(seed)
        self._shared, self._own, self._is_spent = Stream(seed), Stream(seed), False

    def generate_shared_seed(self) -> int:
        """The next seed of the stream that `spawn` leaves as it is."""
        return self._shared.draw()

    def generate_seed(self) -> int:
        """The next seed of the stream that `spawn` makes different for each worker."""
        return self._own.draw()

    def spawn(self, worker_id: int, inplace: bool = False) -> "SeedGenerator":
        """The generator of one worker or rank. Neither of this generator's streams advances."""
        if worker_id < 0:
            raise ValueError(f"Expected `worker_id` to be 0 or more, but got {worker_id}.")
        child = self if inplace else self._from_state(self._state())
        child._own = self._own.derive(worker_id)
        return child

    def _of_pass(self, number: int) -> "SeedGenerator":
        """The generator for a later pass of the same epoch."""
        return SeedGenerator(_rngs=(self._shared.derive(number), self._own.derive(number))) if number else self

    def _move_on(self) -> None:
        """If workers have drawn from copies of these streams, go on to new ones, or the next epoch would repeat."""
        if self._is_spent:
            self._shared, self._own, self._is_spent = Stream(self._shared.draw()), Stream(self._own.draw()), False

    def _state(self) -> SeedState:
        return self._shared.key, self._shared.drawn, self._own.key, self._own.drawn

    @classmethod
    def _from_state(cls, state: SeedState) -> "SeedGenerator":
        return cls(_rngs=(Stream(*state[:2]), Stream(*state[2:])))

    def __getstate__(self) -> SeedState:
        return self._state()

    def __setstate__(self, state: SeedState) -> None:
        self._shared, self._own = Stream(*state[:2]), Stream(*state[2:])
