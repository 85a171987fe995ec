"""Keeps the items of a pass in memory."""

import itertools
from collections import deque
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes.iter.cache.footprint import footprint
from torchdata.datapipes.utils.topology import upstream_of

_MEGABYTE = 1 << 20
# An item's place among the kept items, and its size's place beside it.
_SLOT_BYTES = 16


class _Pass(NamedTuple):
    """What is kept of a whole pass."""

    # How many items came before the kept ones.
    dropped: int
    kept: deque[Any]
    # The shard that each sharding filter above let through.
    shards: list[tuple[int, int]]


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

    _run_state = ("_pass",)
    _pass: _Pass | None = None

    def __init__(self, source_dp: IterDataPipe[T_co], size: float | None = None) -> None:
        if size is not None and not (isinstance(size, (float, Real)) and size >= 0):
            raise ValueError(f"`size` must be a number of megabytes, 0 or more, or None, but got {size!r}.")
        self.source_dp = source_dp
        self.size = size

    def _is_loaded(self) -> bool:
        """Whether kept items stand in for some or all of the input."""
        return self._pass is not None and (bool(self._pass.kept) or not self._pass.dropped)

    def __iter__(self) -> Iterator[T_co]:
        above = [pipe for pipe, _ in upstream_of(self.source_dp)]
        # A forked worker inherits its parent's items, which are not its shard.
        shards = [(pipe.instance_id, pipe.num_of_instances) for pipe in above if hasattr(pipe, "num_of_instances")]
        shuffled = any(hasattr(pipe, "set_seed") and getattr(pipe, "_enabled", True) for pipe in above)
        last = self._pass
        if last is not None and self._is_loaded() and last.shards == shards and not (last.dropped and shuffled):
            yield from self._replay(last)
        else:
            self._pass = last = None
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
                    while held > self.size * _MEGABYTE:
                        kept.popleft()
                        held -= sizes.popleft()
            count += 1
            yield item
        if shuffled and len(kept) < count:
            kept.clear()
        self._pass = _Pass(count - len(kept), kept, shards)

    def _replay(self, last: _Pass) -> Iterator[T_co]:
        if last.dropped:
            count = 0
            for item in itertools.islice(self.source_dp, last.dropped):
                count += 1
                yield item
            if count < last.dropped:
                raise RuntimeError(
                    f"in_memory_cache must read again the {last.dropped} items that did not fit in {self.size} MB, "
                    f"but its input ended after {count}. Raise `size`, or use an input that repeats."
                )
        yield from last.kept

    def __len__(self) -> int:
        try:
            return len(self.source_dp)  # type: ignore[arg-type]
        except TypeError:
            if self._pass is None:
                raise TypeError(
                    f"{type(self).__name__} instance doesn't have valid length until the cache is loaded."
                ) from None
            return self._pass.dropped + len(self._pass.kept)
