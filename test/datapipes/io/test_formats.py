import tarfile
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.archives import zip_bytes
from torchdata.datapipes._io.formats import format_of, what_it_is


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"", "empty"),
        (bytes.fromhex("04224d18604082"), "lz4"),
        (zip_bytes({"a": b"1"}), "zip"),
        (zlib.compress(b"one"), "zlib"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML PUBLIC>", "html"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied', "xml-error"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git-lfs"),
        (tarfile.TarInfo("BZh91AY&SY").tobuf(), "tar"),
    ],
)
def test_formats_are_named(data, name):
    assert format_of(data).name == name


@given(
    st.sampled_from(["x", "x^", "BZh9", "PAR1", "PK", "Rar!", "7z", "]"]),
    st.text("ab1,\né", max_size=600),
)
def test_text_is_never_taken_for_binary(start, rest):
    assert format_of((start + rest).encode()) is None


def test_zeros_are_unknown():
    assert format_of(bytes(1024)) is None


def test_the_expected_format_needs_no_explanation():
    data = zip_bytes({"a": b"1"})
    assert what_it_is(data, "tar") == "it is a zip archive. Read it with `.load_from_zip()`."
    assert what_it_is(data, "zip") is None
