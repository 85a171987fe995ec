"""Opening, listing and writing files by URL alone."""

import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.http_server import Resource, http_server
from support.resources import wait_until
from support.stores import read_object, s3_bucket, write_object
from torchdata.datapipes._io.stores import (
    FileChanged,
    RangesIgnored,
    glob_urls,
    list_urls,
    open_source,
    read_range,
)

BLOCK = 1 << 16
DATA = random.Random(0).randbytes(40 * BLOCK + 5)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch, short_retries):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(24 * BLOCK))


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, tmp_path):
    if request.param == "s3":
        s3_bucket(request, {"data/": b""})
    return {"local": f"{tmp_path}/", "memory": f"memory://{tmp_path}/", "s3": "s3://bucket/data/"}[request.param]


def test_writing_reading_and_listing(root):
    files = {"b.tar": DATA, "a.tar": b"", "a.json": b"1", "sub/c.tar": b"2", "sub/deep/d.tar": b"3"}
    for name, data in files.items():
        write_object(root + name, data)
    assert [read_object(root + name) for name in files] == [DATA, b"", b"1", b"2", b"3"]
    assert list_urls(root) == list_urls(root[:-1]) == [root + name for name in ("a.json", "a.tar", "b.tar")]
    assert glob_urls(root + "a.*") == [root + "a.json", root + "a.tar"]
    assert glob_urls(root + "s?b/*.tar") == [root + "sub/c.tar"]
    assert glob_urls(root + "**/[b-d].tar") == [root + name for name in ("b.tar", "sub/c.tar", "sub/deep/d.tar")]
    assert list_urls(root + "gone") == glob_urls(root + "gone/**") == []
    with pytest.raises(FileNotFoundError, match="gone"):
        read_object(root + "gone")


def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    for name in "a/0.tar", "b/0.tar":
        write_object(f"memory://{tmp_path}/{name}", b"")
    ls = MemoryFileSystem.ls

    def refusing(fs, path, *arguments, **options):
        if path.endswith("/b"):
            raise PermissionError(path)
        return ls(fs, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", refusing)
    with pytest.raises(PermissionError):
        glob_urls(f"memory://{tmp_path}/**/*.tar")


def test_a_source_is_one_version(root):
    write_object(root + "a", DATA)
    with closing(open_source(root + "a")) as source:
        assert (source.size, source.serves_ranges, source.pread(9, len(DATA) - 3)) == (len(DATA), True, DATA[-3:])
        write_object(root + "a", DATA[::-1])
        with closing(open_source(root + "a")) as newer:
            assert None is not source.version != newer.version
        with pytest.raises(OSError, match="has changed"):
            source.pread(9, 0)
    with pytest.raises(ValueError, match="closed"):
        source.pread(9, 0)


def test_ranges_of_one_version(root):
    write_object(root + "a", DATA)
    data, size, version = read_range(root + "a", {}, 5, 50)
    assert (data, size) == (DATA[5:50], len(DATA))
    assert read_range(root + "a", {}, size - 3, size + 9, version) == (DATA[-3:], size, version)
    write_object(root + "a", DATA[::-1])
    with pytest.raises(FileChanged, match="a has changed"):
        read_range(root + "a", {}, 5, 50, version)
    with pytest.raises(FileNotFoundError, match="gone"):
        read_range(root + "gone", {}, 0, 1)


def test_a_range_is_one_request_over_a_kept_connection(request):
    server = http_server(request)
    url = server.add("/a", Resource(DATA))
    assert [read_range(url, {}, at, at + 9).data for at in (0, 70, 20)] == [DATA[at : at + 9] for at in (0, 70, 20)]
    assert (len(server.requests), len(server.clients)) == (3, 1)
    assert read_range(server.add("/drops", Resource(DATA, drops=[5, 0])), {}, 7, 99).data == DATA[7:99]
    with pytest.raises(RangesIgnored):
        read_range(server.add("/whole", Resource(DATA, ranges=False, drops=[9], stalls=True)), {}, 0, 99)


def test_a_range_beyond_the_end_is_empty_unless_the_file_has_changed(root):
    write_object(root + "a", b"")
    assert read_range(root + "a", {}, 0, 9)[:2] == (b"", 0)
    write_object(root + "a", DATA)
    version = read_range(root + "a", {}, 0, 1).version
    assert read_range(root + "a", {}, len(DATA), len(DATA) + 9, version).data == b""
    write_object(root + "a", b"short")
    with pytest.raises(FileChanged):
        read_range(root + "a", {}, 50, 99, version)


def test_ranges_from_many_threads_and_a_fork(request):
    server = http_server(request)
    url = server.add("/a", Resource(DATA))
    version = read_range(url, {}, 0, 1).version

    def check(at):
        assert read_range(url, {}, at, at + 999, version).data == DATA[at : at + 999]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, range(0, 100_000, 1000)))
    connections = len(server.clients)
    child = multiprocessing.get_context("fork").Process(target=check, args=(7,))
    child.start()
    child.join()
    assert connections <= 16 and (child.exitcode, len(server.clients)) == (0, connections + 1)


