"""Reading ahead in a thread."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.flow.relay import Relay
from torchdata.datapipes.iter.flow.shared_branches import guard_branch_points
from torchdata.datapipes.utils.pinning import pin_memory_fn
from torchdata.datapipes.utils.topology import upstream_of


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
        # Now, because a sibling branch may start before this pipe does.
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
    """Copies each item's tensors to pinned memory in a thread, two items ahead. Needs CUDA.

    `pin_memory_fn(item, device)` does the copying. Under `DataLoader2`, this pipe and those after it run in the
    main process.

    >>> import torch
    >>> pipe = IterableWrapper([torch.ones(2)])
    >>> pipe = pipe.pin_memory() if torch.cuda.is_available() else pipe
    >>> [tensor.tolist() for tensor in pipe]
    [[1.0, 1.0]]
    """

    def __init__(
        self, source_datapipe: IterDataPipe[Any], device: Any = None, pin_memory_fn: Callable[..., Any] = pin_memory_fn
    ) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("``pin_memory`` can only be used when CUDA is available. Leave it out on this machine.")
        super().__init__(source_datapipe, buffer_size=2)
        self.device = torch.cuda.current_device() if device is None else device
        self.pin_memory_fn = pin_memory_fn

    def is_replicable(self) -> bool:
        """False: memory is pinned for one process."""
        return False

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, reads_ahead=True)

    def _prepared(self, items: Iterable[Any]) -> Iterator[T_co]:
        return _pinned(items, self.pin_memory_fn, self.device)


def _pinned(items: Iterable[Any], pin: Callable[..., Any], device: Any) -> Iterator[Any]:
    # The current device belongs to the thread; left alone, every rank would open a context on device 0.
    torch.cuda.set_device(device)
    for item in items:
        yield pin(item, device)
