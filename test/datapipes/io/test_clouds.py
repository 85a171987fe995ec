"""Google Cloud Storage, Azure and the Hugging Face Hub, through their real clients and servers on loopback."""

import gzip
import json
import multiprocessing
import random
import zlib
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import pytest

from support.http_server import Resource, http_server
from support.served_shards import keys, write_counted
from support.stores import read_object
from torchdata.datapipes.__main__ import main
from torchdata.datapipes._io.stores import FileChanged, RangesIgnored, glob_urls, read_range
from torchdata.datapipes.iter import FSSpecFileLister, IterableWrapper, TarSamples
from torchdata.datapipes.iter.shards.locations import find_shards

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch, short_retries):
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", str(24 << 16))


def served(request, answer):
    """A store whose requests go to `answer(store, method, path, query)`, which notes their kinds in `calls`."""
    server = http_server(request)
    store = SimpleNamespace(files={"d/0.tar": DATA, "d/1.tar": b"1"}, gzipped=set(), may_list=True, calls=[])
    store.server = server

    def route(handler):
        url = urlsplit(handler.path)
        return answer(store, handler.command, unquote(url.path), dict(parse_qsl(url.query)))

    server.other_paths = route
    return store


def as_json(value, status=200):
    return Resource(json.dumps(value).encode(), status)


def google(store, method, path, query):
    name = path.partition("/b/box/o")[2].lstrip("/")
    store.calls.append("read" if "alt" in query else "info" if name else "list")
    entries = {
        key: {"kind": "storage#object", "name": key, "size": str(len(data)), "generation": str(zlib.crc32(data))}
        | ({"contentEncoding": "gzip"} if key in store.gzipped else {})
        for key, data in store.files.items()
    }
    if name not in entries and not store.may_list:
        return as_json({"error": {"code": 403, "message": "Permission denied, or it may not exist."}}, 403)
    if not name:
        items = [entry for key, entry in entries.items() if key.startswith(query.get("prefix", ""))]
        return as_json({"kind": "storage#objects", "items": items})
    if name not in entries or query.get("generation") not in (None, entries[name]["generation"]):
        return as_json({"error": {"code": 404, "message": "No such object"}}, 404)
    if "alt" not in query:
        return as_json(entries[name])
    return Resource(store.files[name], headers={"Content-Encoding": "gzip"} if name in store.gzipped else {})


def azure(store, method, path, query):
    name = path.partition("/box")[2].lstrip("/")
    store.calls.append("list" if "comp" in query else "read" if method == "GET" else "info")
    if "comp" in query and not store.may_list:
        return Resource(status=403, headers={"x-ms-error-code": "AuthorizationPermissionMismatch"})
    if "comp" in query:
        prefix = query.get("prefix", "")
        properties = "<Properties><Content-Length>{}</Content-Length><BlobType>BlockBlob</BlobType></Properties>"
        blob = "<Blob><Name>{}</Name>" + properties + "<Metadata/></Blob>"
        found = "".join(blob.format(key, len(data)) for key, data in store.files.items() if key.startswith(prefix))
        found = "<BlobPrefix><Name>d/</Name></BlobPrefix>" if prefix == "d" else found
        text = f'<EnumerationResults ContainerName="box"><Blobs>{found}</Blobs><NextMarker/></EnumerationResults>'
        return Resource(text.encode(), headers={"Content-Type": "application/xml"})
    if name not in store.files:
        return Resource(status=404, headers={"x-ms-error-code": "BlobNotFound"})
    encoding = {"Content-Encoding": "gzip"} if name in store.gzipped else {}
    return Resource(store.files[name], headers={"x-ms-blob-type": "BlockBlob", **encoding})


