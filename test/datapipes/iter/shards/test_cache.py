import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest

from support.http_server import Resource, http_server
from support.served_shards import keys, serve_folder, share, take_bytes_asked, write_counted
from support.shards import tar_bytes
from torchdata.datapipes.__main__ import main
from torchdata.datapipes._io.stores import FileChanged
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.cache.locking import locked
from torchdata.datapipes.iter.shards import cache
from torchdata.datapipes.iter.shards.cache import BLOCK_BYTES, BlockCache, CachedSource, object_key

STORED = Path(__file__).parent / "stored"
CACHE = {"cache": "cache", "cache_bytes": 1 << 30}
FORK = multiprocessing.get_context("fork")


class Source:
    version = "1"

    def __init__(self, data):
        self.data, self.size, self.reads, self.announced = data, len(data), [], []

    def pread(self, size, offset):
        self.reads.append(offset)
        return self.data[offset : offset + size]

    def will_need(self, offset, size):
        self.announced.append(offset)


def name_of(number):
    return f"blocks-2/{number:032x}-0/0-1"


def content_of(number):
    return bytes([number % 256]) * (number % 7 * 9000)


def bytes_in(folder):
    total = 0
    for path in Path(folder).rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def test_a_second_epoch_downloads_nothing(request):
    expected = write_counted(".", [800, 50])
    assert main(["index", "."]) == 0
    server = serve_folder(request, ".")
    for epoch in range(2):
        pipe = TarSamples(f"{server.url}/{{0..1}}.tar?X-Amz-Signature={epoch}", shuffle=True, **CACHE).set_seed(epoch)
        take_bytes_asked(server)
        assert sorted(key for number in range(3) for key in keys(share(pipe, 3, number))) == expected
        assert bool(take_bytes_asked(server)) == (epoch == 0)


def test_a_changed_object_is_not_served_from_the_cache(request):
    server = serve_folder(request, ".")
    for text in b"old", b"new":
        url = server.add("/0.tar", Resource(tar_bytes([("a.txt", text)])))
        assert [sample[".txt"].read() for sample in TarSamples(url, counts={"0.tar": 1}, **CACHE)] == [text]


def test_objects_that_differ_only_in_their_query_are_kept_apart():
    assert object_key("https://host/get?id=1", 5, "v") != object_key("https://host/get?id=2", 5, "v")


def test_an_object_without_a_version_is_not_cached(request):
    expected = write_counted(".", [3])
    pipe = TarSamples(serve_folder(request, ".", validator=None).url + "/0.tar", counts={"0.tar": 3}, **CACHE)
    with pytest.warns(UserWarning, match="does not cache"):
        assert keys(pipe) == expected
    assert not bytes_in("cache")


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_stored_formats_are_read_and_the_last_is_written():
    key = object_key("https://user:password@host/0.tar?id=1&sig=2", 5, '"v1"')
    for stored in "cache-1", "cache-2":
        shutil.copytree(STORED / stored, stored)
        assert CachedSource(Source(b"other"), BlockCache(stored, 1 << 20), key).pread(9, 1) == b"ello"
    CachedSource(Source(b"hello"), BlockCache("new", 1 << 20), key).pread(5, 0)
    assert files_in("new") == files_in("cache-2")
    assert BLOCK_BYTES == 2 << 20


def test_blocks_of_the_first_format_count_towards_the_limit():
    shutil.copytree(STORED / "cache-1", "cache")
    BlockCache("cache", 2 * 4096).put(name_of(0), b"x")
    assert os.listdir("cache/blocks-1") == ["usage"]


def test_ranges_with_any_borders_are_downloaded_once(request):
    server, rng = http_server(request), random.Random(0)
    data = rng.randbytes(3 * BLOCK_BYTES + 5)
    url = server.add("/a", Resource(data))
    for expected in len(data), 0:
        blocks = BlockCache("cache", 1 << 30)
        version = blocks.read_range(url, {}, 0, 1).version
        spans = list(pairwise([0, *sorted(rng.sample(range(2, len(data)), 20)), len(data) + 9]))
        with ThreadPoolExecutor(8) as pool:
            parts = [pool.submit(blocks.read_range, url, {}, *span, version) for span in rng.sample(spans, len(spans))]
        assert sorted(part.result().data for part in parts) == sorted(data[start:stop] for start, stop in spans)
        assert len(server.requests) <= (len(spans) + 2 if expected else 1)
        assert take_bytes_asked(server) == max(expected - 1, 0)


def test_overlapping_ranges_give_the_right_bytes_whatever_is_evicted():
    rng, blocks = random.Random(0), BlockCache("cache", 12 * 4096)
    data = rng.randbytes(60_000)
    for _ in range(300):
        start = rng.randrange(len(data))
        stop = start + rng.randrange(1, 20_000)
        assert blocks.read("a" * 32, start, stop, lambda start, stop: data[start:stop]) == data[start:stop]


