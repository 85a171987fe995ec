"""Archives as people make them."""

import gzip
import io
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile

import pytest
from torch.utils.data.datapipes.utils.common import StreamWrapper

from support.programs import python, run
from support.shards import payload, tar_bytes, write_tar
from support.tars import COMPRESSORS, WAYS, Download, contents, noise, opened
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

pytestmark = pytest.mark.filterwarnings("error")
every_way = pytest.mark.parametrize("way", WAYS)
NAMES = ["a.jpg", "a.json", "b.jpg"]
EXPECTED = [(name, payload(name)) for name in NAMES]


@pytest.fixture
def gnu_tar(tmp_path):
    """Archives the folder `tmp_path / "in"` with GNU tar and the given options."""
    if not shutil.which("tar") or "GNU" not in run(["tar", "--version"]).stdout:
        pytest.skip("GNU tar is not installed")
    (tmp_path / "in").mkdir()

    def make(*options):
        run(["tar", "-cf", tmp_path / "made", "-C", tmp_path / "in", "--sort=name", *options, "."])
        return tmp_path / "made"

    return make


def by_path(archive, way):
    return {
        os.path.relpath(path, archive): stream.read() for path, stream in list(opened([archive], way).load_from_tar())
    }


@every_way
@pytest.mark.parametrize("options", ["-Hgnu", "-Holdgnu -b1", "-Hposix -b300", "-Hustar -b7", "-Hv7", "-Vlabel"])
def test_formats_and_blocking_factors_of_gnu_tar(gnu_tar, tmp_path, options, way):
    files = {"empty.txt": b"", "v1.0/猫 é.jpg": noise(512), "v1.0/b.seg.png": noise(70_000)}
    if "v7" not in options:
        files["d" * 90 + "/" + "n" * 90 + ".txt"] = b"split name"
    if "v7" not in options and "ustar" not in options:
        files["é" * 120 + ".txt"] = b"long name"
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    assert by_path(gnu_tar(*options.split()), way) == files


