import bz2
import gzip
import io
import lzma
import pickle
import random
import tarfile
import tracemalloc

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Trickle, contents, given, opened, zip_bytes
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
    with pytest.raises(tarfile.ReadError, match=r"Cannot read a\.tar"):
        list(given("a.tar", b"not a tar" * 100).decompress())
    [(_, archive)] = given("a.tar.gz", tar_bytes("w:gz", random.Random(0).randbytes(300_000))[:-99_000]).decompress()
    with pytest.raises(EOFError, match=r"Cannot read a\.tar\.gz"):
        archive.getmembers()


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
