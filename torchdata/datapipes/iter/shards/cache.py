"""A bounded cache of shards' bytes in a local folder, shared by any number of processes. This is a stored format.

`FOLDER/blocks-1/` holds one file for each block, named by a digest of the object's name, size and version, and by the
block's offset. A file is the block's bytes followed by a CRC-32 of its name and those bytes. It appears by a rename,
never changes, and goes by an unlink, so readers take no lock: a block that is missing or damaged is fetched again.

Writers take turns under a lock. The file `usage` is never below what the blocks take, because it is raised before a
block is written and lowered after blocks are removed. So a writer may be killed at any moment.
"""

import hashlib
import os
import re
import time
import warnings
import zlib
from contextlib import suppress
from urllib.parse import urlsplit

from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.cache.locking import LockTimeout, locked

BLOCK_BYTES = 2 << 20
_SUBFOLDER = "blocks-1"
_BLOCK_NAME = re.compile(r"[0-9a-f]{32}-\w+")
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


def object_key(location: str, size: int | None, version: str) -> str:
    if location.lower().startswith(("http://", "https://")):
        url = urlsplit(location)
        query = "&".join(part for part in url.query.split("&") if not _SIGNING.match(part))
        location = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}?{query}"
    elif "://" not in location:
        location = os.path.abspath(location)
    return hashlib.sha256(f"{location}\0{size}\0{version}".encode(errors="surrogatepass")).hexdigest()[:32]


def _checksum(name: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4, "little")


def _allotted(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class BlockCache:
    """Named blocks in at most `limit` bytes. The least recently used go first. A failure to write is a warning."""

    def __init__(self, folder: str, limit: int) -> None:
        self._root = folder
        self._folder = os.path.join(folder, _SUBFOLDER)
        self._room = limit - _PAGE_BYTES
        self._paused_until = 0.0

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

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
        if _allotted(len(data) + 4) > self._room or time.monotonic() < self._paused_until:
            return
        checksum = _checksum(name, data)
        try:
            os.makedirs(self._folder, exist_ok=True)
            with locked(self._path("lock"), _LOCK_SECONDS) as exclusive:
                if not exclusive:
                    self._pause("its file system has no locks. Choose a folder on a local disk")
                elif not self.has(name):
                    self._reserve(_allotted(len(data) + 4))
                    self._write(name, data, checksum)
        except LockTimeout:
            self._pause("another process keeps it locked")
        except OSError as error:
            self._pause(f"{error.strerror or error}. Choose another `cache`, or a `cache_bytes` that fits the disk")

    def _pause(self, reason: str) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        warnings.warn(f"TarSamples reads on, but cannot add to the cache in {self._root}: {reason}.", stacklevel=1)

    def _write(self, name: str, data: bytes, checksum: bytes) -> None:
        draft = self._path("draft")
        try:
            # A killed writer may have left it, and as another user's.
            with suppress(FileNotFoundError):
                os.unlink(draft)
            with open(draft, "xb") as file:
                file.write(data)
                file.write(checksum)
            os.replace(draft, self._path(name))
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def _reserve(self, size: int) -> None:
        with open(os.open(self._path("usage"), os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            text = file.read(20)
            usage = int(text) if len(text) == 20 and text.isdigit() else None
            if usage is None or usage + size > self._room:
                usage = self._evict(size)
            file.seek(0)
            file.write(b"%020d" % (usage + size))

    def _evict(self, size: int) -> int:
        """Make room for `size` bytes, and return what the blocks take then."""
        blocks = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if _BLOCK_NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        blocks.append((status.st_mtime_ns, entry.name, _allotted(status.st_size)))
        usage = sum(block[2] for block in blocks)
        if usage + size > self._room:
            # A tenth more than is needed, so that the folder is seldom listed.
            target = min(self._room - size, self._room * 9 // 10)
            for _, name, freed in sorted(blocks):
                if usage <= target:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(self._path(name))
                usage -= freed
        return usage


class CachedSource:
    """A `ByteSource` that takes whole blocks from the cache, or else from `source`, and then adds them to the cache."""

    def __init__(self, source: ByteSource, cache: BlockCache, key: str) -> None:
        self.size, self.version = source.size, source.version
        self._source, self._cache, self._key = source, cache, key
        self._last: tuple[int, bytes] = (-1, b"")

    def _name(self, start: int) -> str:
        return f"{self._key}-{start}"

    def _starts(self, offset: int, size: int) -> range:
        stop = offset + size if self.size is None else min(offset + size, self.size)
        return range(offset - offset % BLOCK_BYTES, stop if stop > offset else 0, BLOCK_BYTES)

    def _block(self, start: int) -> bytes:
        last_start, data = self._last
        if last_start != start:
            cached = self._cache.get(self._name(start))
            data = self._source.pread(BLOCK_BYTES, start) if cached is None else cached
            if cached is None:
                self._cache.put(self._name(start), data)
            self._last = start, data
        return data

    def pread(self, size: int, offset: int) -> bytes:
        parts = []
        for start in self._starts(offset, size):
            block = self._block(start)
            parts.append(block[max(offset - start, 0) : offset + size - start])
            if len(block) < BLOCK_BYTES:
                break
        return b"".join(parts)

    def will_need(self, offset: int, size: int) -> None:
        for start in self._starts(offset, size):
            if start != self._last[0] and not self._cache.has(self._name(start)):
                self._source.will_need(start, BLOCK_BYTES)

    def close(self) -> None:
        self._last = -1, b""
        self._source.close()