@pytest.mark.parametrize("program", ["gzip", "bzip2", "xz", "lzma", "zstd", "pzstd"])
def test_compression_programs_are_found_by_content(gnu_tar, tmp_path, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    (tmp_path / "in/a.bin").write_bytes(noise(50_000))
    archive = gnu_tar("-I", program)
    assert by_path(archive, "file") == by_path(archive, "download") == {"a.bin": noise(50_000)}


@every_way
@pytest.mark.parametrize("options", ["-Hgnu", *(f"-Hposix --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))])
def test_sparse_members(gnu_tar, tmp_path, options, way):
    with open(tmp_path / "in/holes.bin", "wb") as file:
        for part in range(1, 31):
            file.seek(part * 65_536)
            file.write(noise(100, part))
        file.truncate(3_000_000)
    (tmp_path / "in/z.txt").write_bytes(b"after")
    archive, whole = gnu_tar("--sparse", *options.split()), (tmp_path / "in/holes.bin").read_bytes()
    if archive.stat().st_size > len(whole):
        pytest.skip("this file system has no holes")
    assert by_path(archive, way) == {"holes.bin": whole, "z.txt": b"after"}
    (_, member), _ = opened([archive], way).load_from_tar()
    member.seek(131_100)
    assert member.read(200_000) == whole[131_100:331_100]


@every_way
def test_links_of_gnu_tar(gnu_tar, tmp_path, way):
    (tmp_path / "in/b.txt").write_bytes(b"text")
    os.link(tmp_path / "in/b.txt", tmp_path / "in/c.txt")
    os.symlink("b.txt", tmp_path / "in/a.txt")
    options = ["--dereference", "--hard-dereference"] if way == "download" else []
    assert by_path(gnu_tar(*options), way) == dict.fromkeys(["a.txt", "b.txt", "c.txt"], b"text")


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_one_archive_in_several_compressed_parts(compression):
    data, compress = tar_bytes(NAMES), COMPRESSORS[compression]
    parts = compress(data[:700]) + compress(b"") + compress(data[700:1536]) + compress(data[1536:])
    assert contents(IterableWrapper([("s", Download(parts))], deepcopy=False).load_from_tar()) == EXPECTED


@every_way
@pytest.mark.parametrize("name", ["BZh9.txt", "]", "\x1f\udc8b.txt", "caf\udce9.txt"])
def test_odd_first_names(tmp_path, name, way):
    path = write_tar(tmp_path / "s.tar", [(name, b"data")], format=tarfile.GNU_FORMAT)
    assert contents(opened([path], way).load_from_tar()) == [(name, b"data")]


@every_way
def test_no_name_leads_out_of_the_archive(tmp_path, way):
    path = write_tar(tmp_path / "s.tar", ["./a.txt", "/etc/b.txt", "../../c.txt", "d//./e.txt"])
    paths = [path for path, _ in opened([path], way).load_from_tar()]
    assert paths == [f"{path}/{name}" for name in ("a.txt", "etc/b.txt", "c.txt", "d/e.txt")]


@every_way
def test_an_archive_without_members(tmp_path, way):
    assert list(opened([write_tar(tmp_path / "s.tar", [])], way).load_from_tar()) == []


@pytest.mark.parametrize("way", ["file", "download"])
@pytest.mark.parametrize(("name", "mode"), [("s.tar", "w"), ("s.tar.gz", "w:gz"), ("s.gz", "w:gz"), ("s.bz2", "w:bz2")])
def test_output_of_decompress(tmp_path, name, mode, way):
    path = write_tar(tmp_path / name, NAMES, mode)
    assert contents(opened([path], way).decompress().load_from_tar()) == EXPECTED


@pytest.mark.parametrize("mode", ["r:gz", "r|gz"])
@pytest.mark.parametrize("names", [NAMES, []])
def test_an_open_tarfile(mode, names):
    with tarfile.open(fileobj=io.BytesIO(tar_bytes(names, "w:gz")), mode=mode) as tar:
        members = IterableWrapper([("s", StreamWrapper(tar))], deepcopy=False).load_from_tar()
        assert contents(members) == [(name, payload(name)) for name in names]


@every_way
def test_nested_archives(tmp_path, way):
    large = [("large.bin", noise(2_500_000))]
    inner = [("one.tar", tar_bytes(NAMES)), ("two.tar", tar_bytes(large)), ("three.tgz", tar_bytes(NAMES, "w:gz"))]
    path = write_tar(tmp_path / "outer.tar", inner)
    members = opened([path], way).load_from_tar().load_from_tar()
    assert next(iter(members))[0] == f"{path}/one.tar/a.jpg"
    assert contents(members) == EXPECTED + large + EXPECTED


def test_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[tar_bytes(NAMES)], daemon=True)
    writer.start()
    assert contents(opened([tmp_path / "pipe"]).load_from_tar()) == EXPECTED
    writer.join()


def test_output_of_a_process(tmp_path):
    path = write_tar(tmp_path / "s.tar.gz", NAMES, "w:gz")
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        assert contents(IterableWrapper([("-", process.stdout)], deepcopy=False).load_from_tar()) == EXPECTED


def test_files_that_cannot_be_read_by_name_and_position(tmp_path):
    class Unmasked(StreamWrapper):
        def read(self, size):
            return bytes(byte ^ 1 for byte in self.file_obj.read(size))

    (tmp_path / "masked").write_bytes(bytes(byte ^ 1 for byte in tar_bytes(NAMES)))
    (tmp_path / "appended").write_bytes(b"preamble" + tar_bytes(NAMES))
    write_tar(tmp_path / "replaced", NAMES)
    write_tar(tmp_path / "deleted", NAMES)
    masked, appended, replaced, deleted = files = [
        (tmp_path / name).open("rb") for name in ("masked", "appended", "replaced", "deleted")
    ]
    appended.read(8)
    os.replace(write_tar(tmp_path / "other", ["other.txt"]), replaced.name)
    os.remove(deleted.name)
    streams = [("s", stream) for stream in (Unmasked(masked), appended, replaced, deleted)]
    assert contents(IterableWrapper(streams, deepcopy=False).load_from_tar()) == EXPECTED * 4
    assert all(file.closed for file in files)


def test_without_pread(tmp_path, monkeypatch):
    members = [*EXPECTED, ("large.bin", noise(1_500_000))]
    path = write_tar(tmp_path / "s.tar", members)
    monkeypatch.delattr(os, "pread")
    assert contents(opened([path]).load_from_tar()) == members


def test_mode_can_insist_on_a_compression(tmp_path):
    files = opened([write_tar(tmp_path / "s.tgz", NAMES, "w:gz")])
    for mode in ("r", "r:*", "r|*", "r:gz", "r|gz"):
        assert contents(files.load_from_tar(mode)) == EXPECTED
    for mode in ("r:", "r:xz"):
        with pytest.raises(tarfile.ReadError, match=r"s\.tgz.*'gz'.*mode='r:\*'"):
            list(files.load_from_tar(mode))


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="zstd is in the standard library")
def test_zstd_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    with pytest.raises(ModuleNotFoundError, match=r"s\.tar\.zst.*'zstd' extra"):
        list(IterableWrapper([("s.tar.zst", io.BytesIO(b"\x28\xb5\x2f\xfd"))]).load_from_tar(on_error="warn"))


def test_mistakes_name_their_remedy(tmp_path):
    paths = IterableWrapper([write_tar(tmp_path / "s.tar", NAMES)])
    for source in (paths, paths.open_files(), IterableWrapper([("s.tar", b"bytes")])):
        with pytest.raises(TypeError, match=r"open_files\(mode='b'\)"):
            list(source.load_from_tar(on_error="warn"))
    with pytest.raises(ValueError, match=r"mode must be.*'w:gz'"):
        paths.load_from_tar("w:gz")
    with pytest.raises(ValueError, match=r"on_error must be.*'ignore'"):
        paths.load_from_tar(on_error="ignore")
    closed = io.BytesIO()
    closed.close()
    with pytest.raises(ValueError, match=r"s\.tar already closed"):
        list(IterableWrapper([("s.tar", closed)], deepcopy=False).load_from_tar())


def test_paths_and_samples_equal_those_of_torchdata_0_9(tmp_path, old_torchdata):
    names = ["./a.jpg", "./a.seg.png", "README", "a.json", "v1.0/b.JPG", "v1.0/raw", "w\\c.d\\e.txt", "é" * 80 + ".x"]
    write_tar(tmp_path / "s.1.tar", names)
    (tmp_path / "s.2.tgz").write_bytes(gzip.compress(tar_bytes(names)))
    script = """
import json
import lzma
from torchdata.datapipes.iter import FileLister
members = FileLister(".", "s.*").open_files("b").load_from_tar().map(lambda stream: stream.read().hex(), 1)
print(json.dumps([list(members), list(members.webdataset())]))
"""
    old, new = (json.loads(python("-c", script, cwd=tmp_path, path=path).stdout) for path in ([old_torchdata], []))
    assert len(new[1]) == 8
    assert new == old


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("s.tar", data)
    return file.getvalue()


def long_window(data):
    zstandard = pytest.importorskip("zstandard")
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=30))
    stream = packer.compressobj()
    return stream.compress(data) + stream.flush()


