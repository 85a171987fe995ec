"""Builds the samples in some neighbouring pieces of an indexed tar shard. Most of a sample's cost is here.

The bytes have been checked against the index, so only the fields that a sample needs are read from its headers.
"""

import io
import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from tarfile import BLOCKSIZE, ENCODING
from typing import Any

import numpy as np

from torchdata.datapipes._hashing import Integers
from torchdata.datapipes.iter.shards.format import Sample
from torchdata.datapipes.iter.tar import reader
from torchdata.datapipes.iter.tar.headers import scan
from torchdata.datapipes.iter.tar.member import CopiedMember
from torchdata.datapipes.iter.tar.samples import samples_of

# A header's name, size and type, and the first byte of its name's prefix: as values, and as places in the header.
_fields = struct.Struct("100s24x11s21xB188xB").unpack_from
_NAME, _SIZE, _KIND, _PREFIX = slice(100), slice(124, 135), 156, 345
_OCTAL = 8 ** np.arange(10, -1, -1)
_REGULAR, _PAX = b"0x"
_TIMES = rb"(?:\d\d [acm]time=[\d.]+\n)+"
_only_times = re.compile(_TIMES + rb"\0").match
# A name that needs no normalizing but for a leading "./", in two parts: the key and the extension.
_NAME_PARTS = r"(?:\./)?(?!__)((?:[^/\\\0.][^/\\\0]*/)*[^/\\\0.]+)(\.[^/\\\0]*)\0"
_plain_name = re.compile(_NAME_PARTS).match
# Below this, numpy's cost for each call outweighs what it saves for each sample.
_FEWEST_IN_TABLE = 24
_new = object.__new__

# The extension of a file, and where its bytes start and stop in each sample.
Column = tuple[str, Sequence[int], Sequence[int]]


@lru_cache(256)
def _plain_names(extension: str) -> "re.Pattern[str]":
    """Matches plain names in a row that all have this extension."""
    return re.compile(rf"(?:(?:\./)?(?!__)(?:[^/\\\0.][^/\\\0]*/)*?[^/\\\0.]+{re.escape(extension)}\0)+")


def _texts(blocks: Any) -> list[bytes]:
    """What each block has in the place of a name, without the zeros that follow it."""
    return blocks[:, _NAME].view("S100").ravel().tolist()


class TarPieces(Sequence[Sample | None]):
    """The samples of the shard at `location` that lie between the `borders` in `data`. Keys begin with `folder`."""

    def __init__(self, location: str, folder: str, data: memoryview, borders: Integers) -> None:
        self._location, self._folder, self._data, self._borders = location, folder, data, borders
        # For each sample its key, if `_columns` describe it. They are read for the first sample that is asked for.
        self._keys: list[str | None] = []
        self._columns: list[Column] = []

    def __len__(self) -> int:
        return len(self._borders) - 1

    def __getitem__(self, number: Any) -> Any:
        if (key := (self._keys or self._read_keys())[number]) is None:
            start, stop = self._borders[number : number + 2].tolist()
            return self._read_headers(start, stop) or self.read_as_archive(start, stop)
        sample: Sample = {"__key__": key}
        for extension, starts, stops in self._columns:
            sample[extension] = member = _new(CopiedMember)
            member._stem, member._extension = key, extension
            member._data = member._unread = self._data[starts[number] : stops[number]].tobytes()
        return sample

    def _read_keys(self) -> list[str | None]:
        self._keys = (self._read_table() if len(self) >= _FEWEST_IN_TABLE else None) or [None] * len(self)
        return self._keys

    def _read_table(self) -> list[str | None] | None:
        """Most shards have the same files in each sample. Read the first header of all samples, then the second."""
        blocks = np.frombuffer(self._data, np.uint8, len(self._data) & -BLOCKSIZE).reshape(-1, BLOCKSIZE)
        borders = self._borders // BLOCKSIZE
        # `stems` has each sample's name without an extension, and a zero after it.
        at, ends, stems = borders[:-1], borders[1:], ""
        while (at < ends).all():
            headers = blocks[at, : _PREFIX + 1]
            digits, kinds = headers[:, _SIZE] - ord("0"), set(headers[:, _KIND].tobytes())
            if digits.max() > 7 or any(headers[:, _PREFIX].tobytes()):
                return None
            starts = (at + 1) * BLOCKSIZE
            stops = starts + digits @ _OCTAL
            if kinds == {_PAX} and (stops - starts).max() < _NAME.stop:
                if not re.fullmatch(_TIMES, b"".join(_texts(blocks[at + 1, _NAME]))):
                    return None
            else:
                names = b"\0".join([*_texts(headers), b""]).decode(ENCODING, "surrogateescape")
                if kinds != {_REGULAR} or (first := _plain_name(names)) is None:
                    return None
                if not stems and _plain_names(first[2]).fullmatch(names):
                    stems = names.replace(first[2] + "\0", "\0")
                if names != stems.replace("\0", first[2] + "\0"):
                    return None
                self._columns.append((first[2], starts.data, stops.data))
            at = (stops + BLOCKSIZE - 1) // BLOCKSIZE
        _, *keys, _ = ("\0" + stems).replace("\0./", "\0").replace("\0", "\0" + self._folder).split("\0")
        if len(keys) != len(self) or len({column[0] for column in self._columns}) < len(self._columns):
            return None
        # A sample that has further files, or the end of the archive after it, is read by itself.
        return [key if is_whole else None for key, is_whole in zip(keys, (at == ends).tolist(), strict=True)]

    def _read_headers(self, at: int, stop: int) -> Sample | None:
        """The sample between these offsets, if it has only regular files with plain names."""
        data, sample = self._data, Sample()
        try:
            while at < stop:
                field, digits, kind, has_prefix = _fields(data, at)
                if kind == _REGULAR and not has_prefix:
                    name, start, size = field.decode(ENCODING), at + BLOCKSIZE, int(digits, 8)
                elif kind == _PAX and _only_times(data, at + BLOCKSIZE, at + 2 * BLOCKSIZE):
                    at += 2 * BLOCKSIZE
                    continue
                else:
                    found: tuple[list[str], list[int], list[int]] = ([], [], [])
                    scan(None, at, stop, 1, found, bytes(data[at : at + 4 * BLOCKSIZE]), at)
                    (name,), (start,), (size,) = found
                if (parts := _plain_name(name + "\0")) is None:
                    return None
                key, extension = self._folder + parts[1], parts[2]
                if sample.setdefault("__key__", key) != key or extension in sample:
                    return None
                sample[extension] = member = _new(CopiedMember)
                member._stem, member._extension = key, extension
                member._data = member._unread = data[start : start + size].tobytes()
                at = start + size + BLOCKSIZE - 1 & -BLOCKSIZE
        except (ValueError, struct.error):
            return None
        return sample if at == stop else None

    def read_as_archive(self, start: int, stop: int) -> Sample | None:
        """The one sample between these offsets, whatever else lies beside its files. None if it has more or fewer."""
        piece = io.BytesIO(bytes(self._data[start:stop]) + bytes(2 * BLOCKSIZE))
        archive = reader.Shard(self._location, piece, eager=True)
        samples = list(samples_of(archive.info, archive.batches()))
        return samples[0] if len(samples) == 1 else None
