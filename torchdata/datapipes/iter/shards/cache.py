"""A bounded cache of shards' bytes in a local folder, shared by any number of processes. This is a stored format.

A block is any range of an object's bytes that does not cross a multiple of `BLOCK_BYTES`, so that exactly what was
requested can be kept. `FOLDER/blocks-2/KEY-N/START-STOP` is its file. KEY is a digest of the object's name, size and
version, and N counts stretches of 32 MiB, which keeps the folders quick to list. The file holds the block's bytes, and
then a CRC-32 of its path under FOLDER and those bytes. It appears by a rename, never changes, and goes by an unlink, so
readers take no lock: a block that is missing or damaged is fetched again.

`FOLDER/blocks-1/KEY-START` are the blocks of release 0.1.0. Each starts at a multiple of `BLOCK_BYTES`, and its CRC-32
covers only the last part of its path. They are read and evicted like the others.

Writers take turns under a lock. The file `usage` is never below what the blocks take, because it is raised before a
block is written and lowered after blocks are removed. So a writer may be killed at any moment.
"""

import hashlib
import os
import re
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from torchdata.datapipes._io import stores
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.cache.locking import LockTimeout, locked

BLOCK_BYTES = 2 << 20
_FOLDER_BYTES = 32 << 20
_BLOCK_NAME = re.compile(r"blocks-1/[0-9a-f]{32}-\d+|blocks-2/[0-9a-f]{32}-\d+/(?:(\d+)-(\d+)|size)")
# What a file system allots at a time. One is set aside for `usage`.
_PAGE_BYTES = 4096
_LOCK_SECONDS = 5.0
# After a failure, so that a full disk or a stopped process does not slow down every block.
_PAUSE_SECONDS = 60.0
# The parameters of S3, Google Cloud, CloudFront and Azure that differ between two signed URLs of one object.
_SIGNING = re.compile(
    r"(?i)(?:x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eptrv]|spr|sk(?:oid|tid|[tesv]))="
)
# Waiting for the lock between processes means polling, so the threads of one process queue here first.
_writing = PerProcess(threading.Lock)


def object_key(location: str, size: int | None, version: str) -> str:
    if location.lower().startswith(("http://", "https://")):
        url = urlsplit(location)
        query = "&".join(part for part in url.query.split("&") if not _SIGNING.match(part))
        location = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}?{query}"
    elif "://" not in location:
        location = os.path.abspath(location)
    return hashlib.sha256(f"{location}\0{size}\0{version}".encode(errors="surrogatepass")).hexdigest()[:32]


def warn_of_no_version() -> None:
    warnings.warn(
        "The `cache` does not cache files whose store gives no ETag or time of change, since it could not tell when "
        "they are stale.",
        stacklevel=1,
    )


def _folder(key: str, offset: int) -> str:
    return f"blocks-2/{key}-{offset // _FOLDER_BYTES}"


def _checksum(name: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.removeprefix("blocks-1/").encode())).to_bytes(4, "little")


