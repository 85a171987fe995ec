"""A shard that is read from its start, with the checksum of what has been read."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torchdata.datapipes._io.redaction import error_like
from torchdata.datapipes._io.sources import ByteSource, read_ahead_bytes
from torchdata.datapipes._io.stores import open_source
from torchdata.datapipes.iter.shards.cache import BlockCache, CachedSource, object_key, warn_of_no_version
from torchdata.datapipes.iter.shards.index import crc32
from torchdata.datapipes.iter.shards.locations import is_local

S = TypeVar("S", bound="Stream")

_CHUNK_BYTES = 1 << 20
# The streams that are open in this process. They share its budget for reading ahead.
_open: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)


class _LocalFile:
    """A `ByteSource` that leaves reading ahead to the kernel."""

    size: int | None
    version: str | None = None

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def pread(self, size: int, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def will_need(self, offset: int, size: int) -> None:
        pass

    def close(self) -> None:
        self._file.close()


class Stream:
    """A `ByteSource` for one pass over a shard. It decides by itself how far to read ahead."""

    def __init__(
        self, location: str, options: Mapping[str, Any], cache: BlockCache | None = None, *, tolerant: bool
    ) -> None:
        # What a parser calls in place of raising for damage, if that is tolerated.
        self.on_skip = self._note_damage if tolerant else None
        self.is_damaged = False
        # Whether a reader may open the file by itself instead.
        self.is_in_place = is_local(location) and cache is None
        options = {} if is_local(location) else options
        source: ByteSource = _LocalFile(location) if self.is_in_place else open_source(location, options)
        if cache is not None and source.version is not None:
            source = CachedSource(source, cache, object_key(location, source.size, source.version))
        elif cache is not None:
            warn_of_no_version()
        self._source, self.size, self.version = source, source.size, source.version
        # How many bytes from the start have been read, and their checksum.
        self.position = self.checksum = 0
        self._announced = 0
        self._failure: OSError | None = None
        _open.add(id(self))

    def pread(self, size: int, offset: int) -> bytes:
        while self.position < offset and self.read(min(offset - self.position, _CHUNK_BYTES)):
            pass
        # It grows with what has been read, so that a look at the first samples does not fetch the whole budget.
        ahead = min(max(offset - _CHUNK_BYTES, _CHUNK_BYTES // 2), read_ahead_bytes() // max(len(_open), 2))
        if ahead and self._announced < offset + size + ahead // 2:
            start, self._announced = max(offset, self._announced), offset + size + ahead
            self._source.will_need(start, self._announced - start)
        try:
            data = self._source.pread(size, offset)
        except OSError as error:
            self._failure = error
            raise
        if offset <= self.position < offset + len(data):
            new = memoryview(data)[self.position - offset :]
            self._add_to_checksum(new)
            self.position += len(new)
        return data

    def _add_to_checksum(self, data: memoryview) -> None:
        self.checksum = crc32(data, self.checksum)

    def read(self, size: int) -> bytes:
        return self.pread(size, self.position)

    def finish(self) -> None:
        """Read what is left, so that `position` and `checksum` are those of the whole shard."""
        while self.read(_CHUNK_BYTES):
            pass

    def _note_damage(self) -> None:
        self._raise_failure()
        self.is_damaged = True

    def _raise_failure(self) -> None:
        """A parser takes an outage of the store for damage, but the shard may be sound."""
        if (failure := self._failure) is not None:
            self._failure = None
            # A copy, since the parser's error has the original as its cause.
            raise error_like(failure, str(failure)) from failure

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, Exception) and error is not self._failure:
            self._raise_failure()

    def will_need(self, offset: int, size: int) -> None:
        pass

    def close(self) -> None:
        _open.discard(id(self))
        self.on_skip = None
        self._source.close()
