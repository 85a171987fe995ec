import hashlib
from functools import partial

import pytest

from support.cases.cache import path_in
from support.contract import Case
from support.http_server import Resource, http_server
from support.stores import ais_cluster, offline_datasets, s3_bucket
from torchdata.datapipes.iter import HuggingFaceHubReader, IterableWrapper

FILES = {"a": b"first", "b": b"second"}


def folder(request):
    path = request.getfixturevalue("tmp_path")
    for name, content in FILES.items():
        (path / name).write_bytes(content)
    return path


def saved_by(form):
    def build(request):
        pairs = IterableWrapper(list(FILES.items()))
        return getattr(pairs, form)("wb", partial(path_in, request.getfixturevalue("tmp_path")))

    return build


def checked(request):
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    return IterableWrapper(list(FILES.items())).check_hash(digests)


def listed_by(form):
    return lambda request: getattr(IterableWrapper([str(folder(request))]), form)()


def opened_by(form):
    return lambda request: getattr(IterableWrapper([str(folder(request) / name) for name in FILES]), form)("rb")


def with_iopath(build):
    return lambda request: pytest.importorskip("iopath") and build(request)


def fetched_by(form):
    def build(request):
        server = http_server(request)
        urls = [
            server.add(f"/{name}", Resource(content, headers={"Content-Disposition": f"attachment; filename={name}"}))
            for name, content in FILES.items()
        ]
        return getattr(IterableWrapper(urls), form)()

    return build


def s3_listed(request):
    s3_bucket(request, FILES)
    return IterableWrapper(["s3://bucket"]).list_files_by_s3()


def s3_loaded(request):
    s3_bucket(request, FILES)
    return IterableWrapper([f"s3://bucket/{name}" for name in FILES]).load_files_by_s3()


def ais_listed(request):
    return IterableWrapper(["ais://bucket"]).list_files_by_ais(ais_cluster(request, FILES).url)


def ais_loaded(request):
    urls = IterableWrapper([f"ais://bucket/{name}" for name in FILES])
    return urls.load_files_by_ais(ais_cluster(request, FILES).url)


def hub_rows(request):
    offline_datasets(request)
    path = request.getfixturevalue("tmp_path") / "rows.csv"
    path.write_text("x\n1\n2\n")
    return HuggingFaceHubReader("csv", data_files=str(path))


CASES = [
    Case("iter.Saver", saved_by("save_to_disk"), length=2),
    Case("iter.HashChecker", checked, length=2),
    Case("iter.FSSpecFileLister", listed_by("list_files_by_fsspec")),
    Case("iter.FSSpecFileOpener", opened_by("open_files_by_fsspec"), length=2),
    Case("iter.FSSpecSaver", saved_by("save_by_fsspec"), length=2),
    Case("iter.IoPathFileLister", with_iopath(listed_by("list_files_by_iopath"))),
    Case("iter.IoPathFileOpener", with_iopath(opened_by("open_files_by_iopath")), length=2),
    Case("iter.IoPathSaver", with_iopath(saved_by("save_by_iopath")), length=2),
    Case("iter.HttpReader", fetched_by("read_from_http"), length=2),
    Case("iter.GDriveReader", fetched_by("read_from_gdrive"), length=2),
    Case("iter.OnlineReader", fetched_by("read_from_remote"), length=2),
    Case("iter.S3FileLister", s3_listed),
    Case("iter.S3FileLoader", s3_loaded, length=2),
    Case("iter.AISFileLister", ais_listed),
    Case("iter.AISFileLoader", ais_loaded, length=2),
    Case("iter.HuggingFaceHubReader", hub_rows),
]
