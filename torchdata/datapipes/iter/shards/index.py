"""A shard's index: how many samples it has, where they lie, and their checksums. This is a stored format.

The index of `FOLDER/NAME` is `FOLDER/.torchdata-index/NAME.idx`, where no `*.tar` and no listing of the folder's
files finds it. It is one line of JSON:

    {"format":2,"samples":2,"size":10240,"unit":1,"unpacked":10240,"checksum":7,"version":null,"gather":false,
     "scale":512,"blocks":[0,4],"rows":null,"lines":null,"checksums":"AQAAAAcAAAA=","check":9}

It begins with the fields of `Count`. A shard that can be read by range is divided into pieces: a sample of a tar, or
some lines of JSON. `blocks` has the distance from each piece's predecessor, in units of `scale` bytes, or is null.
`rows` and `lines` have the number of samples and of lines in each piece, or are null if each piece is one sample.
`checksums` has the CRC-32 of the shard from its start to the end of each piece, as little-endian numbers in base64.
Since they run on, one call checks any number of neighbouring pieces. `check` is the CRC-32 of the text before it.

Format 1 has only `samples`, `size`, `version` and `blocks`, with a scale of 512.

The keys of a tar's samples are in `NAME.keys`, which training does not fetch:

    {"format":2,"checksum":7,"keys":["cat","dog"],"check":5}
"""

import base64
import json
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from tarfile import BLOCKSIZE
from typing import Any

import numpy as np

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.shards.format import Count

try:
    # The same checksum as zlib's, ten times as fast. libdeflate has no wheel for some processors.
    from deflate import crc32
except ImportError:
    from zlib import crc32  # type: ignore[assignment]

FORMAT_VERSION = 2
INDEX_FOLDER = ".torchdata-index"
# Enough for some thirty million samples in one tar.
MAX_INDEX_BYTES = 256 << 20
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


def checked_counts(columns: Sequence[Sequence[Any]]) -> Iterator[Count]:
    """The counts whose stored fields are in these columns. Whole columns are quick to check for a million shards."""
    for name, column in zip(Count._fields, columns, strict=True):
        kinds = {int} if name in ("samples", "unit") else {int, type(None)}
        limit = MAX_SAMPLES if name == "samples" else MAX_SHARD_BYTES
        numbers = [0, *filter(None, column)]
        if not (set(map(type, column)) <= kinds and min(numbers) == 0 and max(numbers) <= limit):
            raise ValueError(f"its {'number of samples' if name == 'samples' else name} is not a whole number")
    return map(Count, *columns)


def _count_in(fields: dict[str, Any]) -> Count:
    return next(checked_counts([[fields.get(name)] for name in Count._fields]))


def _sealed(fields: dict[str, Any]) -> bytes:
    text = json.dumps({"format": FORMAT_VERSION, **fields}, separators=(",", ":")).encode()[:-1]
    return b'%s,"check":%d}\n' % (text, crc32(text))


def _fields_in(data: bytes, *, is_whole: bool = True) -> dict[str, Any]:
    if len(data) > MAX_INDEX_BYTES:
        raise ValueError(f"it is larger than {MAX_INDEX_BYTES >> 20} MB")
    try:
        fields = json.loads(data)
    except RecursionError:
        fields = None
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        raise ValueError("it is not an index of a shard")
    if fields["format"] == 1:
        return {"unit": int(None not in (fields.get("blocks"), fields.get("size"))), "scale": BLOCKSIZE, **fields}
    if fields["format"] != FORMAT_VERSION:
        raise ValueError(f"its format is not {FORMAT_VERSION}, so it needs a newer torchdata-datapipes")
    if is_whole and fields.get("check") != crc32(data.rpartition(b',"check":')[0]):
        raise ValueError("it does not match its checksum")
    return fields


def _sums(steps: Any, scale: Any = 1) -> "array[int] | None":
    """The running sums of a stored list."""
    if steps is None:
        return None
    values = np.array(steps)
    if values.ndim != 1 or (len(values) and values.dtype.kind != "i") or type(scale) is not int:
        raise ValueError("its offsets are not whole numbers")
    return array("q", (values.cumsum(dtype=np.int64) * scale).tobytes())


