"""The ways in which a tar can reach `load_from_tar`, for its tests."""

import bz2
import gzip
import io
import lzma
import os
import random
import tarfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import strategies as st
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


class Remote:
    """A `ByteSource` that notes which bytes are asked for."""

    version = None

    def __init__(self, path):
        self.data = Path(path).read_bytes()
        self.size = len(self.data)
        self.reads, self.announced = [], []

    def pread(self, size, offset):
        self.reads.append((offset, offset + size))
        return self.data[offset : offset + size]

    def will_need(self, offset, size):
        self.announced.append((offset, offset + size))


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


PARTS = st.sampled_from(
    ["a", "b", "a.jpg", "a.json", "b.x.y", "._a.jpg", "猫.txt", "a\\b.c", "l" * 70, "m" * 96 + ".txt", "n" * 510]
)
MEMBERS = st.fixed_dictionaries(
    {
        "name": st.builds(
            str.__add__, st.sampled_from(["", "", "./"]), st.lists(PARTS, min_size=1, max_size=2).map("/".join)
        ),
        "size": st.sampled_from([0, 1, 511, 512, 513, 2048, 2560, 5000]),
        "mtime": st.sampled_from([0, 1_700_000_000, 1_700_000_000.5, 1_700_000_000.1234567]),
        "type": st.sampled_from([tarfile.REGTYPE] * 8 + [tarfile.AREGTYPE, tarfile.DIRTYPE, tarfile.LNKTYPE]),
        "pax_headers": st.sampled_from(
            [{}, {}, {}, {"atime": "1.5", "ctime": "2"}, {"comment": "mtime=1"}, {"uname": "a\nb", "uid": "7"}]
        ),
    }
)


@st.composite
def archives(draw):
    file = io.BytesIO()
    form = draw(st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]))
    members = draw(st.lists(MEMBERS, min_size=1, max_size=10))
    shared = draw(st.sampled_from([{}, {}, {"comment": "a commit"}, {"path": "same.txt"}]))
    if form == tarfile.USTAR_FORMAT:
        members = [{**fields, "name": fields["name"].replace("n" * 510, "n")} for fields in members]
    with tarfile.open(fileobj=file, mode="w", format=form, pax_headers=shared) as tar:
        for number, fields in enumerate(members):
            info = tarfile.TarInfo()
            for field, value in fields.items():
                setattr(info, field, value)
            if not info.isreg():
                info.name, info.size, info.linkname = "entry", 0, members[0]["name"][:99]
            tar.addfile(info, io.BytesIO(noise(info.size, number)))
    return file.getvalue()


@st.composite
def maybe_damaged(draw):
    data = bytearray(draw(archives()))
    used = len(data.rstrip(b"\0"))
    at = draw(st.integers(0, used // 512)) * 512 + draw(st.sampled_from([0, 2, 9, 124, 135, 150, 155, 156, 345, 511]))
    damage = draw(st.sampled_from(["none", "cut", "byte", "byte under a right checksum"]))
    if damage == "cut":
        del data[at:]
    elif damage != "none":
        data[at] = draw(st.sampled_from(b"\0 -7x\x80"))
        start = at - at % 512
        if damage != "byte" and data.startswith(b"ustar", start + 257):
            data[start + 148 : start + 156] = b"%06o\0 " % tarfile.calc_chksums(data[start : start + 512])[0]
    return bytes(data)


@contextmanager
def forked(check):
    """Fork now; once the block has run, the child must find `check()` true."""
    wait, signal = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(signal)
            os.read(wait, 1)
            os._exit(not check())
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.close(signal)
        os.close(wait)
        status = os.waitpid(child, 0)[1]
    assert status == 0
