"""What pipes and loaders need from `torch.distributed`."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """This process's place in the job: (0, 1) outside of one."""
    return (dist.get_rank(), dist.get_world_size()) if _is_initialized() else (0, 1)


# Set by a worker of DataLoader2 as it starts.
loader_worker: tuple[int, int] | None = None


def worker_and_count() -> tuple[int, int]:
    """This process's place among a loader's workers, DataLoader2's or torch's: (0, 1) outside of one."""
    info = torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info is not None else loader_worker or (0, 1)


def require_distributed(needed_by: str) -> None:
    if not _is_initialized():
        raise RuntimeError(
            f"Torch Distributed is required to be initialized to use {needed_by}. "
            f"Call `torch.distributed.init_process_group` first."
        )


class Group:
    """A gloo group of all ranks, so that our messages do not mix with the model's. All ranks make each call."""

    def __init__(self, timeout: float) -> None:
        self._handle: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        # It outlives the handle. Were gloo's thread the last to hold it, torch 2.0 would deadlock in `close`.
        self._value = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._pid = os.getpid()

    def lowest(self, value: int) -> int:
        """The lowest of all ranks' values."""
        dist.all_reduce(self._value.fill_(value), dist.ReduceOp.MIN, self._handle)
        return int(self._value)

    def first_seed(self, seed: int) -> int:
        """Rank 0's seed."""
        return broadcast_seed(seed, self._handle, self._value)

    def close(self) -> None:
        if os.getpid() == self._pid and _is_initialized():
            # The user may have destroyed all groups and started anew; the error's type depends on the torch version.
            with suppress(ValueError, RuntimeError):
                dist.destroy_process_group(self._handle)


def broadcast_seed(seed: int, process_group: Any, buffer: torch.Tensor) -> int:
    # torch has no unsigned 64-bit type that gloo can send.
    dist.broadcast(buffer.fill_(seed - 2**63), src=0, group=process_group)
    return int(buffer) + 2**63
