"""WebDataset tar shards, for `TarSamples`. Each sample is one piece of the index."""

import io
import re
import string
import struct
import tarfile
from array import array
from collections.abc import Generator, Iterator, Mapping
from itertools import repeat
from tarfile import BLOCKSIZE, ENCODING
from typing import Any

import numpy as np

from torchdata.datapipes.iter.shards.format import Count, Sample, Scan, ShardReader
from torchdata.datapipes.iter.shards.index import ShardIndex, crc32
from torchdata.datapipes.iter.shards.locations import TAR_SUFFIXES
from torchdata.datapipes.iter.shards.pieces import PieceReader
from torchdata.datapipes.iter.shards.store import Shard
from torchdata.datapipes.iter.shards.stream import Stream
from torchdata.datapipes.iter.tar import reader
from torchdata.datapipes.iter.tar.headers import scan
from torchdata.datapipes.iter.tar.member import CopiedMember
from torchdata.datapipes.iter.tar.samples import samples_of
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

_IN_OCTAL_FIELD = np.isin(np.arange(256), list(b"01234567 \0"))
# A header's name, size and type, and the first byte of its name's prefix.
_fields = struct.Struct("100s24x11s21xB188xB").unpack_from
_REGULAR, _PAX, _UNDERSCORE = b"0x_"
_only_times = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+\0").match
# The start of a name up to its extension, if that needs no normalizing but for a leading "./".
_plain_stem = re.compile(rb"(?:\./)?(?!__)((?:[^/\\\0.][^/\\\0]*/)*[^/\\\0.]+)").match
# A stem of only these needs no such search.
_SIMPLE = (string.digits + "_-" + string.ascii_letters).encode()
_extensions: dict[bytes, str] = {}
_new = object.__new__


def _extension_in(rest: bytes) -> str:
    """For what follows a sample's stem in a header's name field, the extension, or "" if it is something else."""
    if len(_extensions) >= 4096:
        _extensions.clear()
    found = re.match(rb"(\.[^/\\\0]*)\0", rest)
    return _extensions.setdefault(rest, found[1].decode(ENCODING) if found else "")


