"""What a format of shards must do: count a shard, and read samples of it. The sharded sources do all else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torchdata.datapipes.iter.shards.index import ShardIndex
    from torchdata.datapipes.iter.shards.store import Shard

Sample = dict[str, Any]
Samples = Sequence[Sample | None]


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
    # A CRC-32 of the shard's content when it was counted, if that is known. Readers refuse a shard that has another.
    checksum: int | None = None


class ShardReader(Protocol):
    """Reads one shard, on one thread at a time. Making one costs no request."""

    def read(self, numbers: Sequence[int]) -> Samples:
        """The samples with these strictly rising numbers. None stands for one that `on_error="warn"` skips.

        All input and output is done before it returns, so the result may build its samples on demand and outlives
        the reader. The numbers of a later call are all higher, so that a stream can go on where it stopped.
        """

    def close(self) -> None: ...


class ShardStore(Protocol):
    """One process's access to the shards of one source, with their indexes and cache. Threads may share it."""

    def reader(self, location: str, count: Count) -> ShardReader: ...

    def note_wait(self, seconds: float) -> None:
        """The consumer has been idle for so long, waiting for a read."""

    def keys(self, location: str, count: Count) -> Iterator[str]:
        """The keys of the shard's samples, in stored order."""


@dataclass(frozen=True)
class Scan:
    """What a look at a whole shard has found."""

    index: "ShardIndex"
    # The samples' keys without the shard's name, for a format that has keys.
    keys: Sequence[str] | None = None
    # False if damage was tolerated. The count then is of the samples before it.
    is_sound: bool = True


class Format(Protocol):
    """A kind of shard. It is small, and is pickled with its pipe."""

    # The name of its pipe, for messages.
    pipe: str
    # How the names of its files end, in lower case, with the most usual first.
    suffixes: tuple[str, ...]
    # Whether a shard states its own count, so that scanning a remote one is quick.
    has_footer: bool

    def scan(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> Scan:
        """Count a shard. Damage is an error, or a warning if `tolerant`. A failure of the store is always an error."""

    def reader(self, shard: "Shard") -> ShardReader: ...

    def keys(self, shard: "Shard") -> Iterator[str]: ...
