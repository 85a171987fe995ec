"""How `webdataset` groups members."""

import io
import pickle
import random
from itertools import chain, groupby
from unittest import mock

import pytest

from support.shards import payload, tar_bytes, write_tar
from support.tars import WAYS, Remote, events, opened, settle
from torchdata.datapipes.iter import IterableWrapper, TarSamples
from torchdata.datapipes.iter.tar import samples as samples_module
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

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


def test_paths_and_keys_leave_as_plain_strings(tmp_path):
    members = opened([write_tar(tmp_path / "s.tar", ["a.jpg"])]).load_from_tar(on_error="warn")
    assert type(pickle.loads(pickle.dumps(next(iter(members))[0]))) is str
    assert type(next(iter(members.webdataset()))["__key__"]) is str


@pytest.mark.parametrize("item", ["ab", (1, 2), ("a.jpg", 1, 2)])
def test_other_items_are_refused(item):
    with pytest.raises(TypeError, match=r"webdataset takes \(path, value\) pairs"):
        list(IterableWrapper([item]).webdataset())


def read_apart(paths):
    return opened(paths).load_from_tar().webdataset()


def read_fused(paths):
    return chain.from_iterable(opened([]).load_from_tar()._samples_by_shard(opened(paths)))


def read_singly(paths):
    return (sample for path in paths for sample in shard_samples(path))


def scanned(paths):
    return (key for path in paths for key in scan_shard(path).keys)


READERS = [read_apart, read_fused, read_singly]
every_reader = pytest.mark.parametrize("read", [*READERS, scanned])
PAIRS = [f"d/{number:03}.{extension}" for number in range(50) for extension in ("jpg", "json")]
SPLIT = r"'.*0\.tar/d/\d+' after those of other samples.*tar --sort=name"
UNSORTED = {
    "directory order": random.Random(0).sample(PAIRS, len(PAIRS)),
    "images first": PAIRS[::2] + PAIRS[1::2],
    "appended label": [*PAIRS, "d/005.txt"],
}
SOUND = {
    "shuffled samples": [f"{n}.{extension}" for n in random.Random(0).sample(range(50), 50) for extension in "ab"],
    "optional members": ["a.jpg", "a.txt", "b.jpg", "c.txt", "c.jpg"],
    "frames with a label": [f"{clip}.{part}" for clip in "ab" for part in ["cls", *(f"{n}.jpg" for n in range(150))]],
    "a few views": [f"{thing}.{view}.png" for thing in "ab" for view in range(100)],
    "a key that comes again": ["a.jpg", "a.txt", "b.jpg", "a.txt", "a.jpg"],
    "one name in two folders": ["x/a.jpg", "x/b.jpg", "y/a.json"],
}


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("case", UNSORTED)
def test_a_sample_that_returns_is_an_error_before_its_second_piece(tmp_path, read, case):
    keys = []
    with pytest.raises(ValueError, match=SPLIT):
        for sample in read([write_tar(tmp_path / "0.tar", UNSORTED[case])]):
            keys.append(sample["__key__"])
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("source", [lambda path: None, Remote])
@pytest.mark.parametrize("case", UNSORTED)
def test_an_unsorted_shard_is_scanned_and_read_as_whole_samples(tmp_path, case, source, mode):
    path, expected = write_tar(tmp_path / "0.tar", UNSORTED[case], mode), {}
    for name in UNSORTED[case]:
        expected.setdefault(name[:5], {})[name[5:]] = payload(name)
    assert scan_shard(path, source(path))[:4] == (50, None, list(expected), True)
    samples = list(shard_samples(path, source(path), gather=True))
    assert [sample.pop("__key__") for sample in samples] == [f"{path}/{key}" for key in expected]
    assert [{name: file.read() for name, file in sample.items()} for sample in samples] == list(expected.values())


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tar_samples_gives_whole_samples_of_an_unsorted_shard(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = write_tar(tmp_path / "0.tar", UNSORTED["directory order"], mode)
    for _ in "scanned", "remembered":
        samples = [(sample.pop("__key__")[-5:], sample) for sample in TarSamples(path, shuffle=True)]
        assert len(samples) == 50
        files = {key + extension: file.read() for key, sample in samples for extension, file in sample.items()}
        assert files == {name: payload(name) for name in PAIRS}


def test_no_sample_of_a_damaged_unsorted_shard_counts_as_whole(tmp_path):
    (path := tmp_path / "0.tar").write_bytes(tar_bytes(UNSORTED["images first"])[: 80 * 1536])
    with pytest.warns(UserWarning, match="no end marker"):
        assert scan_shard(str(path), on_skip=lambda: None).samples == 0
        assert list(shard_samples(str(path), gather=True, on_skip=lambda: None)) == []


@every_reader
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "a.json", "a.jpg"], r"0\.tar/a\.jpg' twice"),
        ([f"cat.{number}.jpg" for number in range(101)], r"one sample, '.*0\.tar/cat', of 101 files.*cat_1\.jpg"),
    ],
)
def test_samples_that_would_merge_are_an_error(tmp_path, read, names, message):
    with pytest.raises(ValueError, match=message):
        next(iter(read([write_tar(tmp_path / "0.tar", names)])))


