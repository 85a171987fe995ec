"""A link in a tar gives the content of its target, or an error."""

import gzip
import io
import pickle
import tarfile

import pytest

from support.archives import given
from support.resources import no_leaks
from support.served_shards import serve_folder
from support.tars import Download, Remote, contents, noise, opened
from torchdata.datapipes.iter import HttpReader, IterableWrapper, TarSamples
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

pytestmark = pytest.mark.filterwarnings("error")
LARGE = noise(1_100_000)
HARD, SOFT = tarfile.LNKTYPE, tarfile.SYMTYPE


def linked(*members):
    """An archive of (name, bytes) files and (name, type, target) links."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 2:
                info.type, info.linkname = rest
            else:
                info.size = len(rest[0])
            tar.addfile(info, io.BytesIO(rest[0]) if info.size else None)
    return file.getvalue()


ARCHIVE = linked(
    ("./a.jpg", LARGE),
    ("a.txt", SOFT, "texts/latest"),
    ("b.jpg", HARD, "a.jpg"),
    ("b.txt", b"two"),
    ("c.jpg", HARD, "./b.jpg"),
    ("c.txt", SOFT, "./b.jpg"),
    ("folder.d", SOFT, "texts/"),
    ("texts/latest", SOFT, "../texts/first"),
    ("texts/first", b"one"),
)
SAMPLES = [[LARGE, b"one"], [LARGE, b"two"], [LARGE, LARGE]]


def values(samples):
    return [[file.read() for file in list(sample.values())[1:]] for sample in list(samples)]


@pytest.fixture(params=["plain", "gzip"])
def path(request, tmp_path):
    (tmp_path / "s.tar").write_bytes(ARCHIVE if request.param == "plain" else gzip.compress(ARCHIVE, 1))
    return tmp_path / "s.tar"


def test_links_give_their_content_from_any_input_that_can_be_read_again(path):
    (late := io.BytesIO(b"preamble" + path.read_bytes())).seek(8)
    with no_leaks():
        for files in (opened([path]), given("s", late), given("s", path.read_bytes()).decompress()):
            assert values(pickle.loads(pickle.dumps(list(files.load_from_tar().webdataset())))) == SAMPLES


@pytest.mark.parametrize("source", [lambda path: None, Remote])
def test_a_shard_with_links_is_scanned_to_whole_samples_without_offsets(path, source):
    assert scan_shard(str(path), source(path))[:4] == (3, None, ["a", "b", "c"], False)
    for gather in (False, True):
        assert values(shard_samples(str(path), source(path), gather=gather)) == SAMPLES


def test_a_hard_link_means_the_file_that_had_the_name_then():
    data = linked(("a", b"old"), ("b", HARD, "a"), ("a", b"new"), ("c", HARD, "a"))
    assert [data for _, data in contents(given("s", data).load_from_tar())] == [b"old", b"old", b"new", b"new"]


@pytest.mark.parametrize("link", [(HARD, "gone"), (SOFT, "../a.jpg"), (SOFT, "/a.jpg"), (SOFT, "b.jpg")])
def test_a_link_that_leads_nowhere_is_an_error_for_whoever_needs_it(tmp_path, link):
    (path := tmp_path / "s.tar").write_bytes(linked(("a.jpg", b"one"), ("b.jpg", *link), ("b.txt", b"two")))
    message = r"s\.tar.*'b\.jpg' is a link.*lacks.*--dereference"
    (_, first), (_, broken), (_, last) = opened([path]).load_from_tar()
    assert (first.read(), last.read()) == (b"one", b"two")
    with pytest.raises(tarfile.ReadError, match=message):
        broken.read()
    with pytest.raises(tarfile.ReadError, match=message):
        scan_shard(str(path))
    with pytest.warns(UserWarning, match=message):
        assert values(opened([path]).load_from_tar(on_error="warn").webdataset()) == [[b"one"]]


def test_links_of_a_download(request, path):
    url = serve_folder(request, path.parent).url + "/s.tar"
    assert values(HttpReader(IterableWrapper([url])).load_from_tar().webdataset()) == SAMPLES


def test_no_sample_lacks_a_link_whose_target_damage_may_have_taken(tmp_path):
    data = linked(("a.jpg", b"one"), ("b.jpg", b"two"), ("b.txt", SOFT, "z.txt"), ("c.jpg", bytes(900)))
    (path := tmp_path / "s.tar").write_bytes(data[:3300])
    with pytest.warns(UserWarning, match="'b', may lack members"):
        assert values(opened([path]).load_from_tar(on_error="warn").webdataset()) == [[b"one"]]


def test_a_link_in_a_stream_that_cannot_seek_is_an_error():
    with pytest.raises(tarfile.ReadError, match=r"'a\.txt' is a link.*cannot seek"):
        values(given("s", Download(ARCHIVE)).load_from_tar().webdataset())


@pytest.mark.parametrize("remote", [False, True])
def test_tar_samples_follows_links(request, path, monkeypatch, remote):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path.parent / "home"))
    shard = serve_folder(request, path.parent).url + "/s.tar" if remote else str(path)
    assert values(TarSamples(shard, counts={"s.tar": 3} if remote else None)) == SAMPLES
