import gzip
import io
import random
import socket
import sys
import zlib

import pytest
import requests

from support.errors import all_text_of
from support.http_server import Resource
from support.resources import no_leaks
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import decode_sample

DATA = random.Random(0).randbytes(300_000)


def opened(url, **options):
    ((_, stream),) = IterableWrapper([url]).read_from_http(**options)
    return stream


def test_streams_are_files_that_outlive_the_pass(server):
    stream = opened(server.add("/a", Resource(b"one\ntwo\nthree")))
    assert (stream.read(2), stream.readline(), stream.tell()) == (b"on", b"e\n", 4)
    assert list(io.TextIOWrapper(stream)) == ["two\n", "three"]


def test_options_reach_the_server_over_one_connection(server):
    url = server.add("/a", Resource(b"data"))
    pipe = IterableWrapper([url] * 3).read_from_http(headers={"X-Team": "blue"}, params={"v": 2})
    assert [(name, stream.read()) for name, stream in pipe] == [(url, b"data")] * 3
    assert (server.requests[0], server.request_headers[0]["X-Team"], len(server.clients)) == ("/a?v=2", "blue", 1)


def test_a_connection_closed_before_the_reply_is_tried_again(server):
    replies = [None, Resource(b"data")]
    assert opened(server.add("/a", lambda _: replies.pop(0))).read() == b"data"


def test_an_unread_stream_gives_up_its_connection(server):
    url = server.add("/a", Resource(DATA))
    with no_leaks():
        stream = opened(url)
        stream.close()


ENCODERS = [
    ("gzip", gzip.compress),
    ("GZip", lambda data: gzip.compress(data[:10]) + gzip.compress(data[10:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data)[2:-4]),
    ("deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
    ("zstd", lambda data: pytest.importorskip("zstandard").compress(data)),
    ("utf-8", bytes),
]


@pytest.mark.parametrize(("encoding", "encode"), ENCODERS)
def test_content_encoding_is_undone_across_a_drop(server, encoding, encode):
    url = server.add("/a", Resource(encode(DATA), headers={"Content-Encoding": encoding}, drops=[100_000]))
    assert opened(url).read() == DATA


@pytest.mark.parametrize(
    ("encoding", "body", "problem"),
    [("gzip", gzip.compress(DATA)[:-20], "stopped in the middle"), ("gzip", DATA, "damaged"), ("br", b"xyz", "'br'")],
    ids=["cut", "damaged", "unsupported"],
)
def test_bad_content_encoding(server, encoding, body, problem):
    url = server.add("/a", Resource(body, headers={"Content-Encoding": encoding}, framing="close"))
    with pytest.raises(OSError, match=problem) as caught:
        [stream.read() for _, stream in IterableWrapper([url]).read_from_http()]
    assert url in str(caught.value)


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
def test_drops_are_resumed_as_long_as_bytes_come(server, framing, validator):
    url = server.add("/a", Resource(DATA, validator=validator, framing=framing, drops=[0, 0] + [1000] * 8))
    assert opened(url).read() == DATA
    assert server.request_headers[-1]["Range"] == "bytes=8000-299999"


def test_a_size_that_only_a_later_reply_tells_ends_the_download(server):
    replies = [Resource(DATA, ranges=False, framing="chunked", drops=[1000])]
    url = server.add("/a", lambda _: replies.pop() if replies else Resource(DATA, longest_range=200_000))
    stream = opened(url)
    assert (stream.read(), len(server.requests)) == (DATA, 3)


def test_a_stall_is_resumed(server):
    assert opened(server.add("/a", Resource(DATA, drops=[1000], stalls=True)), timeout=0.5).read() == DATA


def test_resuming_without_a_validator_compares_the_bytes(server):
    assert opened(server.add("/a", Resource(DATA, validator=None, drops=[1000, 500, 2000]))).read() == DATA


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_server_without_ranges_is_read_again_from_the_start(server, framing):
    assert opened(server.add("/a", Resource(DATA, ranges=False, framing=framing, drops=[1000, 50]))).read() == DATA


def test_a_range_that_the_user_asked_for_is_resumed(server):
    url = server.add("/a", Resource(DATA, drops=[100]))
    assert opened(url, headers={"Range": "bytes=50-999"}).read() == DATA[50:1000]


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ({"ranges": False, "next_body": DATA[::-1]}, "has changed"),
        ({"ranges": False, "next_body": DATA[::-1], "validator": None, "framing": "chunked"}, "has changed"),
        ({"next_body": DATA[::-1]}, "has changed"),
        ({"next_body": DATA[::-1], "validator": "Last-Modified"}, "has changed"),
        ({"next_body": DATA[::-1], "validator": None}, "has changed"),
        ({"next_body": DATA[::-1], "validator": None, "headers": {"ETag": 'W/"same"'}}, "has changed"),
        ({"next_body": DATA + b"more", "validator": None}, "has changed"),
        ({"drops": [1000] + [0] * 50}, ""),
    ],
)
def test_a_download_that_cannot_resume_fails_by_name(server, behaviour, reason):
    url = server.add("/a", Resource(DATA, **{"drops": [1000], **behaviour}))
    with pytest.raises(ConnectionError, match=f"{url} stopped after 1000.*{reason}"):
        [stream.read() for _, stream in IterableWrapper([url]).read_from_http()]


