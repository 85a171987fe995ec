"""The shards of a data set with their counts, in a form that is small to pickle and to fork."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata.datapipes.iter.shards.count_files import Count
from torchdata.datapipes.iter.shards.index import MAX_SAMPLES, split_location


def _encoded(names: Sequence[str]) -> bytes:
    return "".join(f"{name}\0" for name in names).encode(errors="surrogatepass")


class _ShardTable:
    """Checkpoints that hold a pipeline hold this, so the class's name and its pickled state are a stored format."""

    def __init__(self, locations: Sequence[str], counts: Sequence[Count]) -> None:
        if sum(count.samples for count in counts) > MAX_SAMPLES:
            raise ValueError(f"TarSamples takes at most {MAX_SAMPLES:,} samples, but the counts add up to more.")
        samples = np.array([count.samples for count in counts], "<i8").tobytes()
        sizes = np.array([-1 if count.size is None else count.size for count in counts], "<i8").tobytes()
        # Without folders, hosts and queries, so that the data may move.
        file_names = _encoded([split_location(location)[1] for location in locations])
        digest = hashlib.sha256(file_names + samples).hexdigest()[:16]
        self.__setstate__((zlib.compress(samples + sizes + _encoded(locations), 1), len(counts), digest))

    def __getstate__(self) -> Any:
        return self._packed, len(self.counts), self.digest

    def __setstate__(self, state: Any) -> None:
        self._packed, length, self.digest = state
        data = zlib.decompress(self._packed)
        self.counts, self._sizes = np.frombuffer(data[: 16 * length], "<i8").reshape(2, length)
        self.total = int(self.counts.sum())
        self._locations = data[16 * length :]
        self._ends = np.flatnonzero(np.frombuffer(self._locations, np.uint8) == 0)

    def __deepcopy__(self, memo: Any) -> "_ShardTable":
        return self

    def location(self, shard: int) -> str:
        start = self._ends[shard - 1] + 1 if shard else 0
        return self._locations[start : self._ends[shard]].decode(errors="surrogatepass")

    def count(self, shard: int) -> Count:
        size = int(self._sizes[shard])
        return Count(int(self.counts[shard]), None if size < 0 else size)
