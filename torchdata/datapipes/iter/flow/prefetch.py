"""Reading ahead in a thread."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._ranks import is_initialized, rank_and_world_size
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.flow.relay import Relay
from torchdata.datapipes.iter.flow.shared_branches import guard_branch_points
from torchdata.datapipes.utils.devices import available_backend
from torchdata.datapipes.utils.pinning import pin_memory_fn
from torchdata.datapipes.utils.topology import upstream_of

_NOT_RECORDED = -1


@functional_datapipe("prefetch")
class Prefetcher(Relay[T_co]):
    """Reads up to `buffer_size` items ahead in a thread. An error arrives after the items before it.

    >>> list(IterableWrapper(range(4)).prefetch(2))
    [0, 1, 2, 3]

    The branches of one `fork` or `demux` may each be prefetched.
    """

    def __init__(self, source_datapipe: IterDataPipe[T_co], buffer_size: int = 10) -> None:
        if buffer_size <= 0:
            raise ValueError(f"'buffer_size' is required to be a positive integer, but got {buffer_size}.")
        self.source_datapipe = source_datapipe
        self.buffer_size = buffer_size
        # This cannot wait for the first pass, because a sibling branch may start before this pipe does.
        guard_branch_points(pipe for pipe, _ in upstream_of(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        guard_branch_points(pipe for pipe, _ in upstream_of(self))

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, looks=False, changes=False, reads_ahead=True)

    def _prepared(self, items: Iterable[Any]) -> Iterable[T_co]:
        return items

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        with self._reading(self._prepared(items), self.buffer_size) as reader:
            while taken := reader.take():
                yield taken[0]

    def __len__(self) -> int:
        return len(self.source_datapipe)


@functional_datapipe("pin_memory")
class PinMemory(Prefetcher[T_co]):
    """Copies each item's tensors to pinned memory in a thread, two items ahead. Needs CUDA or a like accelerator.

    `pin_memory_fn(item, device)` does the copying. `device` is by default the consumer's current one when a pass
    starts. Under `DataLoader2`, this pipe and those after it run in the main process.

    >>> import torch
    >>> pipe = IterableWrapper([torch.ones(2)])
    >>> pipe = pipe.pin_memory() if torch.cuda.is_available() else pipe
    >>> [tensor.tolist() for tensor in pipe]
    [[1.0, 1.0]]
    """

    _needs_accelerator = True
    # The rank for which `device` was given, if that is known. Pipes pickled by earlier releases have no such record.
    _rank: int | None = _NOT_RECORDED

    def __init__(
        self, source_datapipe: IterDataPipe[Any], device: Any = None, pin_memory_fn: Callable[..., Any] = pin_memory_fn
    ) -> None:
        _accelerator()
        super().__init__(source_datapipe, buffer_size=2)
        self.device = device
        self._rank = None if device is None else _own_rank()
        self.pin_memory_fn = pin_memory_fn

    def is_replicable(self) -> bool:
        """False: memory is pinned for one process."""
        return False

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, reads_ahead=True)

    def _prepared(self, items: Iterable[Any]) -> Iterator[T_co]:
        backend = _accelerator()
        device = self.device if self._is_device_ours(backend) else backend.current_device()
        return _pinned(items, self.pin_memory_fn, backend, device)

    def _is_device_ours(self, backend: Any) -> bool:
        """Whether `device` was given for this rank. The pipe may have come from another rank's checkpoint."""
        if self.device is None:
            return False
        if self._rank != _NOT_RECORDED:
            return self._rank is None or _own_rank() in (None, self._rank)
        # Earlier releases stored the current device's index where none was given.
        is_index = isinstance(self.device, int)
        return rank_and_world_size()[1] == 1 and not (is_index and self.device >= backend.device_count())


def _accelerator() -> Any:
    if (backend := available_backend()) is None:
        raise RuntimeError(
            "``pin_memory`` can only be used when CUDA is available, or another accelerator that pins memory. Leave "
            "it out on this machine."
        )
    return backend


def _own_rank() -> int | None:
    if is_initialized():
        return rank_and_world_size()[0]
    # Launchers set this before the script has made its process group.
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else None


def _pinned(items: Iterable[Any], pin: Callable[..., Any], backend: Any, device: Any) -> Iterator[Any]:
    _use_one_core()
    # A name such as "cuda" has no index, and means the current device.
    if isinstance(device, int) or torch.device(device).index is not None:
        backend.set_device(device)
    for item in items:
        yield pin(item, device)


def _use_one_core() -> None:
    """Keep this thread's copies from taking every core from the training loop."""
    usual = torch.get_num_threads()
    if usual > 1:
        torch.set_num_threads(1)
        # That call has also set the number for threads yet to start. Only another thread can set it back.
        helper = threading.Thread(target=torch.set_num_threads, args=(usual,))
        helper.start()
        helper.join()