def test_a_failed_stream_does_not_go_on_after_a_hole(server):
    url = server.add("/a", Resource(DATA, ranges=False, drops=[1000], next_body=DATA[::-1]))
    stream = opened(url)
    with pytest.raises(ConnectionError, match=url):
        stream.read()
    with pytest.raises(ConnectionError, match=url):
        stream.read(1)


def test_a_silent_server_times_out_by_default(server, monkeypatch):
    monkeypatch.setattr("torchdata.datapipes._io.http_client.DEFAULT_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(requests.Timeout, match=r"/a: timed out"):
        opened(server.add("/a", lambda _: server.stopping.wait() and None))


def test_status_errors_and_skipping(server):
    urls = IterableWrapper([f"{server.url}/gone", server.add("/a", Resource(b"data"))])
    with pytest.raises(requests.HTTPError, match=r"404 Client Error.*/gone") as caught:
        list(urls.read_from_http())
    assert caught.value.response.status_code == 404
    with pytest.warns(UserWarning, match=r"404.*/gone, skipping"):
        assert [stream.read() for _, stream in urls.read_from_http(skip_on_error=True)] == [b"data"]


@pytest.fixture
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield "http://{}:{}".format(*bound.getsockname())


@pytest.mark.parametrize("form", ["read_from_http", "read_from_gdrive"])
@pytest.mark.parametrize("fault", ["status", "refused", "redirect", "loop", "drop", "header", "scheme", "no scheme"])
def test_credentials_stay_out_of_errors_and_warnings(server, refusing, fault, form, recwarn):
    named = {"Content-Disposition": "attachment; filename=a"}
    url = {
        "refused": f"{refusing}/a",
        "redirect": server.add("/r", Resource(status=302, headers={"Location": f"{refusing}/b?sig=SECRET"})),
        "loop": server.add("/l", Resource(status=302, headers={"Location": "/l?sig=SECRET"})),
        "drop": server.add("/d", Resource(DATA, headers=named, drops=[10] + [0] * 50)),
        "scheme": "htp://127.0.0.1/a",
    }.get(fault, f"{server.url}/gone")
    url = url.replace("://", "://me:SECRET@") + "?sig=SECRET"
    urls = IterableWrapper([url.removeprefix("http://") if fault == "no scheme" else url])
    token = "Bearer SECRET\n" if fault == "header" else "Bearer SECRET"
    options = {"headers": {"Authorization": token}, "auth": ("me", "SECRET"), "params": {"key": "SECRET"}}
    with pytest.raises(OSError, match=r"127\.0\.0\.1") as caught:
        [stream.read() for _, stream in getattr(urls, form)(**options)]
    list(getattr(urls, form)(skip_on_error=True, **options))
    warned = [str(warning.message) for warning in recwarn if "skipping" in str(warning.message)]
    assert len(warned) == (fault != "drop" or form == "read_from_http")
    assert "SECRET" not in all_text_of(caught.value) + "".join(warned)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(server, monkeypatch, terminal):
    tqdm = pytest.importorskip("tqdm")
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    assert opened(server.add("/shard.tar", Resource(DATA)) + "?sig=SECRET").read() == DATA
    assert ("shard.tar" in screen.getvalue() and "300k" in screen.getvalue()) == terminal
    assert "SECRET" not in screen.getvalue()


def test_bad_arguments():
    with pytest.raises(ValueError, match="`timeout` must be"):
        IterableWrapper([]).read_from_http(timeout=0)
    with pytest.raises(TypeError, match="needs URLs as strings"):
        opened(("name", "url"))


def test_a_download_can_be_decoded_as_a_field(server):
    stream = opened(server.add("/a.txt", Resource(b"a caption")))
    assert decode_sample({"__key__": "a", ".txt": stream})[".txt"] == "a caption"
