"""What a format of shards must do: count a shard, and read samples of it. The sharded sources do all else."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

Sample = dict[str, Any]


class Count(NamedTuple):
    """What the order needs to know of one shard. It is the same wherever the shard is stored."""

    samples: int
    # The shard's length in bytes when it was counted, if that is known.
    size: int | None = None
    # Reading can begin at each multiple of this many samples: 1 with offsets, or the rows of a Parquet row group.
    # It is 0 for a shard that can only be read from its start.
    unit: int = 0
    # The bytes that all of its samples take once they are decompressed, if that is known.
    unpacked: int | None = None


class ShardReader(Protocol):
    """Reads one shard, on one thread at a time. Making one costs no request."""

    def read(self, numbers: Sequence[int]) -> Sequence[Sample | None]:
        """The samples with these strictly rising numbers. None stands for one that `on_error="warn"` skips.

        All input and output is done before it returns, so the result may build its samples on demand and outlives
        the reader. The numbers of a later call are all higher, so that a stream can go on where it stopped.
        """

    def close(self) -> None: ...


class ShardStore(Protocol):
    """One process's access to the shards of one source, with their indexes and cache. Threads may share it."""

    def reader(self, location: str, count: Count) -> ShardReader: ...

    def keys(self, location: str, count: Count) -> Iterator[str]:
        """The keys of the shard's samples, in stored order."""
