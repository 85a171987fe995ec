import bz2
import functools
import gzip
import io
import lzma
import pickle
import random
import tarfile
import tracemalloc

import pytest
import zstandard
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Endless, Trickle, contents, given, opened, zip_bytes
from support.resources import descriptors
from torchdata.datapipes.iter import Decompressor

PACK = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lambda data: lzma.compress(data, preset=0)}
DATA = b"".join(b"line %d\n" % index for index in range(20_000))
PACKED = {suffix: pack(DATA) for suffix, pack in PACK.items()}
every_format = pytest.mark.parametrize("suffix", PACK)


def unpacked(pipe, suffix):
    return getattr(pipe, {".gz": "decompress", ".bz2": "load_from_bz2", ".xz": "load_from_xz"}[suffix])()


def stream_of(source, suffix):
    [(_, stream)] = unpacked(given("a" + suffix, source), suffix)
    return stream


def tar_bytes(mode, content=b"one"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as archive:
        entry = tarfile.TarInfo("BZh.txt")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def test_only_the_suffix_is_dropped():
    for name, inner in [("a.idx.xz", "a.idx"), ("quiz", "quiz"), ("A.XZ", "A")]:
        assert contents(given(name, lzma.compress(b"1")).load_from_xz()) == [(inner, b"1")]
    assert contents(given("part2.bz2", bz2.compress(b"1")).load_from_bz2()) == [("part2", b"1")]


@every_format
def test_streams_outlive_the_pass_and_close_their_files(tmp_path, suffix):
    pipe = unpacked(opened(tmp_path, {name + suffix: PACKED[suffix] for name in "abc"}), suffix).shuffle()
    before = descriptors(only_files=True)
    streams = [stream for _, stream in pipe]
    assert len(list(pipe)) == 3
    while streams:
        assert len(descriptors(only_files=True) - before) == len(streams)
        assert streams[-1].read() == DATA
        del streams[-1]
    assert descriptors(only_files=True) <= before


@every_format
@pytest.mark.parametrize("padding", [b"", b"\0" * 8])
def test_concatenated_streams_from_a_source_that_cannot_seek(suffix, padding):
    data = b"".join(PACK[suffix](part) + padding for part in (b"1\n2", b"", b"3\n"))
    stream = stream_of(Trickle(data), suffix)
    assert not stream.seekable()
    assert list(stream) == [b"1\n", b"23\n"]


@every_format
@for_all(st.lists(st.tuples(st.integers(0, len(DATA) + 9), st.integers(-1, 100_000), st.booleans()), max_size=4))
def test_stream_acts_like_a_file(suffix, steps):
    stream, model = stream_of(PACKED[suffix], suffix), io.BytesIO(DATA)
    for offset, size, from_end in steps:
        where = (-min(offset, len(DATA)), io.SEEK_END) if from_end else (offset,)
        found, expected = ((f.seek(*where), f.read(size), f.readline(), f.tell()) for f in (stream, model))
        assert found == expected


@every_format
def test_every_truncation_is_an_error_when_read_and_stays_one(suffix):
    data = PACK[suffix](b"one\ntwo\n")
    for size in range(len(data)):
        for source in (data[:size], Trickle(data[:size])):
            stream = stream_of(source, suffix)
            for read in (stream.read, stream.readlines, stream.read):
                with pytest.raises((EOFError, OSError), match=f"Cannot read a{suffix}"):
                    read()


@every_format
def test_damage_in_a_later_stream_is_an_error(suffix):
    part = PACK[suffix](b"one")
    with pytest.raises((OSError, lzma.LZMAError), match=f"Cannot read a{suffix}"):
        contents(unpacked(given("a" + suffix, part + b"?" + part[1:]), suffix))


@every_format
def test_memory_does_not_follow_the_unpacked_size(suffix):
    stream = stream_of(PACK[suffix](bytes(16 << 20)), suffix)
    tracemalloc.start()
    try:
        assert sum(map(len, iter(lambda: stream.read(1 << 16), b""))) == 16 << 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_errors_leave_out_the_credentials_in_a_url():
    [(_, stream)] = given("https://me:secret@example.invalid/a.gz?token=secret", PACKED[".gz"][:50]).decompress()
    with pytest.raises(EOFError, match=r"https://example\.invalid/a\.gz\?\.\.\.: ") as caught:
        stream.read()
    assert "secret" not in str(caught.value)


def test_pickling_a_stream_says_what_to_do():
    with pytest.raises(TypeError, match=r"a\.gz\. Read or parse it first"):
        pickle.dumps(stream_of(PACKED[".gz"], ".gz"))


@every_format
@pytest.mark.parametrize("name", ["a.txt{}", "download", "a{}?version=2"])
def test_type_from_name_or_content(suffix, name):
    name = name.format(suffix.upper())
    assert contents(given(name, Trickle(PACKED[suffix], 999)).decompress()) == [(name, DATA)]


@pytest.mark.parametrize("source", [bytes, Trickle])
@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a", "w"), ("a.tar.gz", "w:gz"), ("a.tar.xz", "w:xz"), ("a.tgz", "w:gz")]
)
def test_tar_is_yielded_as_a_tar_file(source, name, mode):
    [(path, archive)] = given(name, source(tar_bytes(mode))).decompress()
    assert path == name
    assert archive.extractfile("BZh.txt").read() == b"one"


