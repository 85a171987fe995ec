import io
import multiprocessing
import os
import shutil
import signal
import subprocess
import tarfile
import zlib
from pathlib import Path

import numpy
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from support.ranks import on_ranks
from support.stores import read_object, s3_bucket
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes._io.stores import list_urls
from torchdata.datapipes._ranks import worker_and_count
from torchdata.datapipes.iter import IterableWrapper, TarSamples
from torchdata.datapipes.iter.shards.index import ShardIndex, index_location, keys_location
from torchdata.datapipes.utils import decode_sample

PIXELS = numpy.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=numpy.uint8)


def labelled(count):
    return IterableWrapper([{"__key__": f"{number:04}", ".cls": number} for number in range(count)])


def samples_in(paths):
    return IterableWrapper(list(paths)).open_files("b").load_from_tar().webdataset()


def labels_in(paths):
    return [sample[".cls"] for sample in samples_in(paths).map(decode_sample)]


def members_in(path):
    with tarfile.open(path) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def mixed():
    Image.fromarray(PIXELS).save(jpeg := io.BytesIO(), "JPEG", quality=50)
    fields = {".jpg": jpeg.getvalue(), ".seg.png": PIXELS, ".npy": PIXELS / 7, ".json": {"é": [1]}, ".txt": "猫\r\n"}
    keys = ["a", "folder.v1/b", "é" * 120, "deep/" * 40 + "c"]
    return IterableWrapper([{"__key__": key, ".cls": label, **fields} for label, key in enumerate(keys)])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.zst"])
def test_samples_come_back_through_decode_sample(tmp_path, mixed, suffix):
    paths = list(mixed.save_to_shards(tmp_path / ("new/{:02d}" + suffix), max_samples=3))
    assert paths == [f"{tmp_path}/new/{number}{suffix}" for number in ("00", "01")]
    assert (b"ustar" in Path(paths[0]).read_bytes()[257:262]) == (suffix == ".tar")
    for label, (found, put) in enumerate(zip(samples_in(paths).map(decode_sample), mixed, strict=True)):
        assert found.pop("__key__") == f"{paths[label // 3]}/{put['__key__']}"
        assert numpy.array_equal(found.pop(".jpg"), Image.open(io.BytesIO(put[".jpg"])))
        assert numpy.array_equal(found.pop(".seg.png"), PIXELS) and numpy.array_equal(found.pop(".npy"), PIXELS / 7)
        assert found == {".cls": label, ".json": {"é": [1]}, ".txt": "猫\r\n"}


@pytest.mark.parametrize("decode", [dict, decode_sample])
def test_resharding_changes_no_member(tmp_path, mixed, decode):
    first = list(mixed.save_to_shards(tmp_path / "a{}.tar", max_samples=2))
    [second] = samples_in(first).shuffle().map(decode).save_to_shards(tmp_path / "b{}.tar")
    assert members_in(second) == members_in(first[0]) | members_in(first[1])


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_gnu_tar_and_webdataset_read_the_shards(tmp_path, mixed, suffix):
    [path] = mixed.save_to_shards(tmp_path / ("{}" + suffix))
    (out := tmp_path / "out").mkdir()
    result = subprocess.run(["tar", "xf", path, "-C", out], capture_output=True, timeout=60, check=True)
    assert result.stderr == b""
    assert {name: (out / name).read_bytes() for name in files_in(out)} == members_in(path)

    theirs = list(pytest.importorskip("webdataset").WebDataset([path], shardshuffle=False).decode("rgb8"))
    assert [(each["__key__"], each["cls"]) for each in theirs] == [(each["__key__"], each[".cls"]) for each in mixed]
    assert numpy.array_equal(theirs[0]["seg.png"], PIXELS) and theirs[0]["json"] == {"é": [1]}
    [again] = IterableWrapper(theirs).save_to_shards(tmp_path / "again{}.tar")
    assert members_in(again).keys() == members_in(path).keys()


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_each_shard_has_its_index(tmp_path, mixed, suffix):
    [path] = mixed.save_to_shards(tmp_path / ("{}" + suffix))
    with tarfile.open(path) as archive:
        offsets = [entry.offset for entry in archive if entry.name.endswith(".cls")]
    index = ShardIndex.from_bytes(Path(index_location(path)).read_bytes(), path)
    data, is_plain = Path(path).read_bytes(), suffix == ".tar"
    assert index.count[:3] == (4, len(data), is_plain) and index.count.checksum == zlib.crc32(data)
    assert list(index.offsets or ()) == offsets * is_plain
    assert list(index.checksums or ()) == [zlib.crc32(data[:end]) for end in [*offsets[1:], None]] * is_plain
    assert sorted(sample[".cls"] for sample in TarSamples(tmp_path, shuffle=True).map(decode_sample)) == [0, 1, 2, 3]


