"""Reading local shards into the page cache, and across the end of a shard."""

import errno
import gzip
import io
import mmap
import os
import tarfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from support.resources import no_leaks, wait_until
from support.shards import tar_bytes, write_tar
from support.tars import contents, events, forked, noise, opened, settle
from torchdata.datapipes._io.sources import READ_AHEAD_VARIABLE
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar import loader, read_ahead

pytestmark = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="the page cache cannot be probed")
MEBIBYTE = 1 << 20
COUNT = 400
# With its header, each member takes 128 KiB, so the shard has 50 MiB.
MEMBER = bytes(128 * 1024 - 512)


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = write_tar(tmp_path_factory.mktemp("shard") / "s.tar", [(f"{n:03}.bin", MEMBER) for n in range(COUNT)])
    settle(path)
    return path


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    monkeypatch.setenv(READ_AHEAD_VARIABLE, str(64 * MEBIBYTE))


class Device:
    """Makes every file seem to be on a slow mount, and notes the reads into the cache. They wait while it is held."""

    def __init__(self, monkeypatch):
        self.reads, self.running, self._preadv = [], threading.Event(), os.preadv
        self.running.set()
        self.held_from = 0
        monkeypatch.setattr(read_ahead, "is_cached", lambda *_: None)
        monkeypatch.setattr(read_ahead, "_CACHED_READ_SECONDS", 0)
        monkeypatch.setattr(os, "preadv", self._read)
        self.futures = []

        def submit(*arguments):
            self.futures.append(ThreadPoolExecutor.submit(*arguments))
            return self.futures[-1]

        monkeypatch.setattr(read_ahead._Pool, "submit", submit)
        monkeypatch.setattr(read_ahead, "_pools", weakref.WeakValueDictionary())

    def _read(self, number, buffers, offset):
        self.reads.append((offset, offset + len(buffers[0])))
        assert offset < self.held_from or self.running.wait(20)
        return self._preadv(number, buffers, offset)

    def hold(self, offset):
        self.held_from = offset
        self.running.clear()

    def settled(self):
        self.running.set()
        wait_until(lambda: all(future.done() for future in self.futures))
        return sorted(self.reads)


@pytest.fixture
def device(monkeypatch):
    device = Device(monkeypatch)
    device.settled()
    yield device
    device.settled()


def pieces(start, stop):
    return [(at, min(at + MEBIBYTE, stop)) for at in range(start, stop, MEBIBYTE)]


def test_the_probe_tells_cold_from_cached(shard):
    resource = pytest.importorskip("resource")
    with open(shard, "rb", buffering=0) as file:
        os.fsync(number := file.fileno())

        def answers(*, read):
            os.posix_fadvise(number, 0, 0, os.POSIX_FADV_DONTNEED)
            os.pread(number, 32 * MEBIBYTE * read, 0)
            return {read_ahead.is_cached(number, at) for at in range(70_000, 32 * MEBIBYTE, MEBIBYTE)}

        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if None in answers(read=True) or resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks < 32_768:
            pytest.skip("this file system keeps its files in memory, or does not tell")
        # The kernel may evict a page, or have it read, at any moment. So one try proves nothing.
        wait_until(lambda: answers(read=True) == {True})
        wait_until(lambda: False in answers(read=False))


def test_a_long_request_sends_its_bytes_to_the_null_device(tmp_path, monkeypatch):
    (path := tmp_path / "data").write_bytes(data := noise(3 * MEBIBYTE))
    monkeypatch.setattr(os, "devnull", null := tmp_path / "null")
    with open(path, "rb") as file:
        read_ahead._fetch(mock.Mock(number=file.fileno()), 100, 100 + 2 * MEBIBYTE, memoryview(b""))
    assert null.read_bytes() == data[100 : 100 + 2 * MEBIBYTE]


