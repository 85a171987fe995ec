"""The ways in which a tar can reach `load_from_tar`, for its tests."""

import bz2
import gzip
import io
import lzma
import os
import random
import warnings
from pathlib import Path

import pytest
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes.iter import IterableWrapper


class Download(io.RawIOBase):
    """Bytes that come forwards only and a few at a time, like the body of an HTTP response."""

    def __init__(self, data):
        self._data = io.BytesIO(data)
        self.taken = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        if self.closed:
            raise ValueError("read of closed file")
        count = self._data.readinto(memoryview(buffer)[:30_001])
        self.taken += count
        return count


def zstd(data):
    return pytest.importorskip("zstandard").ZstdCompressor(write_checksum=True).compress(data)


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}
# A plain file is read by position; everything else is read forwards.
WAYS = ("file", "download", "gz")


def as_download(path):
    return path, StreamWrapper(Download(Path(path).read_bytes()))


def as_gzip(path):
    return path, io.BytesIO(gzip.compress(Path(path).read_bytes(), 1))


def opened(paths, way="file"):
    listed = IterableWrapper([str(path) for path in paths])
    return listed.open_files("b") if way == "file" else listed.map({"download": as_download, "gz": as_gzip}[way])


def contents(members):
    """The name and bytes of each member, read only once the pass is over."""
    return [(os.path.basename(path), stream.read()) for path, stream in list(members)]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def settle(*paths):
    """Make files old enough for their members' offsets to be remembered."""
    for path in paths:
        os.utime(path, (1e9, 1e9))


def events(items, read):
    """All that iterating gives, in order: items, warnings, and the error if there is one."""
    log = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: log.append(("warning", str(message)))
        try:
            for item in items:
                log.append(("item", read(item)))
        except Exception as error:
            log.append((type(error).__name__, error.args[0]))
    return log
