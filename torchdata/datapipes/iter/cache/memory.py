"""Keeps the items of a pass in memory."""

import warnings
from collections import deque
from collections.abc import Iterator
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._traits import Cache, Traits
from torchdata.datapipes.iter.cache.footprint import footprint
from torchdata.datapipes.utils.snapshot import snapshot
from torchdata.datapipes.utils.topology import upstream_of

_MEGABYTE = 1 << 20
# An item's place among the kept items.
_SLOT_BYTES = 8


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(Pipe[T_co]):
    """Keep the items of the first whole pass, and replay copies of them in later ones.

    >>> pipe = IterableWrapper("ab").map(print).in_memory_cache()
    >>> first = list(pipe)
    a
    b
    >>> second = list(pipe)

    `size` is a limit in megabytes. If the items do not fit, none is kept. Neither does an abandoned pass keep any, and
    a pickled copy starts empty.
    """

    _run_state = ("cache", "_shards", "_overflowed")
    cache: deque[Any] | None = None
    _overflowed = False
    # The shard that each sharding filter above let through in that pass.
    _shards: list[tuple[int, int]] | None = None

    def __init__(self, source_dp: IterDataPipe[T_co], size: float | None = None) -> None:
        if size is not None and not (isinstance(size, (float, Real)) and size >= 0):
            raise ValueError(f"`size` must be a number of megabytes, 0 or more, or None, but got {size!r}.")
        self.source_dp = source_dp
        # The attribute is in bytes, unlike the argument.
        self.size = None if size is None else size * _MEGABYTE

    def _is_loaded(self) -> bool:
        return self.cache is not None

    def _forget(self) -> None:
        self.cache = None

    def declare_traits(self) -> Traits:
        return Traits(drops=False, settings={}, cache=Cache(self._is_loaded, self._forget))

    def __iter__(self) -> Iterator[T_co]:
        above = [pipe for pipe, _ in upstream_of(self.source_dp)]
        # A forked worker inherits its parent's items, which are not its shard.
        shards = [(pipe.instance_id, pipe.num_of_instances) for pipe in above if hasattr(pipe, "num_of_instances")]
        if self._shards != shards:
            self.cache, self._overflowed, self._shards = None, False, shards
        if self.cache is None:
            yield from self._load()
        else:
            for item in self.cache:
                yield snapshot(item)

    def _load(self) -> Iterator[T_co]:
        # Replaying only some items would lose and repeat others, unless the input always had the same order.
        kept: deque[T_co] | None = None if self._overflowed else deque()
        held, is_empty = 0, True
        for item in self.source_dp:
            is_empty = False
            if kept is not None:
                kept.append(snapshot(item))
                if self.size is not None and (held := held + footprint(kept[-1]) + _SLOT_BYTES) > self.size:
                    kept, self._overflowed = None, True
                    warnings.warn(
                        f"The items do not fit in the {self.size / _MEGABYTE:g} MB of in_memory_cache, so each pass "
                        "reads them again. Raise `size`.",
                        stacklevel=1,
                    )
            yield item
        if self._overflowed and is_empty:
            raise RuntimeError("in_memory_cache could not keep its items, and its input is now empty. Raise `size`.")
        self.cache = kept

    def __len__(self) -> int:
        try:
            return len(self.source_dp)  # type: ignore[arg-type]
        except TypeError:
            if self.cache is None:
                raise TypeError(
                    f"{type(self).__name__} instance doesn't have valid length until the cache is loaded."
                ) from None
            return len(self.cache)