def test_a_shard_on_a_cold_disk_is_cached_ahead_of_its_reader_and_within_the_budget(shard, device, monkeypatch):
    sent = []
    monkeypatch.setattr(read_ahead, "is_cached", lambda *_: False)
    monkeypatch.setattr(os, "sendfile", lambda _out, _in, offset, size: sent.append((offset, offset + size)) or size)
    expected = [(at, at + 4 * MEBIBYTE) for at in range(0, 32 * MEBIBYTE, 4 * MEBIBYTE)]
    with no_leaks():
        members = iter(opened([shard]).load_from_tar())
        next(members)
        assert set(expected[:2]) <= set(sent)
        assert (device.settled(), sorted(sent)) == ([], expected)
        del members


def test_a_cached_shard_starts_no_request(shard, monkeypatch):
    monkeypatch.setattr(read_ahead, "is_cached", lambda *_: True)
    with mock.patch.object(read_ahead, "_Pool", side_effect=AssertionError):
        assert len(list(opened([shard] * 2).load_from_tar())) == 2 * COUNT


def test_every_byte_is_requested_once_in_each_pass(shard, device):
    members = opened([shard]).load_from_tar()
    for passes in (1, 2):
        assert len(list(members)) == COUNT
        assert device.settled() == sorted(pieces(0, os.path.getsize(shard)) * passes)


def test_a_compressed_shard_is_read_ahead(tmp_path, device):
    (path := tmp_path / "s.tgz").write_bytes(gzip.compress(tar_bytes([("a.bin", noise(3_000_000))]), 0))
    assert contents(opened([path]).load_from_tar()) == [("a.bin", noise(3_000_000))]
    assert device.settled() == pieces(0, path.stat().st_size)


@pytest.mark.parametrize(("total", "shares"), [(64, [32, 32, 21, 16]), (8, [4, 4]), (0, [0])])
def test_files_share_the_budget(shard, device, monkeypatch, total, shares):
    monkeypatch.setenv(READ_AHEAD_VARIABLE, str(total * MEBIBYTE))
    passes = []
    for share in shares:
        device.reads.clear()
        passes.append(iter(opened([shard]).load_from_tar()))
        next(passes[-1])
        assert device.settled() == pieces(0, share * MEBIBYTE)


def test_leaving_a_pass_cancels_its_requests_and_waits_for_none(shard, device):
    device.hold(8 * MEBIBYTE)
    with no_leaks():
        members = iter(opened([shard]).load_from_tar())
        next(members)
        wait_until(lambda: len(device.reads) == 8 + read_ahead._THREADS)
        members.close()
        assert device.settled() == pieces(0, (8 + read_ahead._THREADS) * MEBIBYTE)
    assert not read_ahead._pools


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_goes_on_without_its_parents_threads(shard, device):
    device.hold(8 * MEBIBYTE)
    members = iter(opened([shard]).load_from_tar())
    next(members)
    wait_until(lambda: len(device.reads) == 8 + read_ahead._THREADS)

    def rest_is_read():
        device.held_from = float("inf")
        return len(list(members)) == COUNT - 1

    with forked(rest_is_read):
        device.running.set()


def test_reading_goes_on_after_failed_requests_and_without_threads(shard, device, monkeypatch):
    device._preadv = mock.Mock(side_effect=OSError(errno.EIO, "Input/output error"))
    assert len(list(opened([shard]).load_from_tar())) == COUNT
    assert device.settled() == pieces(0, os.path.getsize(shard))
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    assert len(list(opened([shard]).load_from_tar())) == COUNT