@pytest.mark.parametrize("source", [bytes, Trickle])
@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.v1.tar.gz", "w:gz"), ("a.tar.bz2", "w:bz2")]
)
def test_load_from_tar_takes_the_result(source, name, mode):
    members = list(given(name, source(tar_bytes(mode))).decompress().load_from_tar())
    assert contents(members) == [(f"{name}/BZh.txt", b"one")]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tar_members_are_sources_too(tmp_path, mode):
    def member(content):
        return opened(tmp_path, {"a.tar": tar_bytes(mode, content)}).load_from_tar()

    assert list(member(b"1,2\r\n").parse_csv()) == [["1", "2"]]
    assert contents(list(member(zip_bytes({"x": DATA})).load_from_zip()))[0][1] == DATA
    assert contents(list(member(PACKED[".xz"]).decompress()))[0][1] == DATA


def test_damaged_tar_names_its_file():
    with pytest.raises(tarfile.ReadError, match=r"Cannot read the tar archive a\.tar"):
        list(given("a.tar", b"not a tar" * 100).decompress())
    [(_, archive)] = given("a.tar.gz", tar_bytes("w:gz", random.Random(0).randbytes(300_000))[:-99_000]).decompress()
    with pytest.raises(tarfile.ReadError, match=r"a\.tar\.gz.*ends early"):
        archive.getmembers()


@pytest.mark.parametrize("data", [tar_bytes("w")[:1024], tar_bytes("w")[:514], tar_bytes("w") * 2], ids=len)
def test_a_tar_file_that_is_cut_or_joined_does_not_end_as_if_whole(data):
    [(_, archive)] = given("a.tar", data).decompress()
    with pytest.raises(tarfile.ReadError, match=r"a\.tar.*(no end marker|`cat`)"):
        archive.getmembers()


def test_a_tar_file_keeps_its_global_records():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", pax_headers={"comment": "a commit"}) as archive:
        archive.addfile(tarfile.TarInfo("a"))
    [(_, archive)] = given("a.tar", out.getvalue()).decompress()
    assert (archive.getnames(), archive.pax_headers) == (["a"], {"comment": "a commit"})


def test_the_format_before_xz_is_read_only_where_it_is_declared():
    data = lzma.compress(b"one", lzma.FORMAT_ALONE, preset=0)
    named, nameless = given("a.lzma", data), functools.partial(given, "a", data)
    for pipe in (named.decompress(), nameless().decompress("lzma"), nameless().load_from_xz()):
        assert contents(pipe)[0][1] == b"one"
    with pytest.raises(RuntimeError, match="file_type"):
        list(given("one-hot.bin", bytes(4) + b"\1" + bytes(35)).decompress())


