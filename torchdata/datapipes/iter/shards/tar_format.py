"""WebDataset tar shards, for `TarSamples`. Each sample is one piece of the index."""

import tarfile
from array import array
from collections.abc import Generator, Iterator, Mapping
from itertools import pairwise
from tarfile import BLOCKSIZE
from typing import Any

import numpy as np

from torchdata.datapipes.iter.shards.format import Count, Sample, Samples, Scan, ShardReader
from torchdata.datapipes.iter.shards.index import ShardIndex, crc32
from torchdata.datapipes.iter.shards.locations import TAR_SUFFIXES
from torchdata.datapipes.iter.shards.pieces import PieceReader
from torchdata.datapipes.iter.shards.store import Shard
from torchdata.datapipes.iter.shards.stream import Stream
from torchdata.datapipes.iter.shards.tar_pieces import TarPieces
from torchdata.datapipes.iter.tar import reader
from torchdata.datapipes.iter.tar.headers import scan
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

_IN_OCTAL_FIELD = np.isin(np.arange(256), list(b"01234567 \0"))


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


class _Parser:
    """A record is a sample."""

    error: type[Exception] = tarfile.ReadError

    def __init__(self, location: str) -> None:
        self._location = location
        self.key_folder = reader.ShardInfo(location).folder.replace("\\", "/")

    def streamed(self, stream: Stream, index: ShardIndex | None) -> Generator[Any, None, None]:
        source, gather = None if stream.is_in_place else stream, index is not None and index.gather
        return shard_samples(self._location, source, gather=gather, on_skip=stream.on_skip)

    def build(self, record: Sample | None) -> Sample | None:
        return record

    def samples(self, index: ShardIndex, first: int, last: int, data: memoryview) -> Samples | None:
        start = index.start_of(first)
        borders = [0, *[offset - start for offset in (index.offsets or ())[first + 1 : last]], len(data)]
        pieces = TarPieces(self._location, self.key_folder, data, borders)
        if index.checksums is not None:
            return pieces
        # An index of format 1 has no checksums. All that can be checked is that each piece is one sound sample.
        end = scan(None, 0, len(data), len(data), ([], [], []), bytes(data))
        try:
            samples = [
                pieces[number] if stop <= end else pieces.read_as_archive(start, stop)
                for number, (start, stop) in enumerate(pairwise(borders))
            ]
        except (tarfile.ReadError, ValueError, IndexError):
            return None
        return samples if all(samples) else None
