import os
from pathlib import Path

import pytest

from torchdata.datapipes.iter.shards.locations import find_shards


@pytest.fixture(autouse=True)
def files():
    for name in "a/0.tar", "a/1.TAR", "a/0.parquet", "b/0.tgz":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


def test_one_of_several_suffixes_is_enough():
    assert find_shards(["{a,b}/*.{tar,tar.gz,tgz}"], {}) == ["a/0.tar", "b/0.tgz"]


@pytest.mark.parametrize(
    "pattern", ["{a,b}/*.tar", "a/{0,9}*.tar", "a/*{0..2}.tar", "a/*.{tgz,txz}", "a/*.tar::b/*.tar"]
)
def test_any_other_glob_that_finds_nothing_is_an_error(pattern):
    with pytest.raises(FileNotFoundError, match="TarSamples finds no shards"):
        find_shards([pattern], {})


def test_a_folder_is_listed_for_the_suffixes_of_the_pipe():
    assert find_shards(["a"], {}) == ["a/0.tar", "a/1.TAR"]
    assert find_shards(["a"], {}, (".parquet",), "ParquetSamples") == ["a/0.parquet"]
    with pytest.raises(FileNotFoundError, match=r"ParquetSamples finds no shards at b.* 0\.parquet"):
        find_shards(["b"], {}, (".parquet",), "ParquetSamples")


@pytest.mark.parametrize("pattern", ["a", "a/", "a/*", "a/**", "[a]/*.[tT]*"])
def test_subfolders_are_left_out_without_a_look_at_each_shard(pattern, monkeypatch):
    Path("a/folder.tar").mkdir()
    stat, seen = os.stat, []
    monkeypatch.setattr(os, "stat", lambda path, **options: seen.append(path) or stat(path, **options))
    assert find_shards([pattern], {}) == ["a/0.tar", "a/1.TAR"]
    assert "a/0.tar" not in seen
