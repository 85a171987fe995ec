"""Builds the samples in some neighbouring pieces of an indexed tar shard. Most of a sample's cost is here.

The bytes have been checked against the index, so only the fields that a sample needs are read from its headers.
"""

import io
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from operator import add, lt
from tarfile import BLOCKSIZE, ENCODING
from typing import Any

from torchdata.datapipes.iter.shards.format import Sample
from torchdata.datapipes.iter.tar import reader
from torchdata.datapipes.iter.tar.headers import scan, split_names
from torchdata.datapipes.iter.tar.member import CopiedMember
from torchdata.datapipes.iter.tar.samples import samples_of

# A header's name, size and type, and the first byte of its name's prefix.
_fields = struct.Struct("100s24x11s21xB188xB").unpack_from
# Before those: the type of a PAX header, the first bytes of its records, and the byte after them.
_fields_after_pax = struct.Struct("156xB355x96sB415x100s24x11s21xB188xB").unpack_from
_KIND = 156
_REGULAR, _PAX = b"0x"
_only_times = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+\0").match
# No PAX record that changes a member's name, size or type can be spelled with these.
_IN_TIMES = b"0123456789 acmtime=.\n\0"
# A name that needs no normalizing but for a leading "./", in two parts: the key and the extension.
_plain_name = re.compile(r"(?:\./)?(?!__)((?:[^/\\\0.][^/\\\0]*/)*[^/\\\0.]+)(\.[^/\\\0]*)\0").match
# Fewer samples than this are quicker to read one by one.
_FEWEST_IN_COLUMN = 16

# The extension of a file, and for each sample the offset of its header, and that offset plus its size.
Column = tuple[str, list[int], list[int]]


def _with_extension(fields: bytes, old: str, new: str) -> bytes:
    """Names in a row, each padded with zeros to one width, with another extension."""
    before, after = old.encode(ENCODING), new.encode(ENCODING)
    width = max(len(before), len(after)) + 1
    return fields.replace(before.ljust(width, b"\0"), after.ljust(width, b"\0"))


class TarPieces(Sequence[Sample | None]):
    """The samples of the shard at `location` that lie between the `borders` in `data`. Keys begin with `folder`."""

    def __init__(self, location: str, folder: str, data: memoryview, borders: list[int]) -> None:
        self._location, self._folder, self._data, self._borders = location, folder, data, borders
        # In this view, a file's bytes begin at the offset of its header.
        self._contents = data[BLOCKSIZE:]
        # For each sample its key, if `_columns` describe it. They are read for the first sample that is asked for.
        self._keys: list[str | None] = []
        self._columns: list[Column] = []

    def __len__(self) -> int:
        return len(self._borders) - 1

    def __getitem__(self, number: Any) -> Any:
        if (key := (self._keys or self._read_keys())[number]) is None:
            start, stop = self._borders[number], self._borders[number + 1]
            return self._read_headers(start, stop) or self.read_as_archive(start, stop)
        sample: Sample = {"__key__": key}
        for extension, starts, stops in self._columns:
            sample[extension] = member = CopiedMember()
            member._stem, member._extension = key, extension
            member._data = member._unread = self._contents[starts[number] : stops[number]].tobytes()
        return sample

    def _read_keys(self) -> list[str | None]:
        self._keys = [None] * len(self)
        with suppress(ValueError, struct.error):
            self._keys = (len(self) >= _FEWEST_IN_COLUMN and self._read_columns()) or self._keys
        return self._keys

    def _read_columns(self) -> list[str | None] | None:
        """Most shards have the same files in each sample. Read the first header of all samples, then the second."""
        data, at, ends = self._data, self._borders[:-1], self._borders[1:]
        count, keys, first_names = len(at), list[str](), b""
        while all(map(lt, at, ends)):
            if data[at[0] + _KIND] == _PAX:
                leads, records, beyond, *rows = zip(*map(_fields_after_pax, repeat(data), at), strict=True)
                if leads.count(_PAX) < count or any(beyond) or b"".join(records).translate(None, _IN_TIMES):
                    return None
                at = [offset + 1024 for offset in at]
            else:
                rows = list(zip(*map(_fields, repeat(data), at), strict=True))
            fields, digits, kinds, prefixes = rows
            names, plain = b"".join(fields), _plain_name(fields[0].decode(ENCODING))
            if plain is None or kinds.count(_REGULAR) < count or any(prefixes):
                return None
            if any(plain[2] == extension for extension, _, _ in self._columns):
                return None
            if not self._columns:
                first_names, text = names, b"\0".join([field.partition(b"\0")[0] for field in fields]).decode(ENCODING)
                keys, extensions = split_names(text.split("\0"))
                if extensions.count(plain[2]) < count or "\\" in text or "\0__" in text:
                    return None
            elif names != _with_extension(first_names, self._columns[0][0], plain[2]):
                return None
            self._columns.append((plain[2], at, stops := list(map(add, at, map(int, digits, repeat(8))))))
            at = [stop + (2 * 512 - 1) & -512 for stop in stops]
        if at == ends:
            return list(map(self._folder.__add__, keys))
        # A sample that has further files, or the end of the archive after it, is read by itself.
        return [self._folder + key if own == end else None for key, own, end in zip(keys, at, ends, strict=True)]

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
                elif not (kind or any(field)):
                    # The end of the archive.
                    return sample
                else:
                    found: tuple[list[str], list[int], list[int]] = ([], [], [])
                    scan(None, at, stop, 1, found, bytes(data[at : at + 4 * BLOCKSIZE]), at)
                    (name,), (start,), (size,) = found
                if (parts := _plain_name(name + "\0")) is None:
                    return None
                key, extension = self._folder + parts[1], parts[2]
                if sample.setdefault("__key__", key) != key or extension in sample:
                    return None
                sample[extension] = member = CopiedMember()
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