def test_cached_ranges_are_of_the_version_that_is_asked_for():
    blocks = BlockCache("cache", 1 << 20)
    Path("a").write_bytes(b"old data")
    old = blocks.read_range("a", {}, 0, 3)
    Path("a").write_bytes(b"new data")
    os.utime("a", (1, 1))
    with pytest.raises(FileChanged):
        blocks.read_range("a", {}, 0, 8, old.version)
    assert (old.data, blocks.read_range("a", {}, 0, 3).data) == (b"old", b"new")


def test_a_dropped_download_is_not_taken_for_the_whole_object():
    dropped, whole = Source(b"hel"), Source(b"hello")
    dropped.size = whole.size = None
    for source in dropped, whole:
        assert CachedSource(source, BlockCache("cache", 1 << 20), "a" * 32).pread(9, 0) == source.data


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: b"?" + data[1:], None])
def test_only_a_damaged_or_missing_block_is_fetched_again(damage):
    data, blocks = random.Random(0).randbytes(2 * BLOCK_BYTES + 100), BlockCache("cache", 1 << 30)
    assert CachedSource(Source(data), blocks, "a" * 32).pread(1 << 40, 0) == data
    path = Path("cache", "blocks-2", f"{'a' * 32}-0", f"{BLOCK_BYTES}-{2 * BLOCK_BYTES}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    for expected in [BLOCK_BYTES], []:
        source = Source(data)
        cached = CachedSource(source, blocks, "a" * 32)
        cached.will_need(0, 1 << 40)
        assert cached.pread(2 * BLOCK_BYTES, 50) == data[50:-50]
        assert source.reads == expected
        assert set(source.announced) <= set(expected)


def test_the_least_recently_used_go_first_and_other_files_stay():
    blocks = BlockCache("cache", 11 * 4096)
    for number in range(10):
        blocks.put(name_of(number), b"x")
        os.utime(f"cache/{name_of(number)}", (number, number))
    Path("cache/blocks-2/notes.txt").touch()
    os.utime("cache/blocks-2/notes.txt", (0, 0))
    blocks.get(name_of(0))
    blocks.put(name_of(10), b"x")
    assert [number for number in range(11) if not Path("cache", name_of(number)).exists()] == [1]
    assert Path("cache/blocks-2/notes.txt").exists()


def churn(seed, limit):
    rng, blocks = random.Random(seed), BlockCache("cache", limit)
    while True:
        number = rng.randrange(100)
        if blocks.get(name_of(number)) not in (None, content_of(number)):
            os._exit(1)
        blocks.put(name_of(number), content_of(number))


def test_the_bound_holds_under_several_processes_that_are_killed():
    rng, limit, fullest = random.Random(0), 300_000, 0
    for round_ in range(8):
        writers = [FORK.Process(target=churn, args=(3 * round_ + number, limit)) for number in range(3)]
        try:
            for writer in writers:
                writer.start()
            for _ in range(5):
                time.sleep(rng.uniform(0, 0.02))
                for writer in writers:
                    os.kill(writer.pid, signal.SIGSTOP)
                    os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                fullest = max(fullest, bytes_in("cache"))
                for writer in writers:
                    os.kill(writer.pid, signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.02))
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
        assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 3
    assert limit / 2 < fullest <= limit
    blocks = BlockCache("cache", limit)
    blocks.put(name_of(200), b"after")
    assert blocks.get(name_of(200)) == b"after"
    assert not Path("cache/blocks-2/draft").exists()


def read_on_a_full_disk(expected):
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.warns(UserWarning, match="cannot add to the cache in .*cache: File too large") as caught:
        assert keys(TarSamples(".", counts={"0.tar": 30, "1.tar": 30}, **CACHE)) == expected
    assert len(caught) == 1


def test_a_full_disk_costs_only_a_warning():
    reader = FORK.Process(target=read_on_a_full_disk, args=(write_counted(".", [30, 30]),))
    reader.start()
    reader.join()
    assert reader.exitcode == 0
    assert os.listdir("cache/blocks-2") == ["usage"]


def test_a_stopped_writer_holds_up_the_others_only_once(monkeypatch):
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
    blocks = BlockCache("cache", 1 << 20)
    blocks.put(name_of(0), b"x")
    with locked("cache/blocks-2/lock", 1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        blocks.put(name_of(1), b"x")
        blocks.put(name_of(2), b"x")
        assert blocks.get(name_of(0)) == b"x"
    assert ["keeps it locked" in str(warning.message) for warning in caught] == [True]
