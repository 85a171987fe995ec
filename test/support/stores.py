"""Stand-ins on loopback for S3, AIStore and the Hugging Face Hub. Each lasts as long as pytest's `request`."""

import json
import os
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from support.http_server import Resource, http_server, kept, serving
from torchdata.datapipes._io.sources import NO_END
from torchdata.datapipes._io.stores import open_source
from torchdata.datapipes.iter.shards.indexing import draft_of


def read_object(url, options=None):
    with closing(open_source(url, options, first_bytes=1 << 19)) as source:
        return source.pread(NO_END, 0)


def write_object(url, data):
    with draft_of(url, {}) as draft:
        Path(draft).write_bytes(data)


def point_boto_at(request, endpoint):
    pytest.importorskip("boto3")
    monkeypatch = request.getfixturevalue("monkeypatch")
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        # boto3 pauses for seconds between its own tries.
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def s3_bucket(request, objects):
    """Serve `objects` from moto as s3://bucket."""
    moto = pytest.importorskip("moto.moto_server.werkzeug_app")
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    server = kept(request, serving(make_server("127.0.0.1", 0, moto.create_backend_app("s3"), threaded=True)))
    point_boto_at(request, f"http://127.0.0.1:{server.server_port}")
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    request.addfinalizer(backend.reset)
    backend.create_bucket("bucket", "us-east-1")
    for key, content in objects.items():
        backend.put_object("bucket", key, content)


def ais_cluster(request, objects):
    """A server with `objects` as ais://bucket. It lists two names a page, and its second page is empty."""
    pytest.importorskip("aistore.sdk")
    from msgspec import msgpack

    def listing(handler):
        asked = json.loads(handler.content)["value"]
        names = [name for name in objects if name.startswith(asked["prefix"])]
        pages = [names[:2], [], *(names[start : start + 2] for start in range(2, len(names), 2))]
        index = int(asked["continuation_token"] or 0)
        token = str(index + 1) if index + 1 < len(pages) else ""
        page = {"UUID": "job", "ContinuationToken": token, "Flags": 0, "Entries": [{"n": n} for n in pages[index]]}
        return Resource(msgpack.encode(page), headers={"Content-Type": "application/msgpack"})

    server = http_server(request)
    server.add("/v1/buckets/bucket", listing)
    for name, content in objects.items():
        server.add(f"/v1/objects/bucket/{name}", Resource(content))
    return server


def offline_datasets(request):
    """Keep `datasets` off the network and out of the home folder."""
    datasets = pytest.importorskip("datasets")
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", request.getfixturevalue("tmp_path") / "datasets")


class _RangeFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)


def fsspec_store(request, objects, asynchronous=True):
    """Serve `objects` as blobs://, in this process. `before_read(start, stop)` may raise, or give a lower stop."""
    store = SimpleNamespace(objects=objects, reads=[], threads=set(), before_read=lambda start, stop: stop)

    def entry(name):
        return {"name": name, "type": "file", "size": len(objects[name]), "ETag": str(hash(objects[name]))}

    class Blobs(fsspec.AbstractFileSystem):
        """As s3fs does, it remembers listings, answers `info` from them, and lists the markers of folders."""

        protocol = "blobs"
        async_impl = asynchronous
        # Unlike `dircache`, a plain dictionary is safe for threads.
        listings: ClassVar = {}

        def invalidate_cache(self, path=None):
            self.listings.clear()

        def ls(self, path, detail=True, **options):
            path = self._strip_protocol(path)
            entries = self.listings.get(path) or [entry(name) for name in objects if name.rpartition("/")[0] == path]
            self.listings[path] = entries
            return entries if detail else [entry["name"] for entry in entries]

        def info(self, path, **options):
            for known in self.listings.get(self._parent(path), ()):
                if known["name"] == path:
                    return known
            if path not in objects:
                raise FileNotFoundError("The specified key does not exist.")
            return entry(path)

        def cat_file(self, path, start=None, end=None, **options):
            store.threads.add(threading.current_thread())
            store.reads.append((start, end))
            return objects[path][start : store.before_read(start, end)]

        def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None, **options):
            return _RangeFile(self, path, mode, block_size, cache_type=options.get("cache_type", "none"))

    fsspec.register_implementation("blobs", Blobs, clobber=True)
    request.addfinalizer(Blobs.clear_instance_cache)
    return store
