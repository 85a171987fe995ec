"""The stored format. These layouts must stay readable."""

import hashlib
import os
from pathlib import Path

import pytest

from support.programs import python
from torchdata.datapipes.iter import IterableWrapper

PROMISE = ".promise.0f8fad5b-d9cb-469f-a165-70867728950e"


def lay_out(layout):
    for name, content in layout.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)


def read(*keys, **options):
    pipe = IterableWrapper(keys).on_disk_cache(**options).map(lambda key: (f"{key}.new", b"")).end_caching()
    return list(pipe)


def test_a_folder_laid_out_by_hand():
    lay_out({"one": b"1", "many/b": b"2", "many/a\nz": b"3", "many.torchdata_list": b'many/b\r\n"many/a\\nz"\n'})
    assert read("one", "many") == ["one", "many/b", "many/a\nz"]


def test_what_is_written():
    assert read("key") == ["key.new"]
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {
        "key.new": b"",
        "key.torchdata_list": b"key.new\n",
    }


@pytest.mark.parametrize(
    "layout",
    [
        {"key/member": b""},
        {"key.torchdata_list": b""},
        {"key.torchdata_list": b'"torn'},
        {"key.torchdata_list": b"gone\n"},
        {"key": b"half", "key" + PROMISE: b"x"},
        {"first": b"", "key.torchdata_list": b"first\n", "key" + PROMISE: b"x"},
    ],
)
def test_an_unfinished_entry_is_made_again(layout):
    lay_out(layout)
    assert read("key") == ["key.new"]
    assert not os.path.exists("key" + PROMISE)


def test_a_digest_outweighs_an_old_promise():
    lay_out({"key": b"whole", "key" + PROMISE: b"x"})
    assert read("key", hash_dict={"key": hashlib.sha256(b"whole").hexdigest()}) == ["key"]


def test_a_warm_pass_writes_nothing():
    lay_out({"c/one": b"1"})
    os.utime("c", ns=(1, 1))
    assert read("c/one") == ["c/one"]
    assert os.stat("c").st_mtime_ns == 1


def test_a_folder_that_0_9_0_filled(old_torchdata, tmp_path):
    pytest.importorskip("portalocker")
    script = """
from torchdata.datapipes.iter import IterableWrapper
list(IterableWrapper(["c/one"]).on_disk_cache(str).map(lambda key: (key, [b"1"])).end_caching())
list(IterableWrapper(["c/many"]).on_disk_cache(str).flatmap(lambda k: [(k + "/" + n, [b"2"]) for n in "ba"]).end_caching())
"""  # noqa: E501
    python("-c", script, path=[old_torchdata], cwd=tmp_path)
    assert read("c/one", "c/many") == ["c/one", "c/many/b", "c/many/a"]