@pytest.mark.parametrize("budget", [0, 24 * BLOCK])
def test_replicas_with_different_etags(request, monkeypatch, budget):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(budget))
    server, data = http_server(request), DATA[: 3 * BLOCK]
    url = server.add("/a", lambda _: Resource(data, validator=None, headers={"ETag": f'"{len(server.requests) % 2}"'}))
    with closing(open_source(url)) as source:
        assert source.pread(len(data), 0) == data
        assert [read_range(url, {}, 5, 9, source.version).data for _ in range(2)] == [data[5:9]] * 2


def test_the_last_range_names_its_end(request):
    """A public Azure container answers an open range with the whole blob."""
    server = http_server(request)
    assert read_object(server.add("/a", Resource(DATA))) == DATA
    assert not any(headers["Range"].endswith("-") for headers in server.request_headers)


@pytest.mark.parametrize(("framing", "size"), [("chunked", 4), ("close", None)])
def test_only_a_proven_end_gives_a_size(request, framing, size):
    url = http_server(request).add("/a", Resource(b"data", ranges=False, framing=framing))
    with closing(open_source(url)) as source:
        assert (source.size, source.pread(9, 0), source.size) == (None, b"data", size)


def asked(server):
    spans = (headers["Range"][6:].split("-") for headers in server.request_headers[1:])
    return sorted((int(first), int(last or len(DATA) - 1) + 1) for first, last in spans)


def test_only_what_is_announced_is_fetched(request):
    server = http_server(request)
    start, stop = 1000, 30 * BLOCK
    with closing(open_source(server.add("/a", Resource(DATA)))) as source:
        source.will_need(start, stop - start)
        pieces = [source.pread(min(5000, stop - at), at) for at in range(start, stop, 5000)]
    assert b"".join(pieces) == DATA[start:stop] and server.request_headers[0]["Range"] == "bytes=0-0"
    starts, stops = zip(*asked(server), strict=True)
    assert (*starts, stop) == (start, *stops) and len(starts) == 30


def test_a_window_that_moves_with_each_read_makes_few_requests(request):
    server = http_server(request)
    with closing(open_source(server.add("/a", Resource(DATA)))) as source:
        for at in range(0, len(DATA), 4096):
            source.will_need(at, 8 * BLOCK)
            assert source.pread(4096, at) == DATA[at : at + 4096]
    assert len(server.requests) < 50


@pytest.mark.parametrize("ranges", [True, False])
def test_reads_and_announcements_in_any_order(request, ranges):
    server, rng = http_server(request), random.Random(0)
    with closing(open_source(server.add("/a", Resource(DATA, ranges=ranges)))) as source:
        assert source.serves_ranges == ranges
        for _ in range(25):
            source.will_need(rng.randrange(len(DATA)), rng.randrange(9 * BLOCK))
            size, offset = rng.choice([0, 1, 999, 3 * BLOCK]), rng.randrange(len(DATA) + BLOCK)
            assert source.pread(size, offset) == DATA[offset : offset + size]


@pytest.mark.parametrize("announced", [True, False])
def test_closing_wakes_a_reader_in_another_thread(request, announced):
    server, errors = http_server(request), []
    source = open_source(server.add("/a", Resource(DATA, drops=[None, 0], stalls=True)))
    source.will_need(0, 100 * announced)

    def read():
        with pytest.raises((OSError, ValueError), match="closed") as caught:
            source.pread(100, 0)
        errors.append(caught.value)

    threading.Thread(target=read, daemon=True).start()
    wait_until(lambda: len(server.requests) == 2)
    source.close()
    wait_until(lambda: errors)


def test_http_errors_options_and_what_it_cannot_do(request):
    server = http_server(request)
    url = server.add("/a", lambda handler: Resource(b"data", status=200 if "X-Team" in handler.headers else 403))
    assert read_object(url, {"headers": {"X-Team": "blue"}}) == b"data"
    with pytest.raises(PermissionError, match="403"):
        open_source(url)
    with pytest.raises(FileNotFoundError, match="/gone"):
        read_object(f"{server.url}/gone")
    with pytest.raises(ValueError, match="no listings"):
        list_urls(server.url)
    with pytest.raises(ValueError, match="only for reading"):
        write_object(url, b"")
