"""A set of shards, or a subset of their samples, with the means to read them by number and by key."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from torchdata.datapipes._hashing import Integers
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.iter.shards.cache import BlockCache
from torchdata.datapipes.iter.shards.format import Format, Sample
from torchdata.datapipes.iter.shards.reading import RoundReader
from torchdata.datapipes.iter.shards.store import Store
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable


@dataclass(eq=False, repr=False)
class _ShardSet:
    """Checkpoints that hold a pipeline hold this, so the class's name and its fields are a stored format."""

    format: Format
    table: _ShardTable
    subset: _Subset
    storage_options: Mapping[str, Any]
    # The folder of the cache, and the most that it may hold.
    cache: tuple[str, int] | None
    # The `counts` file, if `index --to` has written it. The shards' indexes are then beside it.
    summary: str | None
    tolerant: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own_store"}

    def __len__(self) -> int:
        return int(self.subset.count_before(self.table.starts[-1:])[0])

    def narrowed(self, subset: _Subset) -> "_ShardSet":
        narrowed = copy.copy(self)
        narrowed.subset = subset
        return narrowed

    @property
    def _store(self) -> Store:
        """This process's store. A fork makes its own, since a thread of its parent may have held a lock."""
        pid, store = vars(self).get("_own_store", (None, None))
        if pid != os.getpid():
            cache = None if self.cache is None else BlockCache(*self.cache)
            size = len(self) * (self.table.sample_bytes or 0)
            store = Store(self.format, self.storage_options, cache, self.summary, self.tolerant, size)
            vars(self)["_own_store"] = os.getpid(), store
        return store

    @contextmanager
    def samples(self, rounds: Iterator[Integers], round_length: int) -> Iterator[Iterator[Sample | None]]:
        """The samples with these numbers. None stands for one that damage has taken."""
        with closing(RoundReader(self.table, self.subset, self._store, round_length).runs(rounds)) as runs:
            yield chain.from_iterable(runs)

    def place_of(self, number: int) -> tuple[int, int]:
        """The shard of a sample, and the sample's number in it."""
        stored = int(self.subset.members(np.array([number]))[0])
        shard = int(np.searchsorted(self.table.starts, stored, "right")) - 1
        return shard, stored - int(self.table.starts[shard])

    def sample(self, number: int) -> Sample | None:
        shard, within = self.place_of(number)
        with closing(self._store.reader(self.table.location(shard), self.table.count(shard))) as reader:
            return reader.read([within])[0]

    def _keys_of(self, shard: int) -> Iterator[tuple[int, str]]:
        table = self.table
        numbers = np.arange(*self.subset.count_before(table.starts[shard : shard + 2]))
        keys = list(self._store.keys(table.location(shard), table.count(shard))) if len(numbers) else []
        within = self.subset.members(numbers) - table.starts[shard]
        return zip(numbers.tolist(), map(keys.__getitem__, within.tolist()), strict=True)

    def keys(self) -> Iterator[str]:
        return (key for shard in range(len(self.table.counts)) for _, key in self._keys_of(shard))

    def short_key(self, key: str, shard: int) -> str:
        """The key without the name of its shard."""
        return key.removeprefix(os.path.normpath(self.table.location(shard)).replace("\\", "/") + "/")

    def number_of(self, key: str) -> int:
        """The sample that has this key, with or without the name of its shard."""
        shards = range(len(self.table.counts))
        named = [shard for shard in shards if self.short_key(key, shard) != key]
        found = {
            own: number
            for shard in named[:1] or shards
            for number, own in self._keys_of(shard)
            if key in (own, self.short_key(own, shard))
        }
        if len(found) != 1:
            fault = "Several shards have" if found else "No sample of this source has"
            raise KeyError(f"{fault} the key {shown_key(key)!r}. `keys()` gives each sample's whole key.")
        return found.popitem()[1]
