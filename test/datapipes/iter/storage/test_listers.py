"""The fsspec and iopath listers, and the openers after them."""

import copy
import os
import pickle
import zipfile
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.errors import all_text_of
from support.stores import fsspec_store, s3_bucket
from torchdata.datapipes.iter import FSSpecFileLister, IoPathFileLister, IterableWrapper

NAMES = [f"{index:02}.txt" for index in range(12)]


class Hosted(MemoryFileSystem):
    """Like SFTP, it leaves the host out of its paths."""

    protocol = "hosted"

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")


class Talkative(fsspec.AbstractFileSystem):
    """Quotes its options in its errors."""

    protocol = "talkative"

    def ls(self, path, **options):
        try:
            raise KeyError(self.storage_options)
        except KeyError as error:
            raise PermissionError(f"no access to {path}") from error

    def _open(self, path, mode, **options):
        if path != "opens":
            self.ls(path)
        return self

    def read(self):
        self.ls("opens")


fsspec.register_implementation("hosted", Hosted, clobber=True)
fsspec.register_implementation("talkative", Talkative, clobber=True)


@pytest.fixture(autouse=True)
def folder(in_empty_folder):
    Path("files").mkdir()
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in NAMES[::2] + NAMES[1::2]:
            Path("files", name).write_text(name)
            archive.writestr(f"inner/{name}", name)
            fsspec.filesystem("memory").pipe(f"/listed/{name}", name.encode())


@pytest.mark.parametrize(
    ("root", "form"),
    [
        ("files", "{cwd}/files/{name}"),
        (Path("files"), "{cwd}/files/{name}"),
        ("file://files/", "file://{cwd}/files/{name}"),
        ("memory://listed", "memory:///listed/{name}"),
        ("hosted://me@host:22/listed/", "hosted://me@host:22/listed/{name}"),
        ("zip://inner::a.zip", "zip://inner/{name}::a.zip"),
        ("simplecache::memory://listed", "simplecache::memory:///listed/{name}"),
    ],
)
def test_fsspec_lists_sorted_urls_that_open(root, form):
    urls = FSSpecFileLister(root)
    assert list(urls) == [form.format(cwd=Path.cwd(), name=name) for name in NAMES]
    assert [stream.read() for _, stream in list(urls.open_files_by_fsspec())] == NAMES


@pytest.mark.parametrize("lister", [FSSpecFileLister, IoPathFileLister])
def test_masks_file_roots_and_missing_roots(lister):
    pytest.importorskip("iopath" if lister is IoPathFileLister else "fsspec")
    assert [Path(path).name for path in lister(["files", "a.zip"], ["1*", "*3.txt"])] == [
        "03.txt",
        "10.txt",
        "11.txt",
        "a.zip",
    ]
    with pytest.raises(FileNotFoundError, match="gone"):
        list(lister("gone"))


@pytest.mark.parametrize(
    "use",
    [
        lambda **options: FSSpecFileLister("talkative://a", **options),
        lambda **options: IterableWrapper(["talkative://a"]).open_files_by_fsspec("b", **options),
        lambda **options: (
            s.read() for _, s in IterableWrapper(["talkative://opens"]).open_files_by_fsspec("b", **options)
        ),
        lambda **options: IterableWrapper([("talkative://a", b"")]).save_by_fsspec("wb", **options),
    ],
    ids=["list", "open", "read", "save"],
)
def test_fsspec_credentials_stay_out_of_errors(use):
    with pytest.raises(PermissionError, match="no access") as caught:
        list(use(client_kwargs={"aws_secret_access_key": "SECRET"}))
    assert "SECRET" not in all_text_of(caught.value)


def test_iopath_on_s3_pickles_after_use(request):
    pytest.importorskip("iopath")
    s3_bucket(request, {})
    pipe = IterableWrapper([("s3://bucket/dir/a", b"data")]).save_by_iopath("wb").open_files_by_iopath("rb")
    assert [stream.read() for _, stream in pipe] == [b"data"]
    assert [stream.read() for _, stream in pickle.loads(pickle.dumps(pipe))] == [b"data"]


def test_iopath_handlers_and_managers():
    file_io = pytest.importorskip("iopath.common.file_io")

    class Alias(file_io.PathHandler):
        def _get_supported_prefixes(self):
            return ["alias://"]

        def _isfile(self, path):
            return False

        def _ls(self, path):
            return os.listdir(path.removeprefix("alias://"))

        def _open(self, path, mode, **options):
            return open(path.removeprefix("alias://"), mode)

    manager = file_io.PathManager()
    paths = IoPathFileLister("alias://files", pathmgr=manager, handler=Alias())
    assert paths.pathmgr is manager
    streams = paths.open_files_by_iopath()
    streams.register_handler(Alias())
    assert [stream.read() for _, stream in copy.deepcopy(streams)] == NAMES


def test_fsspec_listings_are_fresh_and_have_no_folder_markers(request):
    store = fsspec_store(request, {"data/b": b"b", "data/": b"", "data/a": b"a"})
    urls = FSSpecFileLister("blobs://data/")
    assert list(urls) == ["blobs://data/a", "blobs://data/b"]
    store.objects["data/c"] = b"c"
    assert list(urls) == ["blobs://data/a", "blobs://data/b", "blobs://data/c"]
    store.objects["data/a"] = b"has grown"
    assert [s.read() for _, s in IterableWrapper(["blobs://data/a"]).open_files_by_fsspec("rb")] == [b"has grown"]


def test_iopath_lists_s3_folders_by_paths_that_open(request, monkeypatch, tmp_path):
    pytest.importorskip("iopath")
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    s3_bucket(request, {"train/": b"", "train/b": b"b", "train/a": b"a", "train2/c": b"c", "top": b"t"})
    for root in ("s3://bucket/train", "s3://bucket/train/"):
        opened = IoPathFileLister(root).open_files_by_iopath("rb")
        assert [(url, s.read()) for url, s in opened] == [("s3://bucket/train/a", b"a"), ("s3://bucket/train/b", b"b")]
    assert list(IoPathFileLister(["s3://bucket", "s3://bucket/train/a"], "top")) == [
        "s3://bucket/top",
        "s3://bucket/train/a",
    ]
