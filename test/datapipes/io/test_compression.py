import bz2
import gzip
import io
import lzma
import random
import struct
import zlib

import pytest
import zstandard

from support.archives import Trickle
from torchdata.datapipes._io.compression import compression_of, unpack

PACK = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstandard.compress,
}
DATA = random.Random(0).randbytes(100_000) + bytes(300_000)


@pytest.fixture(params=PACK)
def compression(request):
    return request.param


def unpacked(data, compression, source=io.BytesIO):
    return b"".join(unpack(source(data), compression, "the/file"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", [io.BytesIO, lambda data: Trickle(data, 333)])
@pytest.mark.parametrize("padding", [b"", bytes(70_000)])
def test_streams_in_a_row_are_one(compression, source, padding):
    data = b"".join(PACK[compression](part) + padding for part in (DATA, b"", b"end"))
    assert compression_of(data[:512]) == (None if compression == "zlib" else compression)
    assert unpacked(data, compression, source) == DATA + b"end"


@pytest.mark.parametrize("trailing", [b"\n", b"signed by the build\n", b"\0\0<html>", b"\xff" * 100_000])
def test_trailing_bytes_are_an_error(compression, trailing):
    with pytest.raises(Exception, match="trailing bytes"):
        unpacked(PACK[compression](DATA) + trailing, compression)


def test_a_cut_or_damaged_second_stream_is_an_error(compression):
    part = PACK[compression](DATA[:100])
    for size in range(1, len(part)):
        with pytest.raises(EOFError):
            unpacked(part + part[:size], compression)
    for start in (b"?", bytes(1), bytes(16), b"?" * 16):
        with pytest.raises(Exception, match="trailing bytes"):
            unpacked(part + start + part[len(start) :], compression)


@pytest.mark.parametrize("raw", [struct.pack("<10i", 0, 1, *[0] * 8), b"]\0\0\1" + bytes(20), b"x\1\0\0" * 200])
def test_raw_numbers_are_not_taken_for_compressed_data(raw):
    assert compression_of(raw) is None
    with pytest.raises(lzma.LZMAError):
        unpacked(raw, "xz")


@pytest.mark.parametrize(
    "options", [{"dict_size": 4096}, {"dict_size": 3 << 20}, {"lc": 0, "lp": 0, "pb": 0}, {"lc": 1, "lp": 3, "pb": 4}]
)
def test_lzma_with_any_header(options):
    data = lzma.compress(DATA, lzma.FORMAT_ALONE, filters=[{"id": lzma.FILTER_LZMA1, "preset": 0, **options}])
    assert unpacked(data, "lzma") == DATA


@pytest.mark.parametrize("window_log", [28, 31])
def test_zstd_with_a_long_window_and_a_skippable_frame(window_log):
    # A frame that declares its window and no size, as from a pipe, with one raw block.
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + b"\x19\0\0one"
    skippable = b"\x50\x2a\x4d\x18\2\0\0\0ab"
    assert unpacked(skippable + frame + skippable + frame, "zstd") == b"oneone"


def test_another_format_is_named(compression):
    with pytest.raises(Exception, match=f"the/file as {compression} data: it is an HTML page"):
        unpacked(b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", compression)


def test_a_wrong_gzip_checksum_keeps_its_type():
    with pytest.raises(gzip.BadGzipFile, match="incorrect data check"):
        unpacked(gzip.compress(b"one")[:-8] + bytes(8), "gzip")
