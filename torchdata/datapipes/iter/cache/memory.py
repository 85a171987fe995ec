"""Keeps the items of a pass in memory."""

import itertools
from collections import deque
from collections.abc import Iterator
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._traits import Cache, Traits
from torchdata.datapipes.iter.cache.footprint import footprint
from torchdata.datapipes.utils.topology import upstream_of

_MEGABYTE = 1 << 20
# An item's place among the kept items, and its size's place beside it.
_SLOT_BYTES = 16


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(Pipe[T_co]):
    """Keep the items of the first whole pass, and replay them in later ones.

    >>> pipe = IterableWrapper("ab").map(print).in_memory_cache()
    >>> first = list(pipe)
    a
    b
    >>> second = list(pipe)

    `size` is a limit in megabytes. Past it, the last items that fit are kept and the earlier ones are read again in
    each pass; if a shuffle comes before the cache, all are read again. An abandoned pass keeps nothing, and a pickled
    copy starts empty.
    """

    _run_state = ("cache", "idx", "_shards")
    # What is kept of the last whole pass, and how many items came before those.
    cache: deque[Any] | None = None
    idx = 0
    # The shard that each sharding filter above let through in that pass.
    _shards: list[tuple[int, int]] | None = None

    def __init__(self, source_dp: IterDataPipe[T_co], size: float | None = None) -> None:
        if size is not None and not (isinstance(size, (float, Real)) and size >= 0):
            raise ValueError(f"`size` must be a number of megabytes, 0 or more, or None, but got {size!r}.")
        self.source_dp = source_dp
        # In bytes.
        self.size = None if size is None else size * _MEGABYTE

    def _is_loaded(self) -> bool:
        """Whether kept items stand in for some or all of the input."""
        return self.cache is not None and (bool(self.cache) or not self.idx)

    def _forget(self) -> None:
        self.cache, self.idx = None, 0

    def declare_traits(self) -> Traits:
        return Traits(drops=False, repeats=True, settings={}, cache=Cache(self._is_loaded, self._forget))

    def __iter__(self) -> Iterator[T_co]:
        above = [pipe for pipe, _ in upstream_of(self.source_dp)]
        # A forked worker inherits its parent's items, which are not its shard.
        shards = [(pipe.instance_id, pipe.num_of_instances) for pipe in above if hasattr(pipe, "num_of_instances")]
        shuffled = any(hasattr(pipe, "set_seed") and getattr(pipe, "_enabled", True) for pipe in above)
        if self.cache is not None and self._is_loaded() and self._shards == shards and not (self.idx and shuffled):
            yield from self._replay(self.idx, self.cache)
        else:
            self._forget()
            yield from self._load(shards, shuffled)

    def _load(self, shards: list[tuple[int, int]], shuffled: bool) -> Iterator[T_co]:
        kept: deque[T_co] = deque()
        sizes: deque[int] = deque()
        count = held = 0
        for item in self.source_dp:
            # The start of one order and the end of another would repeat some items and lose others.
            if not (shuffled and len(kept) < count):
                kept.append(item)
                if self.size is not None:
                    sizes.append(footprint(item) + _SLOT_BYTES)
                    held += sizes[-1]
                    while held > self.size:
                        kept.popleft()
                        held -= sizes.popleft()
            count += 1
            yield item
        if shuffled and len(kept) < count:
            kept.clear()
        self.cache, self.idx, self._shards = kept, count - len(kept), shards

    def _replay(self, dropped: int, kept: deque[T_co]) -> Iterator[T_co]:
        if dropped:
            count = 0
            for item in itertools.islice(self.source_dp, dropped):
                count += 1
                yield item
            if count < dropped:
                raise RuntimeError(
                    f"in_memory_cache must read again the {dropped} items that did not fit in {self.size} bytes, "
                    f"but its input ended after {count}. Raise `size`, or use an input that repeats."
                )
        yield from kept

    def __len__(self) -> int:
        try:
            return len(self.source_dp)  # type: ignore[arg-type]
        except TypeError:
            if self.cache is None:
                raise TypeError(
                    f"{type(self).__name__} instance doesn't have valid length until the cache is loaded."
                ) from None
            return self.idx + len(self.cache)