@pytest.mark.parametrize("name", ["a.zip", "a"])
def test_zip_is_yielded_as_a_zip_file(name):
    assert [archive.read("x") for _, archive in given(name, Trickle(zip_bytes({"x": b"1"}))).decompress()] == [b"1"]


@pytest.mark.parametrize("file_type", ["GZip", Decompressor.types.GZIP])
def test_file_type_overrides_the_name(file_type):
    assert contents(given("a.zip", PACKED[".gz"]).decompress(file_type)) == [("a.zip", DATA)]


def test_unknown_types():
    with pytest.raises(ValueError, match=r"'7z' is not a valid CompressionType.*'gzip'"):
        given("a", b"").decompress("7z")
    with pytest.raises(RuntimeError, match=r"a\.txt.*file_type"):
        list(given("a.txt", b"text").decompress())


@pytest.mark.parametrize("name", ["a.zst", "download", "misnamed.gz"])
def test_zstd(name):
    assert contents(given(name, zstandard.compress(DATA)).decompress()) == [(name, DATA)]


def test_tar_in_zstd():
    [(_, archive)] = given("a.tzst", zstandard.compress(tar_bytes("w"))).decompress()
    assert archive.extractfile("BZh.txt").read() == b"one"


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *[(name, "decompress") for name in ("a", "a.gz", "a.tar", "a.tar.gz", "a.zip")],
        *[("a", form) for form in ("load_from_zip", "load_from_rar", "load_from_xz", "load_parquet_as_df")],
    ],
)
@pytest.mark.parametrize(
    ("data", "what"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html><body>" + b"Sign in " * 200, "HTML"),
        (b"\x04\x22\x4d\x18" + bytes(30), "lz4 -d"),
    ],
    ids=["LFS", "HTML", "lz4"],
)
def test_other_files_are_named_and_not_called_damaged(name, form, data, what):
    with pytest.raises(Exception, match=what) as caught:
        contents(getattr(given(name, data), form)())
    assert "damaged" not in str(caught.value)


def header(kind, size):
    entry = tarfile.TarInfo("x")
    entry.type, entry.size = kind, size
    return entry.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("before", [b"", header(tarfile.REGTYPE, 0)], ids=["first", "later"])
@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (header(tarfile.GNUTYPE_LONGNAME, 2**32), b"a"),
        (header(tarfile.XHDTYPE, 2**32), b"a"),
        (b"", header(tarfile.GNUTYPE_LONGNAME, 0)),
    ],
    ids=["name", "pax", "chain"],
)
def test_a_tar_file_has_the_limits_on_headers(before, start, piece):
    data = gzip.compress(Endless(before + start, piece).read(2 << 20), 1)
    with pytest.raises(tarfile.ReadError, match=r"a\.tar\.gz.*limit of"):
        for _, archive in given("a.tar.gz", data).decompress():
            archive.getmembers()


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_compressed_tar_file_is_unpacked_once(format):
    files = {f"{number}" + "é" * 90: random.Random(number).randbytes(number * 512) for number in range(60)}
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz", format=format, compresslevel=1) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))

    class Counting(io.BytesIO):
        total = 0

        def read(self, size=-1):
            self.total += len(data := super().read(size))
            return data

    source = Counting(out.getvalue())
    [(_, archive)] = given("a.tgz", source).decompress()
    assert {entry.name: archive.extractfile(entry).read() for entry in archive} == files
    assert source.total < 1.1 * out.tell()


def test_reading_does_not_go_on_after_a_hole():
    class FailsOnce(io.BytesIO):
        has_failed = False

        def read(self, size=-1):
            if self.tell() > 200_000 and not self.has_failed:
                self.has_failed = True
                raise TimeoutError("the disk did not answer")
            return super().read(size)

    data = random.Random(0).randbytes(400_000)
    stream = stream_of(FailsOnce(gzip.compress(data)), ".gz")
    for _ in range(2):
        with pytest.raises(TimeoutError, match=r"a\.gz.*did not answer"):
            stream.read(len(data))
    assert (stream.seek(0), stream.read()) == (0, data)