def test_a_mount_without_a_page_cache_is_read_once_as_a_stream(tmp_path, device, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", mock.Mock(side_effect=OSError(errno.ENODEV, "No such device")))
    path = write_tar(tmp_path / "s.tar", [("a.bin", b"data")])
    members = list(opened([path]).load_from_tar())
    os.truncate(path, 0)
    assert contents(members) == [("a.bin", b"data")]
    assert device.settled() == []


class Remote(io.BytesIO):
    """A stream as the storage pipes open it."""

    def __init__(self, data, size):
        super().__init__(data)
        self.byte_source = mock.Mock(size=size)


def log_of(pipe, inputs):
    """Each member's path and the input's own events, in the order in which they happen."""
    log = []

    def taken():
        for item in inputs:
            log.append("taken")
            if isinstance(item, Exception):
                raise item
            yield item

    last = events(pipe.process_items(taken()), lambda item: log.append(item[0]))[-1]
    return log if last[0] == "item" else [*log, last[0]]


def test_the_next_shard_is_opened_at_one_position_whatever_is_cached(shard, monkeypatch):
    pipe = opened([shard] * 2).load_from_tar()
    logs = [log_of(pipe, pipe.datapipe) for _ in range(2)]
    device = Device(monkeypatch)
    assert logs[0] == logs[1] == log_of(pipe, pipe.datapipe)
    assert device.settled() == sorted(pieces(0, os.path.getsize(shard)) * 2)
    # In steps of 64 members, before the first step that ends within 32 MiB of the shard's end.
    assert [at for at, event in enumerate(logs[0]) if event == "taken"] == [0, 1 + 128]


def test_the_next_shard_is_read_ahead_before_its_turn(tmp_path, shard, device):
    members = iter(opened([write_tar(tmp_path / "small.tar", [("a.txt", noise(20_000))]), shard]).load_from_tar())
    assert "small.tar" in next(members)[0]
    assert device.settled()[-1] == (31 * MEBIBYTE, 32 * MEBIBYTE)


@pytest.mark.parametrize("size", [50 * MEBIBYTE, None])
def test_the_next_remote_shard_is_announced_and_closed_if_the_pass_is_left(shard, size):
    streams = [Remote(Path(shard).read_bytes(), size), Remote(b"", 0), Remote(b"", 0)]
    members = IterableWrapper([]).load_from_tar().process_items(("s", stream) for stream in streams)
    next(members)
    assert not streams[1].byte_source.will_need.called
    for _ in range(COUNT - 1):
        next(members)
    streams[1].byte_source.will_need.assert_called_once_with(0, 32 * MEBIBYTE)
    members.close()
    assert [stream.closed for stream in streams] == [True, True, False]


@pytest.mark.parametrize(("second", "raised"), [(KeyError("no such shard"), "KeyError"), ("no pair", "TypeError")])
def test_an_error_of_the_input_waits_for_its_turn(tmp_path, second, raised):
    path = write_tar(tmp_path / "s.tar", [("a.txt", noise(20_000)), ("b.txt", noise(20_000))])
    files = opened([path])
    log = log_of(files.load_from_tar(), [*files, second])
    assert log == ["taken", "taken", f"{path}/a.txt", f"{path}/b.txt", raised]


def test_a_damaged_next_shard_is_reported_in_its_turn(tmp_path):
    (tmp_path / "bad.tar").write_bytes(b"junk" * 200)
    members = iter(
        opened([write_tar(tmp_path / "s.tar", [("a", noise(20_000))]), tmp_path / "bad.tar"]).load_from_tar()
    )
    assert next(members)[1].read() == noise(20_000)
    with pytest.raises(tarfile.ReadError, match=r"bad\.tar"):
        next(members)


@pytest.mark.parametrize("reason", ["a user's function", "no budget", "an unknown stream"])
def test_nothing_is_taken_early(tmp_path, monkeypatch, reason):
    path = write_tar(tmp_path / "s.tar", [("a.txt", noise(20_000))])
    files = opened([path] * 2)
    if reason == "no budget":
        monkeypatch.setenv(READ_AHEAD_VARIABLE, "0")
    pipe = (files.map(tuple) if reason == "a user's function" else files).load_from_tar()
    inputs = opened([path] * 2, "download") if reason == "an unknown stream" else files
    assert log_of(pipe, inputs) == ["taken", f"{path}/a.txt"] * 2


def test_the_graph_is_asked_once_in_a_pass(tmp_path):
    path = write_tar(tmp_path / "s.tar", [("a.txt", noise(20_000))])
    with mock.patch.object(loader, "may_read_ahead", wraps=loader.may_read_ahead) as asked:
        assert len(list(opened([path] * 4).load_from_tar())) == 4
    assert asked.call_count == 1
