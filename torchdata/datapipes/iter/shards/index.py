"""A shard's index: how many samples it has, and where each starts. This is a stored format.

The index of `FOLDER/NAME` is `FOLDER/.torchdata-index/NAME.idx`, where no `*.tar` and no listing of the folder's
files finds it. It is one JSON object:

    {"format": 1, "size": 10240, "version": null, "samples": 2, "blocks": [0, 4]}

`size` and `version` are the shard's. `blocks` has, for each sample, the distance from the previous sample's first
header to its own in tar's blocks of 512 bytes. It is null for a shard that can only be read from its start.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from tarfile import BLOCKSIZE
from typing import Any

from torchdata.datapipes._io.redaction import public_name

FORMAT_VERSION = 1
INDEX_FOLDER = ".torchdata-index"
# Enough for some ten million samples in one shard.
MAX_INDEX_BYTES = 64 << 20
MAX_SAMPLES = 1 << 42
MAX_SHARD_BYTES = 1 << 62
# In one of fsspec's chains, such as `zip://0.tar::s3://bucket/all.zip`, the archive that holds the shard comes last.
_BEFORE_QUERY = re.compile(r"(?is)https?://[^?#]*|(?:zip|tar)://.*?(?=::)")


def split_location(shard: str) -> tuple[str, str, str]:
    """A shard's folder with its last slash, its file name, and what follows that, such as a URL's query."""
    query = ""
    if ("?" in shard or "#" in shard or "::" in shard) and (found := _BEFORE_QUERY.match(shard)):
        shard, query = found[0], shard[found.end() :]
    cut = (shard if os.sep == "/" else shard.replace(os.sep, "/")).rfind("/") + 1
    return shard[:cut], shard[cut:], query


def beside(location: str, name: str) -> str:
    """The file `name` in the folder of `location`. A query is kept, since one token often covers a whole folder."""
    folder, _, query = split_location(location)
    return folder + name + query


def index_name(shard: str) -> str:
    return f"{split_location(shard)[1]}.idx"


def index_location(shard: str) -> str:
    return beside(shard, f"{INDEX_FOLDER}/{index_name(shard)}")


def is_whole_number(value: Any, limit: int) -> bool:
    return type(value) is int and 0 <= value <= limit


@dataclass(frozen=True)
class ShardIndex:
    """What is known of one shard. To write an index, save `to_bytes()` at `index_location(shard)`."""

    # The shard's length in bytes as stored, or None where its store does not tell it.
    size: int | None
    samples: int
    # The offset of each sample's first header, be it an extended one. None for a compressed shard.
    offsets: Sequence[int] | None = None
    # The store's version of the shard, if known. A copy has another, so readers go by the size and what they find.
    version: str | None = None

    def __post_init__(self) -> None:
        if not is_whole_number(self.samples, MAX_SAMPLES):
            raise ValueError("its number of samples is not a whole number")
        if not (self.size is None or is_whole_number(self.size, MAX_SHARD_BYTES)):
            raise ValueError("its size is not a whole number")
        if not (self.version is None or isinstance(self.version, str)):
            raise ValueError("its version is not a string")
        if self.offsets is None:
            return
        if len(self.offsets) != self.samples:
            raise ValueError(f"it has {len(self.offsets)} offsets for {self.samples} samples")
        bounds = [-1, *self.offsets, MAX_SHARD_BYTES if self.size is None else self.size]
        if any(a >= b for a, b in pairwise(bounds)) or any(offset % BLOCKSIZE for offset in self.offsets):
            raise ValueError(f"its offsets are not rising multiples of {BLOCKSIZE} within the shard")

    def to_bytes(self) -> bytes:
        blocks = None if self.offsets is None else [(b - a) // BLOCKSIZE for a, b in pairwise([0, *self.offsets])]
        fields = {"size": self.size, "version": self.version, "samples": self.samples, "blocks": blocks}
        return json.dumps({"format": FORMAT_VERSION, **fields}, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> "ShardIndex":
        """The index in `data`. Raises ValueError, with the name `location`, for anything else."""
        try:
            return cls._parse(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read the index {public_name(location)}: {error}.") from None

    @classmethod
    def _parse(cls, data: bytes) -> "ShardIndex":
        if len(data) > MAX_INDEX_BYTES:
            raise ValueError(f"it is larger than {MAX_INDEX_BYTES >> 20} MB")
        fields = json.loads(data)
        if not isinstance(fields, dict) or type(fields.get("format")) is not int:
            raise ValueError("it is not an index of a tar shard")
        if fields["format"] != FORMAT_VERSION:
            raise ValueError(f"its format is not {FORMAT_VERSION}, so it needs a newer torchdata-datapipes")
        blocks, offsets = fields.get("blocks"), None
        if blocks is not None:
            if not (isinstance(blocks, list) and all(is_whole_number(n, MAX_SHARD_BYTES) for n in blocks)):
                raise ValueError("its offsets are not whole numbers")
            offsets = [block * BLOCKSIZE for block in accumulate(blocks)]
        samples: Any = fields.get("samples")
        return cls(fields.get("size"), samples, offsets, fields.get("version"))


def without_offsets(head: bytes) -> bytes | None:
    """The index that begins with `head`, less its offsets, if that is enough. It parses far quicker."""
    fields, found, _ = head.partition(b',"blocks":')
    return fields + b"}" if found else None
