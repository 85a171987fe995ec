import errno
import gzip
import io
import os
import stat
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from torchdata.datapipes.iter import IterableWrapper


class Upload(AbstractBufferedFile):
    """Like an object store's: `close` completes the object from the parts sent."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        part = self.buffer.getvalue()
        if part.startswith(b"refused"):
            self.buffer = io.BytesIO()
            raise OSError("refused")
        self.parts.append(part)
        if final:
            self.fs.objects[self.path] = b"".join(self.parts)


class ObjectStore(AbstractFileSystem):
    protocol = "objects"
    objects: ClassVar = {}

    def _open(self, path, mode, **options):
        return io.BytesIO(self.objects[path]) if "r" in mode else Upload(self, path, mode, block_size=4)


fsspec.register_implementation("objects", ObjectStore, clobber=True)


@pytest.fixture(params=["save_to_disk", "save_by_fsspec", "save_by_iopath"])
def form(request):
    if request.param == "save_by_iopath":
        pytest.importorskip("iopath")
    return request.param


def save(form, path, data, mode="wb", **options):
    return list(getattr(IterableWrapper([(path, data)], deepcopy=False), form)(mode, **options))


def failing():
    yield b"half"
    raise OSError("source failed")


@pytest.mark.parametrize("path", ["bare", "new/folder/a", Path("object"), "x" * 255])
def test_kinds_of_path(form, path):
    assert save(form, path, "text", "w") == [path]
    assert Path(path).read_text() == "text"


def test_kinds_of_data(form):
    for index, data in enumerate([bytearray(b"ab"), io.BytesIO(b"ab"), numpy.array([97, 98], "u1"), [b"a", b"b"]]):
        save(form, str(index), data)
        assert Path(str(index)).read_bytes() == b"ab"


def test_a_file_has_no_name_until_it_is_whole(form):
    def pieces():
        yield b"half"
        assert not os.path.exists("a")

    save(form, "a", pieces())
    with pytest.raises(OSError, match="source failed"):
        save(form, "b", failing())
    with pytest.raises(TypeError, match=r"str data to c in mode 'wb'"):
        save(form, "c", "text")
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("url", ["local", "memory://kept/a", "objects://a"])
def test_a_failed_save_keeps_the_earlier_file(url):
    save("save_by_fsspec", url, b"old")
    with pytest.raises(OSError, match="source failed"):
        save("save_by_fsspec", url, failing())
    with fsspec.open(url) as file:
        assert file.read() == b"old"
    assert not fsspec.filesystem("memory").glob("/kept/.*")


@pytest.mark.parametrize(("data", "mode"), [(b"refused", "wb"), ("refused" * 9000, "w")], ids=["bytes", "text"])
def test_a_failed_upload_is_not_completed(data, mode):
    with pytest.raises(OSError, match="refused"):
        save("save_by_fsspec", "objects://b", data, mode)
    assert "b" not in ObjectStore.objects


def test_replacing_keeps_links_and_permissions():
    Path("real").write_bytes(b"old")
    os.chmod("real", 0o600)
    os.symlink("real", "link")
    save("save_to_disk", "link", b"new", "b")
    assert Path("link").is_symlink() and Path("real").read_bytes() == b"new"
    assert stat.S_IMODE(os.stat("real").st_mode) == 0o600


def refuse(code):
    def refusing(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refusing


@pytest.fixture
def no_rename(monkeypatch):
    monkeypatch.setattr("torchdata.datapipes._io.writing._devices_without_rename", set())
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EBUSY, errno.EXDEV])
def test_saving_where_there_is_no_rename(form, no_rename, monkeypatch, code):
    monkeypatch.setattr(os, "replace", refuse(code))
    for name in "ab":
        save(form, name, name.encode())
    with pytest.raises(OSError, match="source failed"):
        save(form, "c", failing())
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a": b"a", "b": b"b"}


def test_a_mount_that_cannot_delete_either_keeps_one_draft_at_most(no_rename, monkeypatch):
    unlink = os.unlink
    monkeypatch.setattr(
        os, "unlink", lambda path, **options: (unlink if options else refuse(errno.EPERM))(path, **options)
    )
    with pytest.warns(UserWarning, match="Cannot remove the temporary file") as warned:
        for name in "abc":
            save("save_to_disk", name, b"data")
    assert len(warned) == 1 and sorted(os.listdir())[1:] == ["a", "b", "c"]


def test_a_failed_copy_leaves_no_short_file(no_rename, monkeypatch):
    monkeypatch.setattr("shutil.copyfileobj", refuse(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        save("save_to_disk", "a", b"data")
    assert not os.listdir()


def test_a_disk_cache_says_that_it_needs_rename(no_rename):
    pipe = IterableWrapper(["a"]).on_disk_cache(str).map(lambda name: (name, b"data")).end_caching("wb")
    with pytest.raises(OSError, match=r"cannot rename files.*Choose a local folder"):
        list(pipe)


def test_a_named_pipe_is_written_in_place():
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save("save_to_disk", "fifo", b"data")
        assert reader.read() == b"data"


def test_fsspec_options_for_open_and_appending():
    save("save_by_fsspec", "a.gz", "ö", "w", kwargs_for_open={"compression": "infer", "encoding": "latin-1"})
    assert gzip.decompress(Path("a.gz").read_bytes()) == b"\xf6"
    for line in ("1\r\n", "2"):
        save("save_by_fsspec", "log", line, "a")
    assert Path("log").read_bytes() == b"1\r\n2"


def test_an_existing_file_is_replaced(form):
    Path("a").write_bytes(b"old")
    assert save(form, "a", b"new") == ["a"]
    assert Path("a").read_bytes() == b"new"


def test_iopath_appends_to_an_existing_file_and_does_not_create_it_again():
    pytest.importorskip("iopath")
    assert save("save_by_iopath", "d/a", b"1", "xb") == save("save_by_iopath", "d/a", b"2", "ab") == ["d/a"]
    with pytest.raises(FileExistsError):
        save("save_by_iopath", "d/a", b"3", "xb")
    assert Path("d/a").read_bytes() == b"12"


def test_bad_arguments(form):
    with pytest.raises(ValueError, match="`mode` must be"):
        save(form, "a", b"", "rb")
    os.mkdir("folder")
    with pytest.raises(IsADirectoryError, match="folder"):
        save(form, "folder", b"")