def test_max_bytes_holds_exactly(tmp_path):
    # Each sample takes two blocks, and so does the end marker.
    for limit, sizes in [(4096, [4096, 4096, 2048]), (4095, [3072, 3072, 3072, 2048])]:
        paths = list(labelled(7).save_to_shards(tmp_path / f"{limit}-{{}}.tar", max_bytes=limit))
        assert list(map(os.path.getsize, paths)) == sizes
        assert labels_in(paths) == list(range(7))
    assert labels_in(labelled(2).save_to_shards(tmp_path / "{}.tar", max_bytes=10)) == [0, 1]


def test_no_samples_give_no_shard(tmp_path):
    assert list(labelled(0).save_to_shards(tmp_path / "{}.tar")) == files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("key", "stem"),
    [
        ("/data/in.tar.gz/cats/1", "cats/1"),
        ("https:/me:secret@host/in.tar?token=a/secret/1", "1"),
        ("s3:/me:secret@bucket/shard/1", "1"),
        ("../../up\\1", "up/1"),
        (0, "0"),
        (None, "000000_000000"),
    ],
)
def test_names_hold_no_archive_and_no_credentials(tmp_path, key, stem):
    [path] = IterableWrapper([{"__key__": key, "__url__": "secret", "cls": 1}]).save_to_shards(tmp_path / "{}.tar")
    assert members_in(path) == {f"{stem}.cls": b"1"}