def hub(store, method, path, query):
    kind = "read" if path.startswith("/cdn/") else "resolve" if "/resolve/" in path else "api"
    store.calls.append(kind)
    name = path.removeprefix("/cdn/").removeprefix("/datasets/org/set/resolve/main/")
    if "/tree/" in path:
        entries = [{"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in store.files.items()]
        return as_json(entries if path.endswith("/d") else [{"type": "directory", "path": "d", "oid": "0"}])
    if kind == "api":
        return as_json({"id": "org/set", "sha": "0" * 40})
    if name not in store.files:
        return Resource(status=404, headers={"X-Error-Code": "EntryNotFound"})
    return Resource(store.files[name]) if kind == "read" else Resource(status=302, headers={"Location": f"/cdn/{name}"})


@pytest.fixture(params=["gs", "abfs", "hf"])
def store(request, monkeypatch):
    """A store with the folder `root` + "d", for a client with `options`."""
    pytest.importorskip({"gs": "gcsfs", "abfs": "adlfs", "hf": "huggingface_hub"}[request.param])
    store = served(request, {"gs": google, "abfs": azure, "hf": hub}[request.param])
    url = store.server.url
    if request.param == "gs":
        monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
        store.root, store.options = "gs://box/", {"token": "anon", "project": "none", "endpoint_url": url}
    elif request.param == "abfs":
        store.root = "abfs://box@account.dfs.core.windows.net/"
        store.options = {"connection_string": f"BlobEndpoint={url}/account;SharedAccessSignature=sig=dummy"}
    else:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        store.root, store.options = "hf://datasets/org/set/", {"endpoint": url, "token": "dummy"}
    return store


def streams(store, *names):
    urls = IterableWrapper([store.root + name for name in names])
    return [stream for _, stream in urls.open_files_by_fsspec("rb", **store.options)]


def test_listings_give_urls_like_the_one_that_was_given(store):
    expected = [store.root + name for name in store.files]
    assert glob_urls(store.root + "d/*.tar", store.options) == expected
    assert list(FSSpecFileLister(store.root + "d", **store.options)) == expected


def test_reading_lists_nothing(store):
    assert [stream.read() for stream in streams(store, *store.files)] == list(store.files.values())
    assert [read_object(store.root + name, store.options) for name in store.files] == list(store.files.values())
    assert "list" not in store.calls and store.calls.count("api") <= 1


def test_a_range_costs_one_download_and_notices_a_new_version(store, caplog):
    url = store.root + "d/0.tar"
    version = read_range(url, store.options, 0, 1).version
    store.calls.clear()
    assert read_range(url, store.options, 5, 99, version) == (DATA[5:99], len(DATA), version)
    # adlfs gives no way to name the version in a read.
    assert store.calls == (["read", "info"] if url.startswith("abfs") else ["read"])
    store.files["d/0.tar"] = DATA[::-1]
    with pytest.raises(FileChanged):
        read_range(url, store.options, 5, 99, version)
    assert "Retrying" not in caplog.text


def test_an_indexed_shard_is_looked_up_once_and_not_for_each_range(store, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHDATA_READ_AHEAD_BYTES", "0")
    expected = write_counted(".", [40])
    assert main(["index", "."]) == 0
    store.files = {f"d/{path}": path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    pipe = TarSamples(store.root + "d/0.tar", buffer_size=2, storage_options=store.options)
    store.calls.clear()
    assert keys(pipe) == expected and (reads := store.calls.count("read")) >= 20
    assert len(store.calls) <= reads * (2 if store.root.startswith("abfs") else 1) + 3


def test_a_forked_process_reads_after_its_parent(store):
    def check():
        assert read_range(store.root + "d/0.tar", store.options, 5, 99).data == DATA[5:99]

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_the_client_of_gcsfs_is_the_one_without_grpc(store):
    """gRPC does not survive a fork. gcsfs uses it only with HTTPS, so the test above cannot show that."""
    assert hasattr(fsspec.get_filesystem_class("gs"), "grpc_client")
    assert not hasattr(type(streams(store, "d/1.tar")[0].fs), "grpc_client")


@pytest.mark.parametrize("store", ["gs", "abfs"], indirect=True)
def test_permission_to_read_is_enough(store):
    store.may_list, store.files["plain"] = False, b"2"
    assert find_shards([store.root + "plain"], store.options) == [store.root + "plain"]
    assert read_object(store.root + "plain", store.options) == b"2"
    with pytest.raises(PermissionError):
        read_object(store.root + "gone", store.options)
    with pytest.raises(PermissionError):
        find_shards([store.root + "d/*.tar"], store.options)


@pytest.mark.parametrize("store", ["gs", "abfs"], indirect=True)
def test_an_object_with_a_content_encoding_is_read_whole(store):
    text = b"a caption\n" * 5000
    store.files["a.txt"] = gzip.compress(text)
    store.gzipped.add("a.txt")
    assert [stream.read() for stream in streams(store, "a.txt")] == [text]
    store.calls.clear()
    with pytest.raises(RangesIgnored):
        read_range(store.root + "a.txt", store.options, 0, 9)
    assert "read" not in store.calls