def _steps(sums: Sequence[int] | None, scale: int = 1) -> list[int] | None:
    return None if sums is None else (np.diff(np.asarray(sums, np.int64), prepend=0) // scale).tolist()


@dataclass(frozen=True)
class ShardIndex:
    """What is known of one shard. To write an index, save `to_bytes()` at `index_location(shard)`."""

    count: Count
    # The offset of each piece, or None for a shard that has no pieces.
    offsets: Sequence[int] | None = None
    # These three run from the start of the shard to the end of each piece. Format 1 has no checksums.
    checksums: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    lines: Sequence[int] | None = None
    # The store's version of the shard, if known. A copy has another, so readers go by the size and the checksums.
    version: str | None = None
    # Whether the files of some sample in a tar are not neighbours.
    gather: bool = False

    @property
    def nbytes(self) -> int:
        return len(self.offsets or ()) * (12 if self.rows is None else 28)

    def start_of(self, piece: int) -> int:
        """The offset of a piece. The first begins with the shard, and the one after the last at its end."""
        offsets = self.offsets or ()
        return 0 if not piece else offsets[piece] if piece < len(offsets) else self.count.size or 0

    def matches(self, first: int, last: int, data: memoryview) -> bool:
        """Whether `data` is the pieces from `first` to before `last`, as far as the index can tell."""
        if len(data) != self.start_of(last) - self.start_of(first):
            return False
        sums = self.checksums
        return sums is None or crc32(data, sums[first - 1] if first else 0) == sums[last - 1]

    def fingerprints(self) -> list[int]:
        """For each piece, a checksum that depends only on its own bytes."""
        sums = [0, *(self.checksums or ())]
        # A CRC is linear, so running over as many zeros from the same start cancels all that lies before the piece.
        sizes = (self.start_of(piece + 1) - self.start_of(piece) for piece in range(len(sums) - 1))
        return [sums[piece + 1] ^ crc32(bytes(size), sums[piece]) for piece, size in enumerate(sizes)]

    def to_bytes(self) -> bytes:
        scale = 1 if any(offset % BLOCKSIZE for offset in self.offsets or ()) else BLOCKSIZE
        checksums = None if self.checksums is None else base64.b64encode(np.asarray(self.checksums, "<u4").tobytes())
        pieces = {"blocks": _steps(self.offsets, scale), "rows": _steps(self.rows), "lines": _steps(self.lines)}
        head = {**self.count._asdict(), "version": self.version, "gather": self.gather, "scale": scale}
        return _sealed({**head, **pieces, "checksums": None if checksums is None else checksums.decode()})

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> "ShardIndex":
        """The index in `data`. Raises ValueError, with the name `location`, for anything else."""
        try:
            return cls._from_fields(_fields_in(data))
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot read the index {shown(location)}: {error}.") from None

    @classmethod
    def from_head(cls, head: bytes) -> "ShardIndex":
        """The index that begins with `head`, without its pieces. It is checked only once it is read whole."""
        start, found, rest = head.partition(b',"blocks":')
        if found:
            head = start + (b"}" if rest.startswith(b"null") else b',"blocks":[]}')
        fields = _fields_in(head, is_whole=False)
        return cls(_count_in(fields), version=fields.get("version"))

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "ShardIndex":
        count, version = _count_in(fields), fields.get("version")
        if not (version is None or isinstance(version, str)):
            raise ValueError("its version is not a string")
        if (offsets := _sums(fields.get("blocks"), fields.get("scale"))) is None or count.size is None:
            return cls(count, version=version, gather=bool(fields.get("gather")))
        rows, lines, checksums = _sums(fields.get("rows")), _sums(fields.get("lines")), fields.get("checksums")
        if checksums is not None:
            checksums = array("I", np.frombuffer(base64.b64decode(checksums), "<u4").astype(np.uint32).tobytes())
        lengths = {len(part) for part in (offsets, rows, lines, checksums) if part is not None}
        if len(lengths) > 1 or (rows[-1] if rows else len(offsets)) != count.samples:
            raise ValueError(f"it has {len(offsets)} offsets for {count.samples} samples")
        if (np.diff(offsets, prepend=-1, append=count.size) <= 0).any():
            raise ValueError("its offsets are not rising within the shard")
        return cls(count, offsets, checksums, rows, lines, version)


def keys_location(index: str) -> str:
    """Where the keys are that belong to the index at this location."""
    return beside(index, split_location(index)[1].removesuffix(".idx") + ".keys")


def keys_to_bytes(keys: Sequence[str], count: Count) -> bytes:
    return _sealed({"checksum": count.checksum, "keys": list(keys)})


def keys_from_bytes(data: bytes, count: Count) -> list[str]:
    """The keys in `data`. Raises ValueError unless they are those of the shard that has this count."""
    fields = _fields_in(data)
    keys = fields.get("keys")
    if not isinstance(keys, list) or (len(keys), fields.get("checksum")) != (count.samples, count.checksum):
        raise ValueError("the keys are those of another shard")
    return keys
