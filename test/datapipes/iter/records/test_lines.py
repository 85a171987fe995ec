import codecs
import gzip
import io
import os

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Endless, Trickle, given, opened
from torchdata.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("error")
LINES = ["naïve", "", "猫 \u2028 \x0c \u0a0a", "last"]


def lines(pipe, **options):
    return list(pipe.readlines(return_path=False, **options))


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_as_people_save_it(tmp_path, mode, newline, encoding):
    text = newline.join(LINES)
    files = {
        "ended": (text + newline).encode(encoding),
        "not-ended": text.encode(encoding),
        "empty": "".encode(encoding),
    }
    options = {"encoding": "utf-8"} if mode == "t" else {}
    declared = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    assert lines(opened(tmp_path, files, mode, **options), decode=True, **declared) == LINES * 2


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_bytes_stay_bytes(newline):
    assert lines(given("a", codecs.BOM_UTF8 + b"one" + newline + b"\xff")) == [b"one", b"\xff"]


@for_all(st.text("ab\r\né猫"), st.integers(1, 5), st.booleans())
def test_lines_do_not_depend_on_how_the_bytes_arrive(text, step, decode):
    data = (text + "\n" + text).encode()
    expected = [line.decode() if decode else line for line in io.BytesIO(data)]
    assert lines(given("a", Trickle(data, step)), decode=decode, strip_newline=False) == expected


def test_a_line_from_a_pipe_arrives_before_the_next_is_written():
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as writer, open(reading, "rb") as reader:
        writer.write(b"first line\n")
        assert next(iter(given("pipe", reader).readlines())) == ("pipe", b"first line")


def test_skip_lines_applies_to_each_file_and_may_exceed_it(tmp_path):
    assert lines(opened(tmp_path, {"a": b"1\n2\n3", "b": b"4", "c": b"5\n6\n7\n"}), skip_lines=2) == [b"3", b"7"]


def test_bytes_of_another_encoding():
    data = "plain\ncafé\nthé".encode("cp1252")
    with pytest.raises(UnicodeDecodeError, match=r"a\.txt.*`encoding=`"):
        lines(given("a.txt", data), decode=True)
    with pytest.raises(ValueError, match="`encoding` needs `decode=True`"):
        lines(given("a.txt", data), encoding="cp1252")
    assert lines(given("a.txt", Trickle(data)), decode=True, errors="ignore") == ["plain", "caf", "th"]
    assert lines(given("a.txt", data), decode=True, errors="replace")[1] == "caf\ufffd"
    assert lines(given("a.txt", data), decode=True, encoding="cp1252") == ["plain", "café", "thé"]


def test_file_opened_with_the_wrong_encoding(tmp_path):
    files = opened(tmp_path, {"a.txt": b"caf\xe9\n"}, "t", encoding="utf-8")
    with pytest.raises(UnicodeDecodeError, match=r"a\.txt.*`encoding=`"):
        lines(files)
    assert lines(files, encoding="cp1252") == ["café"]
    assert lines(files, errors="replace") == ["caf\ufffd"]
    assert lines(opened(tmp_path, {"a.txt": b"caf\xe9\n"}, "t", encoding="cp1252")) == ["café"]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_needs_its_encoding(encoding, decode):
    with pytest.raises(ValueError, match=r"a\.txt.*`encoding=`"):
        lines(given("a.txt", "a\nb".encode(encoding)), decode=decode)


def test_stream_is_closed_after_a_break_and_then_refused():
    stream = io.BytesIO(b"1\n2\n")
    next(iter(given("a.txt", stream).readlines()))
    assert stream.closed
    with pytest.raises(ValueError, match=r"a\.txt already closed"):
        lines(given("a.txt", stream))


@pytest.mark.parametrize("item", ["ab", ("a", b"data"), ("a", io.BytesIO(), 1)])
def test_items_that_are_not_open_files(item):
    with pytest.raises(TypeError, match=r"LineReader takes \(path, stream\) pairs"):
        lines(IterableWrapper([item]))


def test_bad_arguments_are_refused_when_built():
    with pytest.raises(ValueError, match="skip_lines"):
        IterableWrapper([]).readlines(skip_lines=-1)
    with pytest.raises(LookupError, match="utf-9"):
        IterableWrapper([]).readlines(decode=True, encoding="utf-9")


def test_paragraphs(tmp_path):
    files = opened(tmp_path, {"a": b"\r\n1\r\n2\r\n \r\n3", "b": b"4\n\n"})
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    assert list(files.readlines().lines_to_paragraphs()) == [(a, b"1\n2"), (a, b"3"), (b, b"4")]
    assert list(files.readlines(decode=True).lines_to_paragraphs(" ".join)) == [(a, "1 2"), (a, "3"), (b, "4")]


def test_paragraphs_need_paths():
    with pytest.raises(TypeError, match="return_path=True"):
        list(IterableWrapper(["ab", "cd"]).lines_to_paragraphs())


@pytest.mark.parametrize("way", ["bytes", "decoded", "text"])
def test_an_endless_line_is_refused_after_the_lines_before_it(way):
    stream = io.BufferedReader(Endless(b"one\n", b"x"))
    stream = io.TextIOWrapper(stream, "utf-8") if way == "text" else stream
    found = iter(given("a.txt", stream).readlines(decode=way == "decoded", max_line_length=100_000))
    assert len(next(found)[1]) == 3
    with pytest.raises(ValueError, match=r"a\.txt, line 2: .*limit of 100000.*`max_line_length`"):
        next(found)


def test_lines_have_a_limit_by_default():
    with pytest.raises(ValueError, match=f"limit of {2**28}"):
        lines(given("a.txt", Endless(b"", b"x" * 4096, budget=2**28 + 2**20)))


@for_all(st.lists(st.integers(0, 8), min_size=1), st.integers(1, 30))
def test_the_limit_is_exact_however_the_bytes_arrive(sizes, step):
    expected = [b"x" * size for size in [4, *sizes]]
    pipe = given("a", Trickle(b"\n".join([*expected, b""]), step))
    if max(sizes) < 6:
        assert lines(pipe, max_line_length=6) == expected
    else:
        number = next(number for number, line in enumerate(expected, 1) if len(line) >= 6)
        with pytest.raises(ValueError, match=f"line {number}:"):
            lines(pipe, max_line_length=6)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(
    ("data", "what"),
    [(gzip.compress(b"one\n", mtime=0), r"gzip.*decompress\(\)"), (b"version https://git-lfs.github.com/spec/", "LFS")],
)
def test_what_is_not_text_is_named(data, what, decode):
    with pytest.raises(ValueError, match=rf"a\.txt is .*{what}"):
        lines(given("a.txt", data), decode=decode)


def test_a_web_page_has_lines():
    assert lines(given("a.html", b"<html>\n")) == [b"<html>"]
