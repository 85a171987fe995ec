import itertools
import json
from pathlib import Path

import pytest

from support.shards import write_shards
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.shards.format import Count
from torchdata.datapipes.iter.shards.index import ShardIndex, index_location, keys_from_bytes, keys_to_bytes

STORED = Path(__file__).parent / "stored"
COUNT = Count(3, 10240, 1, 10240, 7)


def numbers(index):
    return [part and list(part) for part in (index.offsets, index.checksums, index.rows, index.lines)]


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("index-1.idx", Count(3, 10240, 1), [[512, 2560, 5632], None, None, None]),
        ("index-2.idx", COUNT, [[512, 2560, 5632], [1, 2**32 - 1, 7], None, None]),
        ("index-2-lines.idx", Count(5, 9000, 1, 9000, 7), [[0, 4100], [1, 7], [3, 5], [4, 6]]),
    ],
)
def test_the_stored_formats_are_read_and_written(name, count, expected):
    index = ShardIndex.from_bytes(data := (STORED / name).read_bytes(), name)
    assert (index.count, numbers(index)) == (count, expected)
    assert ShardIndex.from_head(data[: data.index(b"blocks") + 12]).count == count
    assert index.to_bytes() == data or name == "index-1.idx"


def test_the_stored_keys_are_read_and_written():
    data, keys = (STORED / "index-2.keys").read_bytes(), ["a", "b/\u00e9", "\udcff"]
    assert keys_from_bytes(data, COUNT) == keys and keys_to_bytes(keys, COUNT) == data
    with pytest.raises(ValueError, match="another shard"):
        keys_from_bytes(data, COUNT._replace(checksum=8))


def test_no_flipped_bit_changes_an_index_unnoticed():
    data = (STORED / "index-2.idx").read_bytes()
    for at, bit in itertools.product(range(len(data) - 1), range(8)):
        with pytest.raises(ValueError, match=r"Cannot read the index a\.idx"):
            ShardIndex.from_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :], "a.idx")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"format": 3}, "newer"),
        ({"format": True}, "not an index"),
        ({"samples": 2}, "3 offsets for 2 samples"),
        ({"samples": "3"}, "number of samples"),
        ({"size": -1}, "size"),
        ({"size": 5632}, "within the shard"),
        ({"blocks": [1, 0, 1]}, "rising"),
        ({"blocks": [1, 1.5, 1]}, "whole numbers"),
        ({"version": []}, "version"),
    ],
)
def test_a_bad_field_is_named(change, phrase):
    data = json.dumps(json.loads((STORED / "index-1.idx").read_bytes()) | change).encode()
    with pytest.raises(ValueError, match=rf"index https://host/a\.idx\?\.\.\.: .*{phrase}"):
        ShardIndex.from_bytes(data, "https://host/a.idx?token=secret")


@pytest.mark.parametrize("data", [b"", b"\xff", b"<html>", b"[" * 100_000, b"9" * 10_000], ids=range(5))
def test_other_files_are_refused(data):
    with pytest.raises(ValueError, match=r"Cannot read the index a\.idx"):
        ShardIndex.from_bytes(data, "a.idx")


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        ("a.tar", ".torchdata-index/a.tar.idx"),
        ("s3://bucket/what?/a.tar", "s3://bucket/what?/.torchdata-index/a.tar.idx"),
        ("https://host/a.tar?token=b/c", "https://host/.torchdata-index/a.tar.idx?token=b/c"),
    ],
)
def test_location(shard, expected):
    assert index_location(shard) == expected


def test_listings_do_not_pick_it_up(tmp_path):
    (shard,) = write_shards(tmp_path, 1, 1)
    Path(index_location(shard)).parent.mkdir()
    Path(index_location(shard)).write_bytes(ShardIndex(COUNT).to_bytes())
    folder = IterableWrapper([str(tmp_path)])
    assert list(folder.list_files()) == list(folder.list_files("*.tar", recursive=True)) == [shard]
