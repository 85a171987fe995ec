import io
import random
import ssl
import threading
import time
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from support.errors import all_text_of
from support.http_server import Resource, Server, kept, serving
from support.resources import wait_until
from support.stores import point_boto_at, s3_bucket, write_object
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.stores import glob_urls
from torchdata.datapipes.iter import IterableWrapper


def load(url, **options):
    ((_, stream),) = IterableWrapper([url]).load_files_by_s3(**options)
    return stream


def test_a_listing_of_more_than_a_thousand_keys(request):
    keys = [f"train/{index:04}.tar" for index in range(1100)]
    s3_bucket(request, dict.fromkeys([*keys, "train/", "train/notes.txt", "test/0.tar"], b""))
    roots = IterableWrapper(["s3://bucket/train/", "s3://bucket/nothing", "s3://bucket/test"])
    expected = [f"s3://bucket/{key}" for key in [*keys, "train/notes.txt", "test/0.tar"]]
    assert list(roots.list_files_by_s3()) == expected
    assert list(roots.list_files_by_s3(masks=["*.txt", "0000*"])) == [expected[0], expected[-2]]


def test_odd_keys_and_empty_objects(request):
    objects = {"a b+c%20?d#e": b"1", "empty": b"", "größe": b"2"}
    s3_bucket(request, objects)
    pipe = IterableWrapper(["s3://bucket"]).list_files_by_s3().load_files_by_s3()
    assert {url.removeprefix("s3://bucket/"): stream.read() for url, stream in pipe} == objects


@pytest.mark.parametrize("multi_part", [True, False])
def test_a_large_object_can_seek(request, multi_part):
    data = random.Random(0).randbytes(9 << 20)
    s3_bucket(request, {"big": data})
    stream = load("s3://bucket/big", buffer_size=1 << 20, multi_part_download=multi_part)
    assert not isinstance(stream.file_obj, io.BytesIO)
    assert stream.read() == data
    assert stream.seek(5) == 5 and stream.read(3) == data[5:8]


def test_missing_things_are_named(request):
    s3_bucket(request, {})
    with pytest.raises(FileNotFoundError, match="s3://bucket/gone: NoSuchKey"):
        load("s3://bucket/gone")
    with pytest.raises(FileNotFoundError, match="s3://gone: NoSuchBucket"):
        list(IterableWrapper(["s3://gone"]).list_files_by_s3())


def test_a_drop_is_resumed_unless_the_object_changed(request, server):
    point_boto_at(request, server.url)
    server.add("/bucket/same", Resource(b"0123456789", drops=[4]))
    server.add("/bucket/changed", Resource(b"0123456789", drops=[4], next_body=b"9876543210"))
    assert load("s3://bucket/same").read() == b"0123456789"
    with pytest.raises(ConnectionError, match=r"s3://bucket/changed.*has changed"):
        load("s3://bucket/changed")


def test_a_refusal_does_not_quote_the_key(request, server):
    point_boto_at(request, server.url)
    reply = b"<Error><Code>InvalidAccessKeyId</Code><Message>No dummy-key-id</Message></Error>"
    server.add("/bucket/a", Resource(reply, status=403))
    with pytest.raises(PermissionError, match="s3://bucket/a: InvalidAccessKeyId") as caught:
        load("s3://bucket/a")
    assert "dummy" not in all_text_of(caught.value)


def test_region_timeout_and_the_endpoint_variable_of_0_9_0(request, server, monkeypatch):
    point_boto_at(request, server.url)
    monkeypatch.setenv("S3_ENDPOINT_URL", f"{server.url}/old")
    server.add("/old/bucket/a", lambda _: server.stopping.wait() and None)
    with pytest.raises(OSError, match="s3://bucket/a: timed out"):
        load("s3://bucket/a", request_timeout_ms=200, region="eu-west-1")
    wait_until(lambda: server.request_headers)
    assert "/eu-west-1/" in server.request_headers[0]["Authorization"]


def test_forked_workers_make_their_own_connections(request, server):
    point_boto_at(request, server.url)
    server.add("/bucket/a", Resource(b"data"))
    pipe = IterableWrapper(["s3://bucket/a"]).load_files_by_s3().map(lambda pair: pair[1].read())
    assert list(pipe) == [b"data"]
    assert list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")) == [b"data"] * 2
    assert len(server.clients) == 3


