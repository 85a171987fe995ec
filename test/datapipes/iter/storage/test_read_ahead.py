"""Read-ahead of the HTTP, S3 and fsspec openers."""

import copy
import hashlib
import io
import multiprocessing
import random
import threading
import tracemalloc
import zipfile
from types import SimpleNamespace

import pytest

from support.http_server import Resource
from support.resources import no_leaks, wait_until
from support.stores import fsspec_store, point_boto_at
from torchdata.datapipes._io.sources import source_of
from torchdata.datapipes.iter import IterableWrapper

BLOCK = 1 << 16
BUDGET = 24 * BLOCK
DATA = random.Random(0).randbytes(24 * BLOCK + 5)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(BUDGET))


def fetchers():
    return [thread for thread in threading.enumerate() if thread.name == "torchdata-read-ahead"]


def ranges_asked(server):
    spans = (headers.get("Range", "bytes=0-")[6:].split("-") for headers in server.request_headers)
    return sorted((int(first), int(last or len(DATA) - 1) + 1) for first, last in spans)


def only_stream(pipe):
    ((_, stream),) = pipe
    return stream


@pytest.fixture(params=["http", "s3", "fsspec"])
def store(request, server):
    """One file with `DATA`. `on_request(start)` is called before each range is served."""
    store = SimpleNamespace(on_request=lambda start: None, data=DATA, kind=request.param)
    if request.param == "fsspec":
        blobs = fsspec_store(request, {"bucket/a": DATA})

        def before_read(start, stop):
            store.on_request(start)
            return stop

        blobs.before_read = before_read
        store.ranges = lambda: sorted(blobs.reads)
        store.replace = lambda data: blobs.objects.update({"bucket/a": data})
        store.pipe = IterableWrapper(["blobs://bucket/a"]).open_files_by_fsspec("rb")
        return store

    def answer(handler):
        store.on_request(int(handler.headers.get("Range", "bytes=0-")[6:].partition("-")[0]))
        return Resource(store.data)

    url = server.add("/bucket/a", answer)
    store.ranges = lambda: ranges_asked(server)
    store.replace = lambda data: setattr(store, "data", data)
    store.pipe = IterableWrapper([url]).read_from_http()
    if request.param == "s3":
        point_boto_at(request, server.url)
        store.pipe = IterableWrapper(["s3://bucket/a"]).load_files_by_s3()
    return store


def test_ranges_are_fetched_side_by_side_and_each_byte_once(store):
    together = threading.Barrier(4, timeout=20)
    store.on_request = lambda start: BLOCK <= start < 5 * BLOCK and together.wait()
    stream = only_stream(store.pipe)
    assert b"".join(iter(lambda: stream.read(10_000), b"")) == DATA
    starts, stops = zip(*store.ranges(), strict=True)
    assert (*starts, len(DATA)) == (0, *stops) and not together.broken


def test_the_first_bytes_come_before_the_last_are_asked_for(store):
    stream = only_stream(store.pipe)
    assert stream.read(10) == DATA[:10]
    wait_until(lambda: not fetchers())
    assert store.ranges()[-1][1] <= BUDGET // 2


def test_one_budget_serves_all_open_files(store):
    streams = [only_stream(store.pipe) for _ in range(3)]
    for stream in streams:
        source_of(stream).will_need(0, len(DATA))
    wait_until(lambda: not fetchers())
    assert BUDGET // 2 < sum(stop - start for start, stop in store.ranges() if start) <= BUDGET
    # The last has none of the budget, which the others hold and do not use.
    assert [stream.read() == DATA for stream in reversed(streams)] == [True] * 3


def test_a_file_that_changes_while_it_is_read_is_an_error(store):
    stream = only_stream(store.pipe)
    assert stream.read(10) == DATA[:10]
    wait_until(lambda: not fetchers())
    store.replace(DATA[::-1])
    received = [DATA[:10]]
    with pytest.raises(ConnectionError, match=r"bucket/a.*has changed"):
        received.extend(iter(lambda: stream.read(1000), b""))
    assert DATA.startswith(b"".join(received))


def test_a_budget_of_zero_starts_no_thread(store, monkeypatch):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", "0")
    seen = []
    store.on_request = lambda start: seen.extend(fetchers())
    assert only_stream(store.pipe).read() == DATA
    assert not seen and len(store.ranges()) == 1