def test_a_name_that_comes_twice_in_an_unsorted_shard_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"d/005\.json' twice"):
        scan_shard(write_tar(tmp_path / "0.tar", [*PAIRS, "d/005.json"]))


@every_reader
@pytest.mark.parametrize("case", SOUND)
def test_sound_samples_pass_even_in_shards_that_come_again(tmp_path, read, case):
    one, two = (write_tar(tmp_path / f"{number}.tar", SOUND[case]) for number in range(2))
    assert sum(1 for _ in read([one, two, one, one])) == 4 * len(list(groupby(n.split(".")[0] for n in SOUND[case])))


@every_reader
def test_folders_named_like_meta_mean_what_they_do_to_webdataset(tmp_path, read):
    webdataset = pytest.importorskip("webdataset.tariterators")
    names = ["a.cls", "__meta__/a.json", "a.txt", "__a.b__", "__b.cls", "__c/d.cls", "e/__f__/g.cls", "./__h__/i.cls"]
    path = write_tar(tmp_path / "0.tar", names)
    with open(path, "rb") as file:
        files = webdataset.tar_file_expander([{"url": path, "stream": file}])
        theirs = [sample["__key__"].removeprefix("./") for sample in webdataset.group_by_keys(files)]
    ours = [key if read is scanned else key["__key__"].removeprefix(f"{path}/") for key in read([path])]
    assert ours == theirs
    assert len(list(opened([path]).load_from_tar())) == len(names)


def test_a_written_sample_is_never_taken_for_metadata(tmp_path):
    webdataset = pytest.importorskip("webdataset.tariterators")
    samples = IterableWrapper([{"__key__": "__background__/1", ".cls": 1}, {"__key__": "__a", ".b__": b""}])
    (path,) = samples.save_to_shards(str(tmp_path / "{}.tar"))
    assert layout(read_apart([path])) == [(f"{path}/__background__/1", ".cls"), (f"{path}/__a", ".b__")]
    with open(path, "rb") as file:
        assert len(list(webdataset.tar_file_iterator(file))) == 2


def test_a_shard_is_checked_until_it_has_been_read_whole_and_again_once_it_changes(tmp_path):
    settle(path := write_tar(tmp_path / "0.tar", PAIRS))
    pipe = opened([path]).load_from_tar()

    def samples():
        return next(pipe._samples_by_shard(opened([path])))

    next(samples())
    for expected in (50, 0):
        with mock.patch.object(samples_module, "_check") as check:
            list(samples())
        assert check.call_count == expected
    write_tar(path, UNSORTED["images first"])
    for _ in range(2):
        settle(path)
        with pytest.raises(ValueError, match=SPLIT):
            list(samples())


@pytest.mark.parametrize(("late", "noticed"), [(24, True), (500, False), (950, True)])
def test_the_check_remembers_the_first_and_the_last_samples(monkeypatch, late, noticed):
    monkeypatch.setattr(samples_module, "REMEMBERED", 100)
    files = [*((f"s/{number}.jpg", None) for number in range(1000)), (f"s/{late}.json", None)]
    assert (events(IterableWrapper(files).webdataset(), len)[-1][0] != "item") == noticed


@pytest.mark.parametrize("names", [["a.jpg", "a.jpg"], ["a.jpg", "b.jpg", "a.txt"], [f"a.{n}.b" for n in range(101)]])
def test_a_signed_url_stays_out_of_the_errors(names):
    with pytest.raises(ValueError, match=r"https://host/s\.tar") as caught:
        grouped(("https://me:secret@host/s.tar?Credential=secret/x&Signature=secret", names))
    assert "secret" not in str(caught.value)
