"""Seeds the shuffles that run more than once in an epoch, as under `cycle`.

A shuffle's seed lasts one pass. Left alone, it then draws from torch's global generator, so that dropout or an
augmentation would change which samples come. Here it draws from a copy of that generator as the epoch found it.
"""

from functools import partial
from typing import Any

import torch

from torchdata.datapipes._traits import is_stock


def _draw(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def is_shuffle(pipe: Any) -> bool:
    """Whether `reset` is that of torch's shuffle or one of ours, which draws a seed if the pipe has none."""
    if "_seed" not in vars(pipe) or not vars(pipe).get("_enabled"):
        return False
    return is_stock(next(cls for cls in type(pipe).__mro__ if "reset" in vars(cls)))


class LaterPasses:
    def __init__(self, shuffles: list[Any]) -> None:
        self._shuffles = shuffles
        self._stream = torch.Generator()
        # The state that the global generator is in for as long as nothing else draws from it.
        self._untouched = torch.get_rng_state()
        self._stream.set_state(self._untouched)
        self._has_run: set[int] = set()
        for pipe in shuffles:
            # torch looks `reset` up on the instance.
            vars(pipe)["reset"] = partial(self._reset, pipe)

    def _reset(self, pipe: Any) -> None:
        if pipe._seed is None and pipe._enabled:
            pipe._seed = _draw(self._stream)
            if id(pipe) not in self._has_run:
                # A first pass that nobody has seeded takes its one draw, as it does outside a loader.
                is_untouched = torch.equal(torch.get_rng_state(), self._untouched)
                _draw(torch.default_generator)
                self._untouched = torch.get_rng_state() if is_untouched else self._untouched
        self._has_run.add(id(pipe))
        type(pipe).reset(pipe)

    def close(self) -> None:
        for pipe in self._shuffles:
            vars(pipe).pop("reset", None)
        # Otherwise the next epoch would start from the same state, and repeat this one's later passes.
        if torch.equal(torch.get_rng_state(), self._untouched):
            torch.set_rng_state(self._stream.get_state())
