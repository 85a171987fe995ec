"""What pipes and loaders need from `torch.distributed`."""

import math
import os
import zlib
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchdata.datapipes._torch import default_store


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """This process's place in the job: (0, 1) outside of one."""
    return (dist.get_rank(), dist.get_world_size()) if is_initialized() else (0, 1)


# Set by a worker of DataLoader2 as it starts.
loader_worker: tuple[int, int] | None = None


def worker_and_count() -> tuple[int, int]:
    """This process's place among a loader's workers, DataLoader2's or torch's: (0, 1) outside of one."""
    info = torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info is not None else loader_worker or (0, 1)


def require_distributed(needed_by: str) -> None:
    if not is_initialized():
        raise RuntimeError(
            f"Torch Distributed is required to be initialized to use {needed_by}. "
            f"Call `torch.distributed.init_process_group` first."
        )


def ranks_of(process_group: Any) -> tuple[int, ...]:
    """The ranks of a group that this process belongs to, in the group's order."""
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f"`process_group` must be a ProcessGroup that this rank belongs to, such as `mesh.get_group('dp')`, but "
            f"got {process_group!r}."
        )
    return tuple(dist.get_process_group_ranks(process_group))


def place_among(ranks: tuple[int, ...] | None) -> tuple[int, int]:
    """This rank's number among `ranks`, and how many they are. None stands for all."""
    rank, world_size = rank_and_world_size()
    return (rank, world_size) if ranks is None else (ranks.index(rank), len(ranks))


# How many groups this process has made of each set of ranks. All of a set's members make them in the same order.
_groups_made: Counter[tuple[int, ...]] = Counter()
# A forked child must never free one of these groups, because that waits for threads which only the parent has.
_own_handles: list[Any] = []


class Group:
    """A gloo group of our own, so that our messages do not mix with the model's. All its ranks make each call."""

    def __init__(self, timeout: float, ranks: tuple[int, ...] | None = None) -> None:
        self.rank, self.size = place_among(ranks)
        self._timeout, self._pid, self._is_torchs = timeout, os.getpid(), ranks is None
        limit = timedelta(seconds=timeout)
        members = ranks or tuple(range(self.size))
        _groups_made[members] += 1
        name = f"torchdata/{zlib.crc32(repr(members).encode())}/{members[0]}/{_groups_made[members]}"
        self._store = dist.PrefixStore(name, default_store())
        if ranks is None:
            self._handle: Any = dist.new_group(backend="gloo", timeout=limit)
        else:
            # `new_group` would wait for the ranks outside the group, which may have no loader.
            self._handle = dist.ProcessGroupGloo(self._store, self.rank, self.size, limit)
            _own_handles.append(self._handle)
        # Every tensor that was sent is kept. If gloo's thread freed one, torch 2.0 would deadlock in `close`.
        self._tensors: dict[tuple[Any, ...], torch.Tensor] = {}

    def _tensor(self, dtype: torch.dtype, size: int, number: int = 0) -> torch.Tensor:
        if (key := (dtype, size, number)) not in self._tensors:
            # gloo's thread could not write into a tensor that was made in inference mode.
            with torch.inference_mode(False):
                self._tensors[key] = torch.zeros(size, dtype=dtype, device="cpu")
        return self._tensors[key]

    def _bytes(self, data: bytes, size: int, number: int = 0) -> torch.Tensor:
        """A tensor of at least `size` bytes that begins with `data`."""
        tensor = self._tensor(torch.uint8, 1 << size.bit_length(), number)
        tensor.numpy().data[: len(data)] = data
        return tensor

    def _call(self, operation: str, *arguments: Any) -> None:
        try:
            getattr(self._handle, operation)(*arguments).wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"Another rank has died, has left, or did not answer within {self._timeout} seconds."
            ) from error

    def lowest(self, values: Any) -> list[int]:
        """For each of the values, the lowest over all ranks."""
        tensor = self._tensor(torch.int64, len(values))
        tensor.numpy()[:] = values
        self._call("allreduce", tensor, dist.ReduceOp.MIN)
        return tensor.tolist()

    def first_seed(self, seed: int) -> int:
        """The first rank's seed."""
        # torch has no unsigned 64-bit type that gloo can send.
        return self.lowest([seed - 2**63 if self.rank == 0 else 2**63 - 1])[0] + 2**63

    def broadcast(self, data: bytes, source: int) -> bytes:
        """The `data` of the rank with this number in the group."""
        size = -self.lowest([-len(data) if self.rank == source else 0])[0]
        tensor = self._bytes(data if self.rank == source else b"", size)
        self._call("broadcast", tensor, source)
        return tensor.numpy()[:size].tobytes()

    def gather(self, data: bytes, most_bytes: float = math.inf) -> list[bytes]:
        """Each rank's `data`; or nothing, if all together are longer than `most_bytes`."""
        sizes = [-size for size in self.lowest([-len(data) if rank == self.rank else 0 for rank in range(self.size)])]
        if sum(sizes) > most_bytes:
            return []
        tensors = [self._bytes(b"", max(sizes), 1 + rank) for rank in range(self.size)]
        self._call("allgather", tensors, self._bytes(data, max(sizes)))
        return [tensor.numpy()[:size].tobytes() for tensor, size in zip(tensors, sizes, strict=True)]

    def send(self, data: bytes, rank: int) -> None:
        """Only this rank and that one take part."""
        self._call("send", [self._bytes(len(data).to_bytes(8, "little"), 8)], rank, 0)
        self._call("send", [self._bytes(data, len(data))], rank, 0)

    def receive(self, rank: int) -> bytes:
        self._call("recv", [header := self._bytes(b"", 8)], rank, 0)
        size = int.from_bytes(header.numpy()[:8].tobytes(), "little")
        self._call("recv", [tensor := self._bytes(b"", size)], rank, 0)
        return tensor.numpy()[:size].tobytes()

    def publish(self, data: bytes) -> None:
        """Leave `data` in the job's store, in place of what this rank left before. It waits for no rank."""
        self._store.set(f"published/{self.rank}", data)  # type: ignore[arg-type]

    def published(self, rank: int) -> bytes:
        """What that rank has last published, or nothing. Unlike `get`, this call never waits for the key."""
        return self._store.compare_set(f"published/{rank}", "", "")

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if not self._is_torchs:
            _own_handles.remove(self._handle)
        elif is_initialized():
            # The user may have destroyed all groups and started anew; the error's type depends on the torch version.
            with suppress(ValueError, RuntimeError):
                dist.destroy_process_group(self._handle)