def test_samples_with_one_name_stay_apart(tmp_path):
    keys = ["a.tar/1", "2/1", "b.tar/1", "c.tar/1"]
    samples = IterableWrapper([{"__key__": key, ".cls": label} for label, key in enumerate(keys)])
    [path] = samples.save_to_shards(tmp_path / "{}.tar")
    assert list(members_in(path)) == ["1.cls", "2/1.cls", "2/2/1.cls", "3/1.cls"]
    assert labels_in([path]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        ({"__key__": "cat.0", ".cls": 1}, "'cat.0'.*dot"),
        ({"__key__": "k"}, "'k' with no field"),
        ({"__key__": "k", ".cls": 1, "CLS": 2}, "letter case"),
        ({"__key__": "k", "a/b.cls": 1}, "slash"),
        ({"__key__": "k" * 20_000, ".cls": 1}, "Shorten"),
        ({"__key__": "k", ".cls": "cat"}, "'.cls' of sample 'k'"),
        (("k", b""), "is a dict"),
    ],
)
def test_a_bad_sample_leaves_only_whole_shards(tmp_path, sample, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        list(IterableWrapper([*labelled(3), sample]).save_to_shards(tmp_path / "{}.tar", max_samples=2))
    assert files_in(tmp_path) == [".torchdata-index/0.tar.idx", ".torchdata-index/0.tar.keys", "0.tar"]


def test_a_killed_job_leaves_only_whole_shards_and_can_be_run_again(tmp_path):
    def die(sample):
        return sample if sample[".cls"] < 3 else os.kill(os.getpid(), signal.SIGKILL)

    doomed = labelled(5).map(die).save_to_shards(tmp_path / "{}.tar", max_samples=2)
    process = multiprocessing.get_context("fork").Process(target=list, args=(doomed,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [path.name for path in tmp_path.glob("*.tar")] == ["0.tar"]
    assert labels_in(labelled(5).save_to_shards(tmp_path / "{}.tar", max_samples=2)) == list(range(5))


@pytest.mark.parametrize("pattern", ["a.tar", "a-%06d.tar", "{0..9}.tar", "{}-{}.tar", "{:e}.tar", "https://h/{}.tar"])
def test_a_bad_pattern_is_refused_when_built(pattern):
    with pytest.raises(ValueError, match=r"train-\{:06d\}\.tar"):
        labelled(1).save_to_shards(pattern)


@pytest.mark.parametrize("store", ["local", "memory", "s3"])
def test_any_store_and_no_loss_of_other_data(request, tmp_path, store):
    if store == "s3":
        s3_bucket(request, {})
    folder = {"local": str(tmp_path), "memory": f"memory://{tmp_path.name}", "s3": "s3://bucket/data"}[store]

    def save(pipe, **options):
        return list(pipe.save_to_shards(folder + "/{}.tar", max_samples=2, **options))

    paths = save(labelled(3))
    assert save(labelled(3)) == paths == [f"{folder}/0.tar", f"{folder}/1.tar"]
    before = read_object(paths[0])
    with tarfile.open(fileobj=io.BytesIO(before)) as archive:
        assert archive.getnames() == ["0000.cls", "0001.cls"]
    other = IterableWrapper([{"__key__": "0000", ".cls": 7}, {"__key__": "0001", ".cls": 8}])
    with pytest.raises(FileExistsError, match=r"0\.tar exists.*overwrite=True"):
        save(other)
    assert read_object(paths[0]) == before and len(list_urls(folder)) == 2
    with pytest.raises(FileExistsError, match=r"1\.tar is left from an earlier run"):
        save(labelled(2))
    if store != "local":
        with pytest.raises(FileExistsError, match=r"1\.tar is left from an earlier run"):
            save(other, overwrite=True)
        assert read_object(paths[0]) == before
    assert save(other.concat(labelled(2)), overwrite=True) == paths
    assert read_object(paths[0]) != before
    assert ShardIndex.from_bytes(read_object(index_location(paths[1])), "").count[:3] == (2, 3072, 1)


@pytest.mark.parametrize("name", ["[a]{:03}.tar", "7{}/part.tar", "{:x}.tar"])
def test_overwriting_leaves_only_the_new_data_set(tmp_path, name):
    old = list(labelled(12).save_to_shards(tmp_path / "used" / name, max_samples=1))
    if "x" not in name:
        for path in old[5], index_location(old[5]), keys_location(index_location(old[5])):
            os.remove(path)
    for folder in tmp_path / "used", tmp_path / "fresh":
        list(labelled(1).save_to_shards(folder / "other{}.tar"))
        assert labels_in(labelled(3).save_to_shards(folder / name, max_samples=2, overwrite=True)) == [0, 1, 2]
    assert files_in(tmp_path / "used") == files_in(tmp_path / "fresh")


@pytest.mark.parametrize("max_samples", [3, 5, 8])
def test_shards_are_reshuffled_in_place(tmp_path, max_samples):
    old = list(labelled(40).save_to_shards(tmp_path / "{}.tar", max_samples=5))
    bare = samples_in(reversed(old)).map(lambda sample: {".cls": sample[".cls"]})
    list(bare.save_to_shards(tmp_path / "{}.tar", max_samples=max_samples, overwrite=True))
    assert sorted(labels_in(map(str, tmp_path.glob("*.tar")))) == list(range(40))


@pytest.mark.parametrize(
    ("labels", "workers", "reason"),
    [([9, 9, "cat"], 0, "Cannot encode"), ([], 0, "left from"), ([9] * 4, 2, "several")],
)
def test_an_overwrite_that_cannot_finish_changes_nothing(tmp_path, labels, workers, reason):
    old, files = list(labelled(4).save_to_shards(tmp_path / "{}.tar", max_samples=1)), files_in(tmp_path)
    samples = IterableWrapper([{".cls": label} for label in labels]).sharding_filter()
    pipe = samples.save_to_shards(tmp_path / "{}.tar", max_samples=1, overwrite=True)
    with pytest.raises((ValueError, FileExistsError), match=reason):
        through_loader2(pipe, workers) if workers else list(pipe)
    assert labels_in(old) == [0, 1, 2, 3]
    assert workers or files_in(tmp_path) == files


def through_loader2(pipe, workers, start="fork"):
    with DataLoader2(
        pipe, reading_service=MultiProcessingReadingService(workers, start), allow_unsharded=True
    ) as loader:
        return list(loader)


def through_torch(pipe, workers, start="fork"):
    return list(DataLoader(pipe, batch_size=None, num_workers=workers, multiprocessing_context=start))


@pytest.mark.parametrize("load", [through_loader2, through_torch])
def test_workers_never_write_one_name(tmp_path, load):
    paths = load(labelled(20).sharding_filter().save_to_shards(tmp_path / "{}.tar", max_samples=3, overwrite=True), 2)
    assert len(set(paths)) == len(paths) == 8
    assert sorted(labels_in(paths)) == list(range(20))


@pytest.mark.parametrize("load", [through_loader2, through_torch])
def test_ranks_never_write_one_name(tmp_path, load):
    def write(rank):
        # A spawned worker is not in the process group, and the ranks differ in their numbers of workers.
        source = IterableWrapper(list(labelled(20))[rank::2])
        source = source if rank else source.enumerate().filter(is_this_workers).map(second)
        pipe = source.save_to_shards(tmp_path / "{}.tar", max_samples=3, overwrite=True)
        return load(pipe, 1, "spawn") if rank else load(pipe, 2)

    paths = [path for paths in on_ranks(write) for path in paths]
    assert len(set(paths)) == len(paths) == 8
    assert sorted(labels_in(paths)) == list(range(20))


def is_this_workers(pair):
    worker, workers = worker_and_count()
    return pair[0] % workers == worker


def second(pair):
    return pair[1]
