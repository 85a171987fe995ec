"""How `webdataset` groups members."""

import io
import pickle

import pytest

from support.shards import tar_bytes, write_tar
from support.tars import WAYS, opened
from torchdata.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("error")


def layout(samples):
    return [(sample.pop("__key__"), *sample) for sample in samples]


def grouped(*archives):
    streams = [(path, io.BytesIO(tar_bytes(names))) for path, names in archives]
    return layout(IterableWrapper(streams).load_from_tar().webdataset())


def test_the_extension_starts_at_the_first_dot_of_the_file_name():
    names = ["./v1.0/a.jpg", "v1.0/a.seg.png", "v1.0/README", "v1.0/a.JSON", "v1.1/a.jpg"]
    assert grouped(("s.0.tar", names)) == [
        ("s.0.tar/v1.0/a", ".jpg", ".seg.png", ".JSON"),
        ("s.0.tar/v1.1/a", ".jpg"),
    ]


def test_files_that_macos_adds_are_ignored():
    names = [".DS_Store", "._a.jpg", "a.jpg", "._a.json", "a.json", "._d", "d/._b.jpg", "d/b.jpg", ".cache/c.jpg"]
    assert grouped(("s", names)) == [("s/a", ".jpg", ".json"), ("s/d/b", ".jpg"), ("s/.cache/c", ".jpg")]


@pytest.mark.parametrize("stem", ["a", "/data/a", "../a"])
@pytest.mark.parametrize("second", ["two.tar", "one.tar"])
def test_samples_of_two_shards_are_never_merged(stem, second):
    samples = grouped(("one.tar", [f"{stem}.jpg"]), (second, [f"{stem}.json"]))
    assert [sample[1:] for sample in samples] == [(".jpg",), (".json",)]


def test_samples_are_not_merged_across_an_empty_shard_or_with_a_shard_inside():
    assert len(grouped(("s", ["a.jpg"]), ("empty", ["README"]), ("s", ["a.json"]))) == 2
    assert len(grouped(("s", ["t/a.jpg"]), ("s/t", ["a.json"]))) == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_shard_listed_twice_gives_its_samples_twice(tmp_path, way):
    path = write_tar(tmp_path / "s.tar", ["a.jpg", "a.json"])
    assert layout(opened([path] * 3, way).load_from_tar().webdataset()) == [(f"{path}/a", ".jpg", ".json")] * 3


def test_a_repeated_member_starts_another_sample_with_one_warning():
    files = [("s/a.jpg", 1), ("s/a.json", 2), ("s/a.jpg", 3), ("s/a.json", 4), ("s/a.json", 5)]
    with pytest.warns(UserWarning, match=r"'a\.jpg' twice in s\b") as caught:
        samples = list(IterableWrapper(files).webdataset())
    assert [list(sample.values()) for sample in samples] == [["s/a", 1, 2], ["s/a", 3, 4], ["s/a", 5]]
    assert len(caught) == 1


def test_paths_and_keys_leave_as_plain_strings(tmp_path):
    members = opened([write_tar(tmp_path / "s.tar", ["a.jpg"])]).load_from_tar(on_error="warn")
    assert type(pickle.loads(pickle.dumps(next(iter(members))[0]))) is str
    assert type(next(iter(members.webdataset()))["__key__"]) is str


@pytest.mark.parametrize("item", ["ab", (1, 2), ("a.jpg", 1, 2)])
def test_other_items_are_refused(item):
    with pytest.raises(TypeError, match=r"webdataset takes \(path, value\) pairs"):
        list(IterableWrapper([item]).webdataset())
