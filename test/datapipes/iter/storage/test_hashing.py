import hashlib
import io
from pathlib import Path

import pytest

from support.errors import all_text_of
from support.http_server import Resource
from torchdata.datapipes.iter import IterableWrapper

DATA = "größe\r\n".encode()
DIGEST = hashlib.sha256(DATA).hexdigest()


@pytest.mark.parametrize("data", [DATA, bytearray(DATA), DATA.decode()])
def test_data_passes_unchanged(data):
    assert list(IterableWrapper([("a", data)]).check_hash({"a": DIGEST.upper()})) == [("a", data)]


@pytest.mark.parametrize(
    ("options", "rewind", "rest"),
    [({"mode": "b"}, True, DATA), ({"mode": "b"}, False, b""), ({"encoding": "utf-8"}, True, "größe\n")],
)
def test_files(options, rewind, rest):
    Path("a").write_bytes(DATA)
    ((_, stream),) = IterableWrapper(["a"]).open_files(**options).check_hash({"a": DIGEST}, rewind=rewind)
    assert stream.read() == rest


@pytest.mark.parametrize(("wrap", "rest"), [(lambda s: s, DATA), (lambda s: io.TextIOWrapper(s, "utf-8"), "größe\n")])
def test_a_download_is_rewound(server, wrap, rest):
    url = server.add("/a", Resource(DATA))
    ((_, stream),) = IterableWrapper([url]).read_from_http().map(wrap, input_col=1).check_hash({url: DIGEST})
    assert stream.read() == rest


@pytest.mark.parametrize(("known", "problem"), [("1", "does not match"), ("2", "Unspecified hash for file")])
def test_errors_name_the_file_without_its_signature(known, problem):
    pipe = IterableWrapper([("https://host/1?sig=SECRET", b"")])
    with pytest.raises(RuntimeError, match=problem) as caught:
        list(pipe.check_hash({f"https://host/{known}?sig=SECRET": DIGEST}))
    assert "https://host/1" in str(caught.value) and "SECRET" not in all_text_of(caught.value)