def test_threads_that_need_a_client_at_once_share_one():
    made = []
    client = PerProcess(lambda: made.append(time.sleep(0.1)))
    first = threading.Thread(target=client)
    first.start()
    client()
    first.join()
    assert len(made) == 1


def test_a_public_bucket_needs_no_credentials(request, server, monkeypatch):
    point_boto_at(request, server.url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    server.add("/bucket/public", Resource(b"data"))
    server.add("/bucket/private", Resource(status=403))
    assert load("s3://bucket/public").read() == b"data"
    assert "Authorization" not in server.request_headers[0]
    with pytest.raises(PermissionError, match="anonymous: set AWS credentials"):
        load("s3://bucket/private")


def test_the_other_variables_of_0_9_0(request, server, monkeypatch):
    point_boto_at(request, f"{server.url}/unused")
    monkeypatch.setenv("S3_ENDPOINT_URL", server.url.removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    server.add("/bucket/a", Resource(b"data"))
    assert load("s3://bucket/a").read() == b"data"
    assert "/ap-south-1/" in server.request_headers[0]["Authorization"]


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_https_is_the_default_and_verifying_can_be_turned_off(request, monkeypatch, tmp_path):
    make_certificate = pytest.importorskip("werkzeug.serving").make_ssl_devcert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*make_certificate(str(tmp_path / "server"), "localhost"))
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    kept(request, serving(server)).add("/bucket/a", Resource(b"data"))
    point_boto_at(request, f"{server.url}/unused")
    monkeypatch.setenv("S3_ENDPOINT_URL", server.url.removeprefix("http://"))
    with pytest.raises(OSError, match="certificate verify failed"):
        load("s3://bucket/a")
    monkeypatch.setenv("S3_VERIFY_SSL", "0")
    assert load("s3://bucket/a").read() == b"data"


def test_a_listing_is_sorted_even_if_the_store_does_not_sort(request, server):
    point_boto_at(request, server.url)
    entries = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in "bca")
    server.add("/bucket", Resource(f"<ListBucketResult>{entries}</ListBucketResult>".encode()))
    assert list(IterableWrapper(["s3://bucket"]).list_files_by_s3()) == [f"s3://bucket/{key}" for key in "abc"]


def test_a_directory_bucket_is_asked_only_for_whole_folders(request, server, monkeypatch):
    point_boto_at(request, server.url)

    def listing(handler):
        if not handler.path.partition("prefix=")[2].partition("&")[0].endswith("%2F"):
            return Resource(b"<Error><Code>InvalidRequest</Code></Error>", status=400)
        entries = "".join(f"<Contents><Key>d/{key}</Key></Contents>" for key in ("train-1", "test-0", "train-0"))
        return Resource(f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    server.other_paths = listing
    folder = "s3://shards--use1-az4--x-s3/d/"
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")
    expected = [folder + "train-0", folder + "train-1"]
    assert glob_urls(folder + "train-*") == list(IterableWrapper([folder + "train"]).list_files_by_s3()) == expected


@pytest.fixture
def boto_retries(request, server, monkeypatch):
    point_boto_at(request, server.url)
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.mark.parametrize("code", ["RequestTimeout", "Throttling"])
def test_what_boto3_retries_is_retried(server, boto_retries, code):
    replies = [Resource(b"data"), Resource(f"<Error><Code>{code}</Code></Error>".encode(), status=400)]
    server.add("/bucket/a", lambda _: replies.pop())
    assert load("s3://bucket/a").read() == b"data"


def test_only_the_busy_part_of_an_upload_is_sent_again(server, boto_retries):
    def answer(handler):
        if "partNumber=2" in handler.path and server.requests.count(handler.path) == 1:
            return Resource(b"<Error><Code>SlowDown</Code></Error>", status=503)
        return Resource(b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>" * (handler.command == "POST"))

    server.add("/bucket/a", answer)
    write_object("s3://bucket/a", bytes(9 << 20))
    parts = sorted(path.partition("partNumber=")[2][:1] for path in server.requests)
    assert parts == ["", "", "1", "2", "2"]