def _allotted(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class BlockCache:
    """Blocks in at most `limit` bytes, for any thread. The least recently used go first."""

    def __init__(self, folder: str, limit: int) -> None:
        self._root = folder
        self._room = limit - _PAGE_BYTES
        self._paused_until = 0.0
        # The size and version that each location was last seen with.
        self._seen: dict[str, stores.Part] = {}

    def read_range(
        self, location: str, options: stores.Options, start: int, stop: int, version: str | None = None
    ) -> stores.Part:
        """As `stores.read_range`, but only what the cache lacks is downloaded.

        Without `version`, a request for one byte first asks the store which version it has now.
        """
        seen = self._seen.get(location)
        if seen is None or version not in (seen.version, None) or (version is None and seen.version is not None):
            seen = self._seen[location] = stores.read_range(location, options, 0, 1, version)
        if seen.version is None or seen.size is None:
            warn_of_no_version()
            return stores.read_range(location, options, start, stop, version)

        def fetch(start: int, stop: int) -> bytes:
            return stores.read_range(location, options, start, stop, seen.version).data

        key = object_key(location, seen.size, seen.version)
        return seen._replace(data=self.read(key, start, min(stop, seen.size), fetch))

    def read(self, key: str, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """A range of the object `key`. Each gap between its blocks is fetched with one call, and added to the cache."""
        parts: list[bytes | memoryview] = []
        for low, high, name in [*self.blocks(key, start, stop), (stop, stop, "")]:
            if high <= start:
                continue
            data = self.get(name) if name else b""
            if data is None:
                continue
            if start < low:
                parts.append(fetched := fetch(start, low))
                self._add(key, start, fetched)
                if len(fetched) < low - start:
                    break
                start = low
            if part := memoryview(data)[start - low : stop - low]:
                parts.append(data if len(part) == len(data) else part)
                start += len(part)
            if start == stop:
                break
        return b"".join(parts)

    def blocks(self, key: str, start: int, stop: int) -> list[tuple[int, int, str]]:
        """The start, stop and name of each stored block that overlaps a range, in order."""
        found = []
        for offset in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            with suppress(OSError):
                name = f"blocks-1/{key}-{offset}"
                found.append((offset, offset + os.path.getsize(self._path(name)) - 4, name))
        for offset in range(start - start % _FOLDER_BYTES, stop, _FOLDER_BYTES):
            folder = _folder(key, offset)
            with suppress(OSError):
                for entry in os.listdir(self._path(folder)):
                    if (match := _BLOCK_NAME.fullmatch(f"{folder}/{entry}")) and match[1]:
                        found.append((int(match[1]), int(match[2]), match[0]))
        return sorted(block for block in found if block[0] < stop and start < block[1])

    def _add(self, key: str, start: int, data: bytes) -> None:
        stop = start + len(data)
        for border in range(start - start % BLOCK_BYTES, stop if data else 0, BLOCK_BYTES):
            low, high = max(border, start), min(border + BLOCK_BYTES, stop)
            self.put(f"{_folder(key, low)}/{low}-{high}", data[low - start : high - start])

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def get(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.read(max(os.fstat(file.fileno()).st_size - 4, 0))
                is_sound = file.read(4) == _checksum(name, data)
        except OSError:
            return None
        # The folder may be another user's, or read-only.
        with suppress(OSError):
            if is_sound:
                os.utime(path)
            else:
                os.unlink(path)
        return data if is_sound else None

    def put(self, name: str, data: bytes) -> None:
        """Store a block. A failure to write is a warning, since it only makes later epochs slower."""
        size, checksum = _allotted(len(data) + 4), _checksum(name, data)
        with _writing():
            if size > self._room or time.monotonic() < self._paused_until:
                return
            try:
                os.makedirs(self._path("blocks-2"), exist_ok=True)
                with locked(self._path("blocks-2/lock"), _LOCK_SECONDS) as exclusive:
                    if not exclusive:
                        self._pause("its file system has no locks. Choose a folder on a local disk")
                    elif not os.path.exists(self._path(name)):
                        self._reserve(size)
                        self._write(name, data, checksum)
            except FileNotFoundError:
                # The folder was deleted just now, and the next block makes it again.
                pass
            except LockTimeout:
                self._pause("another process keeps it locked")
            except OSError as error:
                self._pause(f"{error.strerror or error}. Choose another `cache`, or a `cache_bytes` that fits the disk")

    def _pause(self, reason: str) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        warnings.warn(f"Reading goes on, but cannot add to the cache in {self._root}: {reason}.", stacklevel=1)

    def _write(self, name: str, data: bytes, checksum: bytes) -> None:
        draft = self._path("blocks-2/draft")
        try:
            # A killed writer may have left it, and as another user's.
            with suppress(FileNotFoundError):
                os.unlink(draft)
            with open(draft, "xb") as file:
                file.write(data)
                file.write(checksum)
            os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
            os.replace(draft, self._path(name))
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def _reserve(self, size: int) -> None:
        with open(os.open(self._path("blocks-2/usage"), os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            text = file.read(20)
            usage = int(text) if len(text) == 20 and text.isdigit() else None
            if usage is None or usage + size > self._room:
                usage = self._evict(size)
            file.seek(0)
            file.write(b"%020d" % (usage + size))

    def _evict(self, size: int) -> int:
        """Make room for `size` bytes, and return what the blocks take then."""
        blocks = []
        for folder in ["blocks-1", *(f"blocks-2/{name}" for name in os.listdir(self._path("blocks-2")))]:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._path(folder)) as entries:
                for entry in entries:
                    if _BLOCK_NAME.fullmatch(f"{folder}/{entry.name}"):
                        with suppress(FileNotFoundError):
                            status = entry.stat()
                            blocks.append((status.st_mtime_ns, entry.path, _allotted(status.st_size)))
        usage = sum(block[2] for block in blocks)
        if usage + size > self._room:
            # A tenth more than is needed, so that the folder is seldom listed.
            target = min(self._room - size, self._room * 9 // 10)
            for _, path, freed in sorted(blocks):
                if usage <= target:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                # This removes the block's folder only if it is empty now.
                with suppress(OSError):
                    os.rmdir(os.path.dirname(path))
                usage -= freed
        return usage


class CachedSource:
    """A `ByteSource` that reads `source` through the cache, `BLOCK_BYTES` at a time."""

    def __init__(self, source: ByteSource, cache: BlockCache, key: str) -> None:
        self.size, self.version = source.size, source.version
        self._source, self._cache, self._key = source, cache, key
        self._last: tuple[int, bytes] = (-1, b"")
        # A short block never stands for the end of the object, since a dropped download may have left it. So where
        # the store tells no size, the size that a whole download has shown is kept too.
        self._size_name = f"{_folder(key, 0)}/size"
        self._end = self.size if self.size is not None else int(cache.get(self._size_name) or 1 << 62)

    def _fetch(self, start: int, stop: int) -> bytes:
        data = self._source.pread(stop - start, start)
        if len(data) < stop - start and self._source.size is not None:
            self._cache.put(self._size_name, b"%d" % self._source.size)
        return data

    def _spans(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        stop = min(offset + size, self._end)
        for start in range(offset - offset % BLOCK_BYTES, stop if stop > offset else 0, BLOCK_BYTES):
            yield start, min(start + BLOCK_BYTES, self._end)

    def pread(self, size: int, offset: int) -> bytes:
        parts = []
        for start, stop in self._spans(offset, size):
            if start != self._last[0]:
                self._last = start, self._cache.read(self._key, start, stop, self._fetch)
            parts.append(self._last[1][max(offset - start, 0) : offset + size - start])
            if len(self._last[1]) < BLOCK_BYTES:
                break
        return b"".join(parts)

    def will_need(self, offset: int, size: int) -> None:
        # Without a size there are no ranges, and so nothing is fetched ahead.
        for start, stop in self._spans(offset, size) if self.size is not None else ():
            if start != self._last[0] and not self._cache.blocks(self._key, start, stop):
                self._source.will_need(start, stop - start)

    def close(self) -> None:
        self._last = -1, b""
        self._source.close()
