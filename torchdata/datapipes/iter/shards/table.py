"""The shards of a data set with their counts, in a form that is small to pickle and to fork."""

import hashlib
import zlib
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from torchdata.datapipes.iter.shards.format import Count
from torchdata.datapipes.iter.shards.index import MAX_SAMPLES, split_location

# What the table stores for a field of a `Count` that is None.
_UNKNOWN = -1


def _encoded(names: Sequence[str]) -> bytes:
    return "\0".join([*names, ""]).encode(errors="surrogatepass")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class _ShardTable:
    """Checkpoints that hold a pipeline hold this, so the class's name and its pickled state are a stored format."""

    def __init__(self, locations: Sequence[str], counts: Sequence[Count]) -> None:
        if sum(map(itemgetter(0), counts)) > MAX_SAMPLES:
            raise ValueError(f"A source takes at most {MAX_SAMPLES:,} samples, but the counts add up to more.")
        # Not `zip(*counts)`, whose iterator for each shard would set off a full garbage collection.
        fields = (map(itemgetter(number), counts) for number in range(len(Count._fields)))
        columns = np.array([[_UNKNOWN if n is None else n for n in field] for field in fields], "<i8")
        # Without folders, hosts and queries, so that the data may move.
        names = _digest(_encoded([split_location(location)[1] for location in locations]) + columns[0].tobytes())
        self.__setstate__((zlib.compress(columns.tobytes() + _encoded(locations), 1), len(counts), names, len(columns)))

    def __getstate__(self) -> Any:
        return self._state

    def __setstate__(self, state: Any) -> None:
        self._state = state
        # The first stored tables had two columns, and did not say so.
        (packed, length, self._names_digest), width = state[:3], state[3] if len(state) > 3 else 2
        data = zlib.decompress(packed)
        self._columns = np.frombuffer(data, "<i8", width * length).reshape(width, length)
        columns = dict(zip(Count._fields, self._columns, strict=False))
        unknown = np.full(length, _UNKNOWN)
        self.counts, self.units = columns["samples"], columns.get("unit", np.zeros(length, np.int64))
        self._sizes, self._checksums = columns["size"], columns.get("checksum", unknown)
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])
        self.total = int(self.starts[-1])
        sizes = np.maximum(self._sizes, columns.get("unpacked", unknown))
        is_sized = (sizes != _UNKNOWN) & (self.counts > 0)
        # The mean size of a sample in memory, if it is known.
        self.sample_bytes = (
            max(float(sizes[is_sized].sum() / self.counts[is_sized].sum()), 1) if is_sized.any() else None
        )
        self._locations = data[8 * width * length :]
        self._ends = np.flatnonzero(np.frombuffer(self._locations, np.uint8) == 0)

    def __deepcopy__(self, memo: Any) -> "_ShardTable":
        return self

    def fingerprint(self) -> dict[str, str]:
        """Digests of all that is known of the shards. Two tables have the same data if their common entries agree."""
        found = {"names or counts": self._names_digest}
        for name, column in ("sizes", self._sizes), ("contents", self._checksums):
            if _UNKNOWN not in column:
                found[name] = _digest(column.tobytes())
        return found

    def location(self, shard: int) -> str:
        start = self._ends[shard - 1] + 1 if shard else 0
        return self._locations[start : self._ends[shard]].decode(errors="surrogatepass")

    def count(self, shard: int) -> Count:
        return Count(*(None if n == _UNKNOWN else n for n in self._columns[:, shard].tolist()))  # type: ignore[arg-type]