def test_a_forked_process_and_its_parent_both_read_on(store):
    stream = only_stream(store.pipe)
    assert stream.read(10) == DATA[:10]

    def read_rest():
        assert stream.read() == DATA[10:]
        stream.close()

    child = multiprocessing.get_context("fork").Process(target=read_rest, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    read_rest()


def test_memory_does_not_grow_with_the_file(request):
    fsspec_store(request, {"bucket/a": DATA * 10})
    stream = only_stream(IterableWrapper(["blobs://bucket/a"]).open_files_by_fsspec("rb"))
    tracemalloc.start()
    try:
        assert sum(map(len, iter(lambda: stream.read(BLOCK), b""))) == 10 * len(DATA)
        assert tracemalloc.get_traced_memory()[1] < 2 * BUDGET
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("trouble", [{"drops": [10], "stalls": True}, {"status": 503, "headers": {"Retry-After": 50}}])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_leaving_a_stream_ends_its_threads_and_connections(server, monkeypatch, trouble, ending):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "60")

    def answer(handler):
        first = handler.headers["Range"].startswith("bytes=0-")
        return Resource(DATA) if first else Resource(DATA, **{**trouble, "drops": list(trouble.get("drops", ()))})

    url = server.add("/a", answer)
    # The server keeps its own side of a stalled connection.
    with no_leaks(only_files="stalls" in trouble):
        stream = only_stream(IterableWrapper([url]).read_from_http())
        source_of(stream).will_need(0, len(DATA))
        wait_until(lambda: len(server.requests) >= 12)
        assert fetchers()
        if ending == "close":
            stream.close()
        else:
            del stream


def test_a_failed_read_ends_the_other_requests(server):
    def answer(handler):
        start = int(handler.headers["Range"][6:].partition("-")[0])
        return Resource(DATA, status=403 if start == BLOCK else 200, drops=[10] * (start > BLOCK), stalls=True)

    stream = only_stream(IterableWrapper([server.add("/a", answer)]).read_from_http())
    with pytest.raises(ConnectionError, match="403"):
        stream.read()
    wait_until(lambda: not fetchers(), 5)


def test_an_opener_takes_one_input_for_each_stream(server):
    taken, url = [], server.add("/a", Resource(DATA))
    streams = iter(IterableWrapper([url] * 3).map(lambda url: taken.append(url) or url).read_from_http())
    first, second = next(streams)[1], next(streams)[1]
    assert (first.read(5), second.read(), first.read(), len(taken)) == (DATA[:5], DATA, DATA[5:], 2)


@pytest.mark.parametrize("behaviour", [{"ranges": False}, {"validator": None}], ids=str)
def test_without_ranges_or_a_version_one_connection_brings_all(server, behaviour):
    assert only_stream(IterableWrapper([server.add("/a", Resource(DATA, **behaviour))]).read_from_http()).read() == DATA
    assert len(server.requests) == 1 + ("validator" in behaviour)


def test_a_server_that_stops_serving_ranges_is_not_asked_for_each(server):
    url = server.add("/a", lambda _: Resource(DATA, ranges=len(server.requests) == 1))
    assert only_stream(IterableWrapper([url]).read_from_http()).read() == DATA
    assert len(server.requests) < 18


@pytest.mark.parametrize("status", [400, 416, 501])
def test_a_server_that_refuses_a_range_is_asked_for_none(server, status):
    url = server.add("/a", lambda handler: Resource(DATA, status=status if "Range" in handler.headers else 200))
    assert only_stream(IterableWrapper([url]).read_from_http()).read() == DATA


def test_ranges_go_where_the_redirect_led_until_that_expires(server, monkeypatch):
    # Two blocks at a time. Each request that is under way when the ticket expires asks for a new one.
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(2 * BLOCK))

    def redirect(_):
        ticket = server.requests.count("/a")
        return Resource(status=302, headers={"Location": f"/blob?ticket={ticket}"})

    server.add(
        "/blob", lambda h: Resource(DATA, status=403 if h.path[-2:] == "=1" and len(server.requests) > 8 else 200)
    )
    assert only_stream(IterableWrapper([server.add("/a", redirect)]).read_from_http()).read() == DATA
    assert 2 <= server.requests.count("/a") <= 5


def test_unread_streams_hold_no_connections(server):
    streams = [stream for _, stream in IterableWrapper([server.add("/a", Resource(DATA))] * 4).read_from_http()]
    assert len(server.clients) == 1
    assert all(stream.read() == DATA for stream in streams)


