"""Local ranges, read from the page cache or past it."""

import errno
import os
import random
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.served_shards import keys, write_counted
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.shards import disk, reading
from torchdata.datapipes.iter.shards.buffers import Buffers
from torchdata.datapipes.iter.shards.threads import RequestPool

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct reads")
DATA = random.Random(0).randbytes((5 << 20) + 777)


@pytest.fixture
def direct(monkeypatch):
    """For each read, whether it was direct. No byte seems to be cached."""
    try:
        os.close(os.open("probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    Path("data").write_bytes(DATA)
    reads, preadv = [], os.preadv

    def noted(number, *arguments):
        reads.append(bool(fcntl.fcntl(number, fcntl.F_GETFL) & os.O_DIRECT))
        return preadv(number, *arguments)

    monkeypatch.setattr(os, "preadv", noted)
    monkeypatch.setattr(disk, "is_cached", lambda *_: False)
    monkeypatch.setattr(reading, "_PATIENCE_SECONDS", -1)
    return reads


def read_ahead(reader, start, stop):
    with closing(RequestPool(1)) as pool:
        return pool.submit(reader.read, "data", start, stop).result()


@pytest.mark.parametrize("answer", [False, True, None], ids=["cold", "cached", "mount"])
def test_any_range_has_its_bytes_and_only_a_cold_disk_is_read_directly(direct, monkeypatch, answer):
    monkeypatch.setattr(disk, "is_cached", lambda *_: answer)
    rng, size, reader = random.Random(0), len(DATA), disk.Disk(Buffers(), len(DATA))
    spans = [(0, 1), (0, size), (4095, 4097), (4096, 8192), (size - 1, size)]
    spans += [sorted(rng.sample(range(size), 2)) for _ in range(20)]
    views = [read_ahead(reader, start, stop) for start, stop in spans]
    assert list(map(bytes, views)) == [DATA[start:stop] for start, stop in spans]
    assert read_ahead(reader, size - 5, size + 1) is None
    assert set(direct) == {answer is False}


@pytest.mark.parametrize(("data_bytes", "stays_direct"), [(1 << 20, False), (1 << 60, True)])
def test_a_disk_that_keeps_the_reader_waiting_fills_the_cache_if_the_data_may_fit(direct, data_bytes, stays_direct):
    reader = disk.Disk(Buffers(), data_bytes)
    for seconds in 0.1, 1000:
        reader.note_wait(seconds)
        assert read_ahead(reader, 5, 9) == DATA[5:9]
    assert direct == [True, stays_direct]


def test_a_pass_tells_the_disk_of_its_waits(direct, monkeypatch):
    expected, preadv = write_counted(".", [40] * 12), os.preadv
    assert main(["index", "."]) == 0
    direct.clear()
    monkeypatch.setattr(disk, "_SECONDS_WAITED", 0)
    monkeypatch.setattr(disk, "_PART_WAITED", 0)
    monkeypatch.setattr(os, "preadv", lambda *arguments: time.sleep(0.02) or preadv(*arguments))
    pipe = TarSamples(".", shuffle=True)
    assert sorted(keys(pipe)) == sorted(expected) and True in direct
    direct.clear()
    assert sorted(keys(pipe)) == sorted(expected) and set(direct) == {False}


def test_a_file_system_that_refuses_direct_reads_is_asked_once(direct, monkeypatch):
    expected, preadv = write_counted(".", [40] * 3), os.preadv
    assert main(["index", "."]) == 0
    direct.clear()

    def refusing(*arguments):
        count = preadv(*arguments)
        if direct[-1]:
            raise OSError(errno.EINVAL, "Invalid argument")
        return count

    monkeypatch.setattr(reading, "_LOCAL_THREADS", 1)
    monkeypatch.setattr(os, "preadv", refusing)
    assert keys(TarSamples(".")) == expected
    assert direct == [False, True, False]


def test_lookups_and_passes_without_threads_fill_the_cache(direct, monkeypatch):
    expected = write_counted(".", [40] * 3)
    assert main(["index", "."]) == 0
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", "0")
    assert keys([(pipe := TarSamples("."))[7], *pipe]) == [expected[7], *expected]
    assert set(direct) == {False}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_a_direct_read_that_goes_astray_is_no_damage(direct, monkeypatch, on_error):
    expected, preadv = write_counted(".", [40] * 3), os.preadv
    assert main(["index", "."]) == 0

    def astray(number, buffers, *others):
        count = preadv(number, buffers, *others)
        buffers[0][1000:1010] = bytes(range(10))
        return count

    monkeypatch.setattr(os, "preadv", astray)
    assert keys(TarSamples(".", on_error=on_error)) == expected
