"""Seeds the shuffles that run more than once in an epoch, as under `cycle`.

A shuffle's seed lasts one pass. Left alone, it then draws from torch's global generator, so that dropout or an
augmentation would change which samples come. Here it draws from a copy of that generator as the epoch found it.
A shuffle before a sharding point must stay the same in all workers, so it derives each seed from its last.

That is the mode "shared". A stored epoch may name the mode "copy", without the last rule, or "global", with neither.
"""

from functools import partial
from typing import Any

import torch

from torchdata.datapipes._hashing import derived_seed
from torchdata.datapipes._traits import is_stock
from torchdata.datapipes.utils.topology import shares_of


def _draw(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _is_shuffle(pipe: Any) -> bool:
    """Whether `reset` is that of torch's shuffle or one of ours, which draws a seed if the pipe has none."""
    if "_seed" not in vars(pipe) or not vars(pipe).get("_enabled"):
        return False
    return is_stock(next(cls for cls in type(pipe).__mro__ if "reset" in vars(cls)))


class SeedStream:
    """Where the last epoch's draws ended. It declares its state, so that a checkpoint carries it."""

    def __init__(self) -> None:
        self.state: bytes | None = None

    def state_dict(self) -> bytes | None:
        return self.state

    def load_state_dict(self, state: bytes | None) -> None:
        self.state = state


class LaterPasses:
    """Takes over the shuffles' `reset` for one epoch. The draws go on from `carried`, if it has a state."""

    @classmethod
    def of(cls, run: Any, carried: SeedStream, mode: str) -> "LaterPasses | None":
        """For the shuffles of a `Pass` that may run more than once, if it has any."""
        once = {id(pipe) for pipe, _ in run.chain.steps} | run.contained
        shuffles = [pipe for pipe in run.pipes if id(pipe) not in once and _is_shuffle(pipe)]
        shared: set[int] = set()
        for pipe in reversed(run.pipes) if shuffles and mode == "shared" else ():
            if (
                id(pipe) in shared
                or shares_of(pipe) > 1
                or (hasattr(type(pipe), "apply_sharding") and not is_stock(pipe))
            ):
                shared.update(map(id, run.inputs[id(pipe)]))
        return cls(shuffles, carried, shared) if shuffles and mode != "global" else None

    def __init__(self, shuffles: list[Any], carried: SeedStream, shared: set[int]) -> None:
        # The last seed of each shuffle that comes before a sharding point, by its id.
        self._shared = {id(pipe): pipe._seed for pipe in shuffles if id(pipe) in shared and pipe._seed is not None}
        self._shuffles, self._carried = shuffles, carried
        self._stream = torch.Generator()
        # The state that the global generator is in for as long as nothing else draws from it.
        self._untouched = torch.get_rng_state()
        first = carried.state and torch.frombuffer(bytearray(carried.state), dtype=torch.uint8)
        self._first = first if isinstance(first, torch.Tensor) else self._untouched
        self._is_copy = torch.equal(self._first, self._untouched)
        self._stream.set_state(self._first)
        self._has_run: set[int] = set()
        for pipe in shuffles:
            # torch looks `reset` up on the instance.
            hook = vars(pipe)["reset"] = partial(self._reset, pipe)
            vars(hook)["sharers"] = len(shuffles)

    def _reset(self, pipe: Any) -> None:
        if pipe._seed is None and id(pipe) in self._shared:
            pipe._seed = self._shared[id(pipe)] = derived_seed(self._shared[id(pipe)])
        elif pipe._seed is None and pipe._enabled:
            pipe._seed = _draw(self._stream)
            if id(pipe) not in self._has_run:
                # A first pass that nobody has seeded takes its one draw, as it does outside a loader.
                is_untouched = torch.equal(torch.get_rng_state(), self._untouched)
                _draw(torch.default_generator)
                self._untouched = torch.get_rng_state() if is_untouched else self._untouched
        self._has_run.add(id(pipe))
        type(pipe).reset(pipe)

    def close(self) -> None:
        shuffles, self._shuffles = self._shuffles, []
        if not shuffles:
            return
        for pipe in shuffles:
            vars(pipe).pop("reset", None)
        last = self._stream.get_state()
        if not torch.equal(last, self._first):
            self._carried.state = last.numpy().tobytes()
        # As if the draws had been from the global generator, which an unseeded run goes on from.
        if self._is_copy and torch.equal(torch.get_rng_state(), self._untouched):
            torch.set_rng_state(last)

    def forget_progress(self) -> None:
        """After `close`: carry on a state that does not depend on how many passes this epoch began."""
        self._stream.set_state(self._first)
        self._carried.state = self._stream.manual_seed(_draw(self._stream)).get_state().numpy().tobytes()