@pytest.mark.parametrize("store", ["s3", "fsspec"], indirect=True)
def test_seeking_at_random(store):
    rng, stream, model = random.Random(1), only_stream(store.pipe), io.BytesIO(DATA)
    for _ in range(20):
        where = rng.choice([(rng.randrange(len(DATA) + 99), 0), (rng.randrange(BLOCK), 1), (-rng.randrange(BLOCK), 2)])
        size = rng.choice([1, 1000, 3 * BLOCK])
        assert (stream.seek(*where), stream.read(size)) == (model.seek(*where), model.read(size))
    if store.kind == "s3":
        assert sum(stop - start for start, stop in store.ranges()) < 2 * len(DATA)


@pytest.mark.parametrize("store", ["s3", "fsspec"], indirect=True)
def test_streams_that_can_seek_can_be_pickled(store):
    stream = only_stream(store.pipe)
    assert stream.read(10) == DATA[:10]
    assert copy.deepcopy(stream).file_obj.read() == DATA[10:]
    assert (stream.getvalue(), stream.read(5)) == (DATA, DATA[10:15])


def test_a_checked_file_is_downloaded_once(store):
    (url,) = store.pipe.source_datapipe
    assert only_stream(store.pipe.check_hash({url: hashlib.sha256(DATA).hexdigest()})).read() == DATA
    assert sum(stop - start for start, stop in store.ranges()) == len(DATA)


def test_a_remote_zip_can_be_read(store):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("member", DATA[: 5 * BLOCK])
    store.replace(file.getvalue())
    assert [stream.read() for _, stream in store.pipe.load_from_zip()] == [DATA[: 5 * BLOCK]]


def test_a_file_system_that_may_not_be_thread_safe_gets_no_threads(request):
    blobs = fsspec_store(request, {"bucket/a": DATA}, asynchronous=False)
    assert only_stream(IterableWrapper(["blobs://bucket/a"]).open_files_by_fsspec("rb")).read() == DATA
    assert blobs.threads == {threading.current_thread()}
    stream = only_stream(IterableWrapper(["blobs://bucket/a"]).open_files_by_fsspec("rb"))
    assert stream.read(10) == DATA[:10]
    blobs.objects["bucket/a"] = DATA[::-1]
    with pytest.raises(ConnectionError, match="has changed"):
        stream.read()


def test_fsspec_text_attributes_and_options_for_open(request):
    fsspec_store(request, {"bucket/a": b"\xf6\n2"})
    urls = IterableWrapper(["blobs://bucket/a"])
    assert list(only_stream(urls.open_files_by_fsspec(kwargs_for_open={"encoding": "latin-1"}))) == ["ö\n", "2"]
    stream = only_stream(urls.open_files_by_fsspec("rb"))
    assert (stream.path, stream.size, source_of(stream).size) == ("bucket/a", 3, 3)
    assert source_of(only_stream(urls.open_files_by_fsspec("rb", kwargs_for_open={"cache_type": "all"}))) is None


@pytest.mark.parametrize("ranges", [True, False])
def test_fsspec_over_http(server, ranges):
    pytest.importorskip("aiohttp")
    url = server.add("/a", Resource(DATA, ranges=ranges, drops=[1000]))
    stream = only_stream(IterableWrapper([url]).open_files_by_fsspec("rb", headers={"X-Team": "blue"}))
    assert (stream.read(), stream.seek(7), stream.read(3)) == (DATA, 7, DATA[7:10])
    assert all(headers["X-Team"] == "blue" for headers in server.request_headers)
    with pytest.raises(FileNotFoundError, match="/gone"):
        list(IterableWrapper([f"{server.url}/gone"]).open_files_by_fsspec("rb"))


def test_a_bad_budget_is_named(server, monkeypatch):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", "64MB")
    with pytest.raises(ValueError, match="TORCHDATA_READ_AHEAD_BYTES must be a whole number of bytes"):
        list(IterableWrapper([server.add("/a", Resource(DATA))]).read_from_http(skip_on_error=True))


def test_a_file_that_moves_while_it_is_read_is_followed(server):
    moved = Resource(status=301, headers={"Location": server.add("/new", Resource(DATA))})
    url = server.add("/a", lambda _: moved if len(server.requests) > 1 else Resource(DATA))
    assert only_stream(IterableWrapper([url]).read_from_http()).read() == DATA
    assert "/new" in server.requests


def test_a_hook_of_the_users_sees_every_range(server):
    seen = []
    urls = IterableWrapper([server.add("/a", Resource(DATA))])
    stream = only_stream(urls.read_from_http(hooks={"response": lambda reply, **_: seen.append(reply.status_code)}))
    assert stream.read() == DATA
    assert seen == [206] * len(server.requests) and len(seen) > 2