def old_lzma(**options):
    return lambda data: lzma.compress(data, lzma.FORMAT_ALONE, filters=[{"id": lzma.FILTER_LZMA1, **options}])


READERS = {
    "file": lambda path: len(list(opened([path]).load_from_tar().webdataset())),
    "download": lambda path: len(list(opened([path], "download").load_from_tar().webdataset())),
    "one shard": lambda path: len(list(shard_samples(str(path)))),
    "scan": lambda path: scan_shard(str(path)).samples,
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@every_reader
@pytest.mark.parametrize("pack", [long_window, old_lzma(dict_size=4096), old_lzma(lc=0, lp=2, pb=0)])
def test_rare_settings_of_compressors(tmp_path, read, pack):
    (tmp_path / "s").write_bytes(pack(tar_bytes(NAMES)))
    assert read(tmp_path / "s") == 2


@every_reader
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_bytes_after_the_compressed_data_are_an_error(tmp_path, read, compression):
    (tmp_path / "s").write_bytes(COMPRESSORS[compression](tar_bytes(NAMES)) + b"signed by the build\n")
    with pytest.raises(tarfile.ReadError, match="trailing bytes"):
        read(tmp_path / "s")


@every_reader
@pytest.mark.parametrize(
    ("data", "what"),
    [
        (bytes.fromhex("04224d18604082") + noise(900), "lz4 -d"),
        (zipped(tar_bytes(NAMES)), "a zip archive.*load_from_zip"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "an HTML page"),
        (gzip.compress(b"<html><body>Sign in</body></html>"), "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b'{"error": "Entry not found"}', "text"),
        (gzip.compress(gzip.compress(tar_bytes(NAMES))), r"gzip-compressed.*decompress\(\)"),
    ],
    ids=["lz4", "zip", "html", "gzipped html", "git lfs", "json", "gzipped twice"],
)
def test_another_kind_of_file_is_named_and_not_called_damaged(tmp_path, read, data, what):
    (tmp_path / "s.tar").write_bytes(data)
    with pytest.raises(tarfile.ReadError, match=rf"s\.tar.* not a tar archive: .*{what}") as caught:
        read(tmp_path / "s.tar")
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


@every_way
@pytest.mark.parametrize("size_first", [False, True])
@pytest.mark.parametrize("version", ["0.1", "1.0"])
def test_a_sparse_member_with_a_size_record(tmp_path, version, size_first, way):
    # GNU tar writes the record when the stored bytes are more than the header's field holds, which is 8 GiB.
    stored = noise(1024)
    if version == "1.0":
        data = b"2\n4096\n512\n9000\n512\n".ljust(512, b"\0") + stored
        records = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "20000"}
    else:
        data, records = stored, {"GNU.sparse.size": "20000", "GNU.sparse.map": "4096,512,9000,512"}
    size = {"size": str(len(data))}
    info = tarfile.TarInfo("holes.bin")
    info.pax_headers = {**size, **records} if size_first else {**records, **size}
    (tmp_path / "s.tar").write_bytes(info.tobuf(tarfile.PAX_FORMAT) + data + tar_bytes(NAMES))
    whole = (bytes(4096) + stored[:512]).ljust(9000, b"\0") + stored[512:]
    assert contents(opened([tmp_path / "s.tar"], way).load_from_tar()) == [
        ("holes.bin", whole.ljust(20_000, b"\0")),
        *EXPECTED,
    ]


def test_a_member_of_a_live_stream_comes_before_the_next_is_written():
    source, sink = (open(end, mode) for end, mode in zip(os.pipe(), ["rb", "wb"], strict=True))  # noqa: SIM115
    with source, sink:
        sink.write(tar_bytes(NAMES)[:2560])
        sink.flush()
        members = iter(IterableWrapper([("-", source)], deepcopy=False).load_from_tar())
        assert next(members)[1].read() == payload("a.jpg")
