import decimal
import io
import json

import pytest

from support.archives import given, opened


@pytest.mark.parametrize("options", [{"mode": "b"}, {"mode": "t", "encoding": "utf-8"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_as_people_save_it(tmp_path, options, encoding):
    files = opened(tmp_path, {"a.json": '{\r\n"猫": 1\r\n}\r\n'.encode(encoding)}, **options)
    assert list(files.parse_json_files()) == [(str(tmp_path / "a.json"), {"猫": 1})]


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
        (b"{}\n{}\n", json.JSONDecodeError, "readlines.*line 2"),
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


def test_trailing_comma_is_named():
    with pytest.raises(json.JSONDecodeError, match="trailing comma"):
        list(given("a.json", b"[1,\n]").parse_json_files())
