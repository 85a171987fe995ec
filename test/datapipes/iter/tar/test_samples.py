"""How `webdataset` groups members."""

import io
import pickle
import random
import tracemalloc
from itertools import chain
from unittest import mock

import pytest

from support.shards import tar_bytes, write_tar
from support.tars import WAYS, opened, settle
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar import ReadHistory, scan_shard, shard_samples
from torchdata.datapipes.iter.tar.samples import SampleCheck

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


def read_apart(paths):
    return list(opened(paths).load_from_tar().webdataset())


def read_fused(paths):
    return list(chain.from_iterable(opened([]).load_from_tar()._samples_by_shard(opened(paths))))


def read_singly(paths):
    history = ReadHistory()
    return [sample for path in paths for sample in shard_samples(path, history=history)]


def scanned(paths):
    history = ReadHistory()
    return [offset for path in paths for offset in scan_shard(path, history=history).offsets]


every_reader = pytest.mark.parametrize("read", [read_apart, read_fused, read_singly, scanned])
PAIRS = [f"d/{number:03}.{extension}" for number in range(50) for extension in ("jpg", "json")]
SPLIT = r"'.*0\.tar/d/\d+' after those of other samples.*tar --sort=name"
MERGED = r"one sample, '.*0\.tar/cat', of \d+ files.*first dot.*cat_1\.jpg"
DOUBTFUL = {
    "directory order": (random.Random(0).sample(PAIRS, len(PAIRS)), SPLIT),
    "images first": (PAIRS[::2] + PAIRS[1::2], SPLIT),
    "appended label": ([*PAIRS, "d/005.txt"], SPLIT),
    "dotted names": ([f"{kind}.{number}.jpg" for kind in ("cat", "dog") for number in range(10)], MERGED),
    "very many members": (["cat.json", *(f"cat.{number}.jpg" for number in range(1000))], MERGED),
}
SOUND = {
    "shuffled samples": [f"{n}.{extension}" for n in random.Random(0).sample(range(50), 50) for extension in "ab"],
    "optional members": ["a.jpg", "a.txt", "b.jpg", "c.txt", "c.jpg"],
    "frames with a label": [f"{clip}.{part}" for clip in "ab" for part in ["cls", *(f"{n}.jpg" for n in range(64))]],
    "a few views": [f"{thing}.{view}.png" for thing in "ab" for view in range(9)],
    "one name in two folders": ["x/a.jpg", "x/b.jpg", "y/a.json"],
}


@every_reader
@pytest.mark.parametrize("case", DOUBTFUL)
def test_samples_that_fall_apart_or_merge_give_one_warning(tmp_path, read, case):
    names, message = DOUBTFUL[case]
    paths = [write_tar(tmp_path / f"{number}.tar", [(name, b"") for name in names]) for number in range(2)]
    with pytest.warns(UserWarning, match=message) as caught:
        read(paths)
    assert len(caught) == 1


@every_reader
@pytest.mark.parametrize("case", SOUND)
def test_sound_samples_give_none_even_in_shards_that_come_again(tmp_path, read, case):
    one, two = (write_tar(tmp_path / f"{number}.tar", SOUND[case]) for number in range(2))
    assert len(read([one, two, one, one])) == 4 * len({name.split(".")[0] for name in SOUND[case]})


def test_a_shard_is_checked_until_it_has_been_read_whole_and_again_once_it_changes(tmp_path):
    settle(path := write_tar(tmp_path / "0.tar", PAIRS))
    history = ReadHistory()
    next(shard_samples(path, history=history))
    for expected in (50, 0):
        with mock.patch.object(SampleCheck, "look_at") as look_at:
            list(shard_samples(path, history=history))
        assert look_at.call_count == expected
    write_tar(path, DOUBTFUL["images first"][0])
    with pytest.warns(UserWarning, match=SPLIT):
        list(shard_samples(path, history=history))


@pytest.mark.parametrize("late", [4000, 52_000])
def test_the_check_remembers_the_first_and_the_last_samples_in_bounded_memory(late):
    files = chain(((f"s/{number}.jpg", None) for number in range(60_000)), [(f"s/{late}.json", None)])
    tracemalloc.start()
    with pytest.warns(UserWarning, match=f"'s/{late}' after"):
        assert sum(1 for _ in IterableWrapper([]).webdataset().process_items(files)) == 60_001
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_a_signed_url_stays_out_of_the_warnings():
    names = ["a.jpg", "a.jpg", "b.jpg", "a.txt", *DOUBTFUL["dotted names"][0]]
    with pytest.warns(UserWarning, match=r"https://host/s\.tar") as caught:
        grouped(("https://me:secret@host/s.tar?Credential=secret/x&Signature=secret", names))
    assert len(caught) == 3
    assert not any("secret" in str(warning.message) for warning in caught)
