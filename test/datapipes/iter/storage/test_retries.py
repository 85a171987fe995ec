"""Remote reads in bad minutes: retries, giving up, and skipping."""

import io
import random
import socket
import tarfile
import threading
import time
from email.utils import formatdate

import pytest
import requests

from support.errors import all_text_of
from support.http_server import Resource
from support.resources import wait_until
from support.stores import fsspec_store, point_boto_at
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes._io.sources import source_of
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import decode_sample

DATA = random.Random(0).randbytes(500_000)


@pytest.fixture(autouse=True)
def retry_time(monkeypatch):
    """The usual minute of retries, with pauses too short to notice, and blocks of 64 KB."""
    monkeypatch.delenv("TORCHDATA_RETRY_SECONDS", raising=False)
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(24 << 16))
    monkeypatch.setattr("torchdata.datapipes._io.retries._FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("torchdata.datapipes._io.retries._FIRST_CONTACT_SECONDS", 60)
    monkeypatch.setattr("torchdata.datapipes._io.retries._silent_since", {})


@pytest.fixture(params=["http", "s3"])
def reader(request, server):
    """Makes the pipe that opens the files of these names, which the server has under /bucket."""
    if request.param == "s3":
        point_boto_at(request, server.url)

    def read(names, timeout=20, then=lambda urls: urls, **options):
        if request.param == "http":
            urls = IterableWrapper([f"{server.url}/bucket/{name}" for name in names])
            return then(urls).read_from_http(timeout=timeout, **options)
        urls = IterableWrapper([f"s3://bucket/{name}" for name in names])
        return then(urls).load_files_by_s3(request_timeout_ms=timeout * 1000, **options)

    return read


def contents(pipe):
    return [stream.read() for _, stream in pipe]


def test_busy_replies_are_retried_and_logged(server, reader, caplog):
    statuses = [503, 429, 408, 500, 502, 504]
    server.add("/bucket/a", lambda _: Resource(status=statuses.pop(0)) if statuses else Resource(DATA))
    state = random.getstate()
    assert contents(reader("a")) == [DATA]
    assert "bucket/a failed: 503 Service Unavailable. Retrying" in caplog.text
    assert random.getstate() == state


@pytest.mark.parametrize("status", [401, 403, 404])
def test_refusals_fail_at_once(server, reader, status):
    server.add("/bucket/a", Resource(status=status))
    with pytest.raises(OSError, match="bucket/a"):
        contents(reader("a"))
    assert len(server.requests) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(server, reader, as_date):
    ready = []

    def answer(_):
        if not ready:
            ready.append(int(time.time() + 1.3) if as_date else time.time() + 1)
        elif time.time() >= ready[0]:
            return Resource(b"data")
        return Resource(status=429, headers={"Retry-After": formatdate(ready[0], usegmt=True) if as_date else "1"})

    server.add("/bucket/a", answer)
    assert contents(reader("a")) == [b"data"]
    assert len(server.requests) == 2


def test_a_spent_rate_limit_is_waited_out_beyond_the_time_for_retries(server, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0.2")
    times = []

    def answer(_):
        times.append(time.monotonic())
        is_spent = times[-1] < times[0] + 1
        return Resource(status=429, headers={"RateLimit": '"resolvers";r=0;t=1'}) if is_spent else Resource(b"data")

    assert contents(IterableWrapper([server.add("/a", answer)]).read_from_http()) == [b"data"]
    assert len(times) == 2


@pytest.mark.parametrize("seconds", ["0", "0.2"])
def test_the_time_for_retries_can_be_set(server, reader, monkeypatch, seconds):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", seconds)
    server.add("/bucket/a", Resource(status=503, headers={"Retry-After": 3600}))
    with pytest.raises(OSError, match=r"503.*bucket/a|bucket/a.*503"):
        contents(reader("a"))
    assert len(server.requests) == (1 if seconds == "0" else 2)


def test_a_bad_time_is_named(server, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "1m")
    with pytest.raises(ValueError, match="TORCHDATA_RETRY_SECONDS must be a number of seconds"):
        list(IterableWrapper([server.add("/a", Resource(b""))]).read_from_http(skip_on_error=True))


@pytest.mark.timeout(30)
def test_only_a_host_that_has_answered_is_waited_for(server, monkeypatch):
    monkeypatch.setattr("torchdata.datapipes._io.retries._FIRST_CONTACT_SECONDS", 0.05)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(requests.ConnectionError, match="refused"):
            list(IterableWrapper(["http://{}:{}/a".format(*bound.getsockname())]).read_from_http())
    back = time.monotonic() + 0.5
    urls = [
        server.add("/a", Resource(b"a")),
        server.add("/b", lambda _: Resource(b"b") if time.monotonic() > back else None),
    ]
    assert contents(IterableWrapper(urls).read_from_http()) == [b"a", b"b"]


@pytest.mark.parametrize("behaviour", [{}, {"framing": "chunked"}, {"validator": "Last-Modified"}], ids=str)
def test_a_short_range_is_not_the_end(server, reader, behaviour):
    server.add("/bucket/a", Resource(DATA, longest_range=30_000, **behaviour))
    assert contents(reader("a")) == [DATA]


def test_an_outage_that_was_over_before_the_reader_came_is_no_error(server, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0")
    down = [True]
    url = server.add("/a", lambda _: Resource(DATA, status=503 if down and len(server.requests) > 1 else 200))
    ((_, stream),) = IterableWrapper([url]).read_from_http()
    source_of(stream).will_need(0, len(DATA))
    wait_until(lambda: not any(thread.name == "torchdata-read-ahead" for thread in threading.enumerate()))
    assert len(server.requests) > 1
    down.clear()
    assert stream.read() == DATA


def test_an_outage_that_lasts_is_an_error_by_name(server, reader, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0.1")
    server.add("/bucket/a", lambda _: Resource(DATA, status=503 if len(server.requests) > 1 else 200))
    with pytest.raises(ConnectionError, match=r"bucket/a stopped after 65536 of 500000 bytes.*503"):
        contents(reader("a"))


def shard(numbers):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for number in numbers:
            for extension, data in ("bin", random.Random(number).randbytes(5000)), ("cls", b"%d" % number):
                info = tarfile.TarInfo(f"{number}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def checked_number(sample):
    number = int(sample[".cls"].read())
    assert sample[".bin"].read() == random.Random(number).randbytes(5000)
    return number


SHARDS = {f"{index}.tar": shard(range(index * 100, index * 100 + 100)) for index in range(4)}


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_comes_once_and_in_order_from_an_unreliable_server(server, reader, workers):
    rng, faults = random.Random(workers), set()

    def answer(handler):
        body, cut = SHARDS[handler.path.rpartition("/")[2]], rng.randrange(1, 60_000)
        replies = {
            "none": Resource(body),
            "hang up": None,
            "refuse": Resource(status=rng.choice([429, 500, 503])),
            "drop": Resource(body, drops=[cut], framing=rng.choice(["length", "chunked", "close"])),
            "stall": Resource(body, drops=[cut], stalls=True),
            "shorten": Resource(body, longest_range=cut),
        }
        unseen = [fault for fault in replies if fault not in faults]
        fault = unseen[0] if unseen else rng.choices(list(replies), [5, 2, 2, 3, 0.5, 3])[0]
        faults.add(fault)
        return replies[fault]

    for name in SHARDS:
        server.add(f"/bucket/{name}", answer)
    streams = reader(SHARDS, timeout=0.3, then=lambda urls: urls.sharding_filter())
    service = MultiProcessingReadingService(workers, multiprocessing_context="fork") if workers else None
    with DataLoader2(streams.load_from_tar().webdataset().map(checked_number), reading_service=service) as loader:
        numbers = list(loader)
    in_turns = [start + 100 * worker + n for start in (0, 200) for n in range(100) for worker in (0, 1)]
    assert numbers == (in_turns if workers else list(range(400)))
    assert len(faults) == 6


@pytest.mark.parametrize("asynchronous", [True, False])
def test_the_same_from_an_unreliable_file_system(request, asynchronous):
    store, rng = (
        fsspec_store(request, {f"b/{name}": data for name, data in SHARDS.items()}, asynchronous),
        random.Random(0),
    )

    def before_read(start, stop):
        if rng.random() < 0.3:
            raise rng.choice([ConnectionAbortedError(), TimeoutError()])
        return rng.choice([stop, rng.randint(start, stop), start])

    store.before_read = before_read
    streams = IterableWrapper([f"blobs://b/{name}" for name in SHARDS]).open_files_by_fsspec("rb")
    assert list(streams.load_from_tar().webdataset().map(checked_number)) == list(range(400))


def test_skipping_gives_up_after_a_run_of_failures(server, reader):
    server.add("/bucket/a", Resource(b"data"))
    with pytest.warns(UserWarning, match="bucket/x.*skipping") as warned:
        assert contents(reader("xxaxxa", skip_on_error=True, max_consecutive_failures=3)) == [b"data"] * 2
    assert sum("skipping" in str(warning.message) for warning in warned) == 4
    endless = reader("x", then=lambda urls: urls.cycle(), skip_on_error=True, max_consecutive_failures=3)
    with pytest.warns(UserWarning, match="skipping"), pytest.raises(RuntimeError, match=r"after 3 files.*bucket/x"):
        contents(endless)


def test_skipping_with_fsspec(request):
    fsspec_store(request, {"b/a": b"data"})
    urls = IterableWrapper(["blobs://b/gone", "blobs://b/a"])
    with pytest.warns(UserWarning, match="blobs://b/gone.*skipping"):
        assert contents(urls.open_files_by_fsspec("rb", skip_on_error=True)) == [b"data"]
    with pytest.raises(RuntimeError, match="max_consecutive_failures"):
        contents(urls.open_files_by_fsspec("rb", skip_on_error=True, max_consecutive_failures=1))


def quote_the_key(sample):
    raise ValueError(f"bad {sample['__key__']}")


def test_a_signature_reaches_no_log_or_error(server, caplog):
    statuses = [503]
    url = server.add("/a.tar", lambda _: Resource(status=statuses.pop()) if statuses else Resource(shard(range(2))))
    samples = IterableWrapper([f"{url}?Signature=SE/SECRET"]).read_from_http().load_from_tar().webdataset()
    failing = [quote_the_key, lambda sample: decode_sample(sample, {".bin": int})]
    for pipe in [*map(samples.map_or_skip, failing), samples.map(lambda sample: 1 / 0)]:
        with DataLoader2(pipe) as loader, pytest.raises(Exception, match=r"a\.tar\?\.\.\./") as caught:
            list(loader)
        assert "SECRET" not in all_text_of(caught.value)
    assert "503" in caplog.text and "map_or_skip skips" in caplog.text and "SECRET" not in caplog.text
