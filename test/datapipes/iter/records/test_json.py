import decimal
import gzip
import io
import json

import pytest

from support.archives import Endless, given, opened


@pytest.mark.parametrize("options", [{"mode": "b"}, {"mode": "t", "encoding": "utf-8"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_as_people_save_it(tmp_path, options, encoding):
    files = opened(tmp_path, {"a.json": '{\r\n"猫": 1\r\n}\r\n'.encode(encoding)}, **options)
    declared = {"encoding": encoding} if options["mode"] == "t" and "8" not in encoding else {}
    assert list(files.parse_json_files(**declared)) == [(str(tmp_path / "a.json"), {"猫": 1})]


def test_options_length_and_closing():
    stream = io.BytesIO(b"0.1")
    pipe = given("a", stream).parse_json_files(parse_float=decimal.Decimal)
    assert len(pipe) == 1
    assert list(pipe) == [("a", decimal.Decimal("0.1"))]
    assert stream.closed


@pytest.mark.parametrize(
    ("data", "error", "hint"),
    [
        (b"", json.JSONDecodeError, "empty"),
        (b"{}\n{}\n", json.JSONDecodeError, "lines=True.*line 2"),
        (b'[1,\n"a', json.JSONDecodeError, "line 2 column 1"),
        (b"// note\n{}", json.JSONDecodeError, "no comments"),
        (b"```json\n{}\n```", json.JSONDecodeError, "Markdown"),
        (b'"caf\xe9"', UnicodeDecodeError, "encoding="),
        pytest.param(b"[" * 1_000_000, RecursionError, "nested", id="deep"),
    ],
)
def test_errors_name_the_file_and_cause(data, error, hint):
    with pytest.raises(error, match=rf"a\.json.*{hint}"):
        list(given("a.json", data).parse_json_files())


def test_encoding_is_obeyed_and_a_limit_on_lines_needs_lines():
    assert list(given("a", b'"caf\xe9"').parse_json_files(encoding="cp1252")) == [("a", "café")]
    with pytest.raises(ValueError, match="needs `lines=True`"):
        given("a", b"1").parse_json_files(max_line_length=5)


def test_trailing_comma_is_named():
    with pytest.raises(json.JSONDecodeError, match="trailing comma"):
        list(given("a.json", b"[1,\n]").parse_json_files())


@pytest.mark.parametrize("options", [{"mode": "b"}, {"mode": "t", "encoding": "utf-8"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_lines_as_people_save_them(tmp_path, options, encoding, newline):
    text = newline.join(['{"a": "猫\u2028"}', "", "  ", "\ufeff[2]", "null", "", ""])
    pipe = opened(tmp_path, {"a.jsonl": text.encode(encoding)}, **options)
    pipe = pipe.parse_json_files(lines=True, return_path=False, encoding=encoding.removesuffix("-sig"))
    assert list(pipe) == [{"a": "猫\u2028"}, [2], None]


def test_json_lines_have_paths_and_no_length():
    pipe = given("a", b"1\n2\n").parse_json_files(lines=True)
    with pytest.raises(TypeError, match="length"):
        len(pipe)
    assert list(pipe) == [("a", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b'1\n\n{"a": oops}\n', "line 3 column 7"),
        (b'{\n"a": 1\n}', "lines=False.*line 1"),
        (b"{},\n", "trailing comma"),
        (b"{'a': 1}\n", "double quotes"),
        (b'"caf\xe9"', "`encoding=`"),
    ],
)
def test_errors_in_json_lines_name_the_file_and_line(data, hint):
    with pytest.raises(ValueError, match=rf"a\.jsonl.*{hint}"):
        list(given("a.jsonl", data).parse_json_files(lines=True))


def test_an_endless_json_line_is_refused():
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: .*`max_line_length`"):
        list(given("a.jsonl", Endless(b"1\n", b" ")).parse_json_files(lines=True, max_line_length=1000))


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize(("data", "what"), [(gzip.compress(b"{}", mtime=0), "gzip"), (b"<html><p>404", "HTML")])
def test_what_is_not_json_is_named(tmp_path, mode, lines, data, what):
    with pytest.raises(ValueError, match=rf"a\.json is .*{what}"):
        list(opened(tmp_path, {"a.json": data}, mode).parse_json_files(lines=lines))