class TarFormat:
    """A `Format`."""

    pipe = "TarSamples"
    suffixes: tuple[str, ...] = TAR_SUFFIXES
    has_footer = False

    def scan(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> Scan:
        with _MarkingStream(location, options, tolerant=tolerant) as stream:
            found = scan_shard(location, None if stream.is_in_place else stream, on_skip=stream.on_skip)
            stream.finish()
        checksums = None if stream.is_damaged or found.offsets is None else stream.checksums_before(found.offsets)
        offsets = None if checksums is None else found.offsets
        unpacked = found.length if offsets is None else stream.position
        count = Count(found.samples, stream.position, int(offsets is not None), unpacked, stream.checksum)
        index = ShardIndex(count, offsets, checksums, version=stream.version, gather=found.gather)
        return Scan(index, found.keys, is_sound=not stream.is_damaged)

    def reader(self, shard: Shard) -> ShardReader:
        return PieceReader(shard, shard.once("parser", lambda: _Parser(shard.location)))

    def keys(self, shard: Shard) -> Iterator[str]:
        folder = _Parser(shard.location).key_folder
        return (folder + key for key in shard.stored_keys())


class _MarkingStream(Stream):
    """Notes the checksum so far at each block that may be a header, since a scan tells only later where samples begin.

    So a remote shard is downloaded once, and none of it is kept.
    """

    def __init__(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> None:
        super().__init__(location, options, tolerant=tolerant)
        self._marks, self._checksums = array("q"), array("I")

    def _add_to_checksum(self, data: memoryview) -> None:
        first = min(-self.position % BLOCKSIZE, len(data))
        whole, rest = divmod(len(data) - first, BLOCKSIZE)
        # Every header has its own checksum here, in octal digits.
        fields = np.frombuffer(data, np.uint8)[first : len(data) - rest].reshape(whole, BLOCKSIZE)[:, 148:156]
        blocks = np.flatnonzero(_IN_OCTAL_FIELD[fields].all(1) & fields.any(1)).tolist() + [whole] * bool(rest)
        start = 0
        for block in blocks:
            self.checksum = crc32(data[start : (start := first + block * BLOCKSIZE)], self.checksum)
            self._marks.append(self.position + start)
            self._checksums.append(self.checksum)
        self.checksum = crc32(data[start:], self.checksum)

    def checksums_before(self, offsets: Any) -> "array[int] | None":
        """The checksum up to each of `offsets` but the first, and up to the end. None if one is at no header."""
        is_start = np.isin(self._marks, offsets[1:])
        found = array("I", np.asarray(self._checksums, np.uint32)[is_start].tobytes())
        found.append(self.checksum)
        return found if len(found) == len(offsets) else None


def _with_long_name(data: memoryview, at: int, stop: int) -> tuple[bytes, int, int]:
    """The name, offset and size of a file that has extended headers. Raises ValueError for any other member."""
    found: tuple[list[str], list[int], list[int]] = ([], [], [])
    scan(None, at, stop, 1, found, bytes(data[at : at + 4 * BLOCKSIZE]), at)
    (name,), (start,), (size,) = found
    return name.encode(ENCODING) + b"\0", start, size


class _Parser:
    """A record is a sample, or some bytes with the start and stop of a sample in them."""

    error: type[Exception] = tarfile.ReadError

    def __init__(self, location: str) -> None:
        self._location = location
        self._folder = reader.ShardInfo(location).folder
        self.key_folder = self._folder.replace("\\", "/")

    def streamed(self, stream: Stream, index: ShardIndex | None) -> Generator[Any, None, None]:
        source, gather = None if stream.is_in_place else stream, index is not None and index.gather
        return shard_samples(self._location, source, gather=gather, on_skip=stream.on_skip)

    def records(self, index: ShardIndex, first: int, last: int, data: memoryview) -> list[Any] | None:
        base, offsets = index.start_of(first), index.offsets or ()
        starts = [0, *[offset - base for offset in offsets[first + 1 : last]]]
        records = list(zip(repeat(data), starts, [*starts[1:], len(data)]))
        if index.checksums is not None:
            return records
        # An index of format 1 has no checksums. All that can be checked is that each piece is one sound sample.
        whole = bytes(data)
        end = scan(None, 0, len(whole), len(whole), ([], [], []), whole)
        try:
            samples = [self.build((data, a, b)) if b <= end else self._build_slowly(whole[a:b]) for _, a, b in records]
        except (tarfile.ReadError, ValueError):
            return None
        return samples if all(samples) else None

    def build(self, record: Any) -> Sample | None:
        """Most of a sample's cost is here. The bytes have been checked, so it reads only the fields that it needs."""
        if type(record) is not tuple:
            return record
        data, at, stop = record
        stem = b""
        sample: Sample | None = None
        try:
            while at < stop:
                name, digits, kind, has_prefix = _fields(data, at)
                if kind == _REGULAR and not has_prefix:
                    start, size = at + 512, int(digits, 8)
                elif kind == _PAX and _only_times(data, at + 512, at + 1024):
                    at += 1024
                    continue
                else:
                    name, start, size = _with_long_name(data, at, stop)
                if sample is None:
                    stem = name.partition(b".")[0]
                    if stem and not stem.strip(_SIMPLE) and stem[0] != _UNDERSCORE:
                        key = self.key_folder + stem.decode()
                    elif found := _plain_stem(name):
                        stem, key = found[0], self.key_folder + found[1].decode(ENCODING)
                    else:
                        break
                    sample = {"__key__": key}
                before, _, rest = name.partition(stem)
                extension = _extensions.get(rest) or _extension_in(rest)
                if before or not extension or extension in sample:
                    break
                sample[extension] = member = _new(CopiedMember)
                member._stem, member._extension = key, extension
                member._data = member._unread = data[start : start + size].tobytes()
                at = start + size + 511 & -512
        except (ValueError, struct.error):
            pass
        return sample if at == stop else self._build_slowly(bytes(data[record[1] : stop]))

    def _build_slowly(self, piece: bytes) -> Sample | None:
        """The one sample in `piece`, whatever else lies beside its files. None if it has more or fewer."""
        archive = reader.Shard(self._location, io.BytesIO(piece + bytes(2 * BLOCKSIZE)), eager=True)
        samples = list(samples_of(archive.info, archive.batches()))
        return samples[0] if len(samples) == 1 else None
