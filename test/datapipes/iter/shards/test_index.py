import json
from pathlib import Path

import pytest

from support.shards import write_shards
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.shards.index import ShardIndex, index_location

STORED = Path(__file__).parent / "stored"


def test_the_stored_format_is_read_and_written():
    data = (STORED / "index-1.idx").read_bytes()
    index = ShardIndex(10240, 3, [512, 2560, 5632], '"v1"')
    assert ShardIndex.from_bytes(data, "a.idx") == index
    assert index.to_bytes() == data


@pytest.mark.parametrize("index", [ShardIndex(77, 5), ShardIndex(None, 1, [0]), ShardIndex(10240, 0, [])])
def test_round_trip(index):
    assert ShardIndex.from_bytes(index.to_bytes(), "a.idx") == index


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"format": 2}, "newer"),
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
    Path(index_location(shard)).write_bytes(ShardIndex(10240, 1).to_bytes())
    folder = IterableWrapper([str(tmp_path)])
    assert list(folder.list_files()) == list(folder.list_files("*.tar", recursive=True)) == [shard]
