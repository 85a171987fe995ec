"""Tar shards, read as the sharded sources read them: by their counts and the numbers of their samples."""

import gzip
import io
import json
import os
import pickle
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data.datapipes.utils.common import StreamWrapper

from support.errors import all_text_of
from support.opened_shards import Opened
from support.resources import no_leaks
from support.served_shards import serve_folder, take_bytes_asked, write_counted
from support.shards import checked_key, payload, tar_bytes, write_tar
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.shards import buffers
from torchdata.datapipes.iter.shards import store as store_module
from torchdata.datapipes.iter.shards.cache import BlockCache
from torchdata.datapipes.iter.shards.format import Count

# A sample of `write_counted` takes two headers and four blocks of data.
SAMPLE_BYTES = 6 * 512
INDEX = Path(".torchdata-index/0.tar.idx")
both_modes = pytest.mark.parametrize("tolerant", [False, True], ids=["raise", "warn"])


def served(request, **options):
    assert main(["index", "."]) == 0
    server = serve_folder(request, ".", **options)
    return Opened(server.url + "/0.tar"), server


def as_format_1():
    fields = json.loads(INDEX.read_bytes())
    INDEX.write_text(json.dumps({"format": 1} | {name: fields[name] for name in ("size", "samples", "blocks")}))
    INDEX.with_name("counts.json").unlink()


def contents(samples):
    return [
        {name: value if name == "__key__" else (value.name, value.read()) for name, value in s.items()} for s in samples
    ]


@pytest.mark.parametrize("place", ["local", "cached", "http", "no ranges", "chunked"])
@pytest.mark.parametrize("kind", ["scanned", "counted", "format 1", "compressed"])
def test_any_numbers_give_their_samples(request, tmp_path, place, kind):
    expected = write_counted(".", [60])
    if kind == "compressed":
        Path("0.tar").write_bytes(gzip.compress(Path("0.tar").read_bytes()))
    assert main(["index", "."]) == 0
    if kind == "format 1":
        as_format_1()
    options = {"no ranges": {"ranges": False}, "chunked": {"ranges": False, "framing": "chunked"}}.get(place, {})
    location = "0.tar" if place == "local" else serve_folder(request, ".", **options).url + "/0.tar"
    cache = BlockCache(str(tmp_path / "cache"), 1 << 24) if place == "cached" else None
    shard, rng = Opened(location, {"0.tar": 60} if kind == "counted" else None, cache=cache), random.Random(0)
    assert shard.count.unit == (kind in ("scanned", "format 1") and not options)
    for size in 1, 5, 50, 60:
        numbers = sorted(rng.sample(range(60), size))
        assert shard.read(numbers[: size // 2], numbers[size // 2 :]) == [expected[number] for number in numbers]
    assert [key[-9:] for key in shard.store.keys(location, shard.count)] == expected


FOLDERS = ["", "", "_", "a-", "./", "d/", "a.b/c/", "/", "../", "d//", "./__m__/", "d\\", "é/", "long/" * 20, "\udcff/"]
OTHERS = ["README", "._a.txt", "d/.hidden", ".txt", "__meta__/a.txt", "folder.d/"]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("format_1", [False, True])
def test_samples_are_those_of_the_chain(form, format_1):
    rng = random.Random(form)
    with tarfile.open("0.tar", "w", format=form) as tar:
        for number in range(300):
            stem = rng.choice(FOLDERS) + str(number).zfill(rng.choice([1, 1, 92]))
            names = [stem + extension for extension in rng.sample([".txt", ".seg.png", ".é", "."], rng.randint(1, 3))]
            if number % 3 == 0:
                names.insert(rng.randint(0, len(names)), rng.choice(OTHERS))
            for name in names:
                info = tarfile.TarInfo(name)
                info.type, info.mtime = tarfile.DIRTYPE if name[-1] == "/" else tarfile.REGTYPE, rng.choice([1, 1.5])
                info.size = rng.choice([0, 1, 512, 700]) * info.isreg()
                if len(name.encode(errors="replace")) <= 100 or "long" in name or form != tarfile.USTAR_FORMAT:
                    tar.addfile(info, io.BytesIO(rng.randbytes(info.size)))
    expected = contents(IterableWrapper(["0.tar"]).open_files("b").load_from_tar().webdataset())
    assert main(["index", "."]) == 0
    if format_1:
        as_format_1()
    shard = Opened("0.tar")
    assert shard.count.unit == 1 and len(expected) > 250
    assert contents(shard.samples()) == contents(pickle.loads(pickle.dumps(shard.samples()))) == expected


ODD_SAMPLES = [
    *([f"{stem}.txt", f"{stem}.seg.png"] for stem in ("odd", "o.d", "o/d", "o\\d", "__d", "./d", ".od", "éd", "/od")),
    ["odd.txt", "odd.seg.pnG"],
    ["odd.txt", "oDd.seg.png"],
    *([f"{folder}odd.txt", f"{folder}odd.seg.png"] for folder in FOLDERS),
    *([other, "odd.txt", "odd.seg.png"] for other in OTHERS),
    *(["odd.txt", "odd.seg.png", other] for other in OTHERS),
    ["odd.txt"],
    ["odd.seg.png", "odd.txt"],
    ["odd.txt", "odd.seg.png", "odd.json"],
    ["odd.a.txt", "odd.a.seg.png"],
    ["odd.txt", "odd.png"],
]


@pytest.mark.parametrize(("form", "mtime"), [(tarfile.GNU_FORMAT, 1), (tarfile.PAX_FORMAT, 1.5)])
@pytest.mark.parametrize("folder", ["", "./", "a.b/c/"])
def test_one_odd_sample_among_like_ones_is_that_of_the_chain(form, mtime, folder):
    rng = random.Random(0)
    for number, odd in enumerate(ODD_SAMPLES):
        samples = [[f"{folder}{each:03}.txt", f"{folder}{each:03}.seg.png"] for each in range(30)]
        samples.insert(rng.choice([0, 7, 7, 30]), [folder + name for name in odd])
        with tarfile.open(f"{number}.tar", "w", format=form) as tar:
            for name in (name for sample in samples for name in sample):
                info = tarfile.TarInfo(name)
                info.type, info.mtime = tarfile.DIRTYPE if name[-1] == "/" else tarfile.REGTYPE, mtime
                info.size = rng.choice([0, 1, 512, 700]) * info.isreg()
                tar.addfile(info, io.BytesIO(rng.randbytes(info.size)))
        expected = contents(IterableWrapper([f"{number}.tar"]).open_files("b").load_from_tar().webdataset())
        assert len(expected) >= 30 and contents(Opened(f"{number}.tar").samples()) == expected, odd


def test_members_are_whole_streams():
    write_counted(".", [3])
    sample, data = Opened("0.tar").samples()[0], payload("000-00000.jpg")
    with sample[".jpg"] as member:
        assert isinstance(member, StreamWrapper) and repr(member) == "StreamWrapper<0.tar/000-00000.jpg,600 bytes>"
        assert (member.read(), member.tell(), member.read(), member.seek(590)) == (data, 600, b"", 590)
        assert pickle.loads(pickle.dumps(member)).read() == member.read(99) == data[590:]
    with pytest.raises(ValueError, match="closed"):
        member.read()


def test_memory_is_used_again_only_when_its_samples_are_gone(monkeypatch):
    monkeypatch.setattr(buffers, "_SLAB_BYTES", 200 * SAMPLE_BYTES)
    expected, shard = write_counted(".", [200]), Opened("0.tar")

    def read(start):
        return shard.store.reader("0.tar", shard.count).read(range(start, start + 50))

    unbuilt, built = read(0), list(read(50))
    for start in [100, 120] * 8:
        assert list(map(checked_key, read(start))) == expected[start : start + 50]
    assert list(map(checked_key, [*unbuilt, *built])) == expected[:100]


@pytest.mark.parametrize("remote", [False, True])
def test_an_unsorted_shard_gives_whole_samples(request, remote):
    write_tar("0.tar", [f"{number}{extension}" for extension in (".jpg", ".cls") for number in range(5)])
    shard = served(request)[0] if remote else Opened("0.tar")
    assert (shard.count.samples, shard.count.unit, shard.read()) == (5, 0, list("01234"))
    assert [len(sample) for sample in shard.samples()] == [3] * 5


def test_keys_come_from_beside_the_index(request):
    write_counted(".", [50])
    shard, server = served(request)
    expected = [sample["__key__"] for sample in shard.samples()]
    take_bytes_asked(server)
    assert list(shard.store.keys(shard.location, shard.count)) == expected
    assert server.requests == ["/.torchdata-index/0.tar.keys"]


def test_a_pickled_sample_leaves_its_neighbours_behind():
    write_counted(".", [50])
    assert len(pickle.dumps(Opened("0.tar").samples()[7])) < SAMPLE_BYTES


@pytest.mark.parametrize(("share", "requests", "waste"), [(1, 1, 1.01), (0.9, 1, 1.15), (0.02, 8, 1.34)])
def test_gaps_are_fetched_only_while_they_are_cheap(request, share, requests, waste):
    write_counted(".", [400])
    shard, server = served(request)
    shard.read([0])
    take_bytes_asked(server)
    numbers = sorted(random.Random(0).sample(range(400), int(400 * share)))
    shard.read(numbers)
    assert len(server.requests) <= requests
    assert take_bytes_asked(server) <= waste * len(numbers) * SAMPLE_BYTES


def test_threads_share_one_small_request_for_the_index(request):
    expected = write_counted(".", [1000])
    shard, server = served(request)
    take_bytes_asked(server)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda number: shard.read([number])[0], range(16))) == expected[:16]
    assert server.requests.count(f"/{INDEX}") == 1 and len(server.requests) == 17
    assert INDEX.stat().st_size < 8 * 1000


def test_only_recent_indexes_are_kept(request, monkeypatch):
    monkeypatch.setattr(store_module, "_MOST_BYTES", 300)
    write_counted(".", [10] * 5)
    shard, server = served(request)
    for number in 0, 1, 0, 2, 0, 3, 0, 4, 0, 1:
        shard.store.reader(f"{server.url}/{number}.tar", Count(10, unit=1)).read([0])
    assert [server.requests.count(f"/.torchdata-index/{number}.tar.idx") for number in range(2)] == [1, 2]


def test_a_stream_fetches_little_ahead_and_leaves_nothing_open(request):
    expected = write_counted(".", [2000])
    server = serve_folder(request, ".")
    assert Opened(server.url + "/0.tar", {"0.tar": 2000}).read([0], [20]) == [expected[0], expected[20]]
    assert take_bytes_asked(server) < 500 * SAMPLE_BYTES
    with no_leaks(only_files=True):
        assert Opened("0.tar").read([3]) == Opened("0.tar", {"0.tar": 2000}).read([3])


@pytest.mark.parametrize("index", [None, b"<html>", b'{"format":1,"size":512,"samples":1,"blocks":[0]}', "flipped"])
def test_a_useless_index_costs_one_scan(request, index):
    expected = write_counted(".", [10])
    shard, server = served(request)
    resource = server.routes[f"/{INDEX}"]
    resource.body = resource.body.replace(b"[0,6,6", b"[0,6,9") if index == "flipped" else index or b""
    resource.status = 200 if index else 404
    take_bytes_asked(server)
    with pytest.warns(UserWarning, match=r"index of .*0\.tar is missing, damaged or stale"):
        assert [shard.read([number])[0] for number in range(10)] == expected
    assert take_bytes_asked(server) < 2.1 * os.path.getsize("0.tar")


@both_modes
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("source", ["mapping", "summary"])
@pytest.mark.parametrize(("count", "fault"), [(9, "has (more|10)"), (11, "has 10"), (0, "has 10")])
def test_a_wrong_count_is_an_error_that_names_the_shard(count, fault, source, compress, tolerant):
    write_counted(".", [10])
    size = Path("0.tar").write_bytes(compress(Path("0.tar").read_bytes()))
    Path("old.json").write_text(
        json.dumps({"format": 1, "shards": [{"name": "0.tar", "samples": count, "size": size}]})
    )
    with pytest.raises(ValueError, match=rf"count of 0\.tar is wrong.*{fault}.*--force 0\.tar"):
        Opened("0.tar", {"0.tar": count} if source == "mapping" else "old.json", tolerant).read(range(count)[-1:])


NAMES = [f"{number:02}.bin" for number in range(12)]
REWRITTEN = {
    "longer": NAMES + [f"x{number}.txt" for number in range(20)],
    "reversed": NAMES[::-1],
    "two swapped": [NAMES[1], NAMES[0], *NAMES[2:]],
    "other borders": [(NAMES[0], b""), (NAMES[1], bytes(2000)), *NAMES[2:]],
    "other content": [(name, bytes(600)) for name in NAMES],
}


@both_modes
@pytest.mark.parametrize("indexed_again", [False, True])
@pytest.mark.parametrize("change", REWRITTEN)
def test_a_shard_that_was_written_again_is_an_error(change, indexed_again, tolerant):
    write_tar("0.tar", NAMES)
    assert main(["index", "."]) == 0
    shard = Opened("0.tar", tolerant=tolerant)
    assert (os.path.getsize(write_tar("0.tar", REWRITTEN[change])) == shard.count.size) == (change != "longer")
    assert not indexed_again or main(["index", ".", "--force"]) == 0
    with pytest.raises(ValueError, match=r"0\.tar is wrong or stale: .*(changed|has 32).*index --force"):
        shard.read([0])


@both_modes
def test_a_compressed_shard_that_was_written_again_at_equal_size_is_an_error(tolerant):
    Path("0.tar.gz").write_bytes(gzip.compress(tar_bytes(NAMES), 0, mtime=1))
    shard = Opened("0.tar.gz", tolerant=tolerant)
    assert Path("0.tar.gz").write_bytes(gzip.compress(tar_bytes(NAMES[::-1]), 0, mtime=2)) == shard.count.size
    with pytest.raises(ValueError, match="has changed"):
        shard.read()


@both_modes
def test_an_index_of_format_1_gives_no_half_samples(tolerant):
    write_counted(".", [10])
    assert main(["index", "."]) == 0
    as_format_1()
    INDEX.write_text(INDEX.read_text().replace("[0, 6, 6", "[0, 6, 9"))
    with pytest.raises(ValueError, match=r"0\.tar.*index --force"):
        Opened("0.tar", tolerant=tolerant).read([4])


def test_a_shard_that_is_uploaded_again_unchanged_is_read_on_through_the_cache(request, tmp_path):
    expected, (_, server) = write_counted(".", [10]), served(request, validator=None, headers={"ETag": '"1"'})
    shard = Opened(server.url + "/0.tar", cache=BlockCache(str(tmp_path / "cache"), 1 << 24))
    assert shard.read([0]) == expected[:1]
    server.routes["/0.tar"].headers = {"ETag": '"2"'}
    assert shard.read() == expected


AT = 12 * SAMPLE_BYTES
# Each change, and the first and last sample that it takes from a shard with an index.
DAMAGE = {
    "header": (lambda data: data[: AT + 1536] + b"junk" + data[AT + 1540 :], 12),
    "cut in a member": (lambda data: data[: AT + 600], 29),
    "cut between members": (lambda data: data[: AT + 1536], 29),
    "content": (lambda data: data[: AT + 600] + b"junk" + data[AT + 604 :], 12),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("damage", "indexed"), [(d, i) for d in DAMAGE for i in (False, True) if i or d != "content"])
def test_damage_is_an_error_or_is_skipped_and_shifts_no_number(request, damage, indexed, remote):
    expected, (change, last) = write_counted(".", [30]), DAMAGE[damage]
    assert main(["index", "."]) == 0
    Path("0.tar").write_bytes(change(Path("0.tar").read_bytes()))
    location, counts = (
        serve_folder(request, ".").url + "/0.tar" if remote else "0.tar",
        None if indexed else {"0.tar": 30},
    )
    lost = range(12, last + 1 if indexed else 30)
    with pytest.warns(UserWarning, match=r"0\.tar"):
        found = Opened(location, counts, tolerant=True).read(range(20), range(20, 30))
    assert found == [None if number in lost else key for number, key in enumerate(expected)]
    with pytest.raises((tarfile.ReadError, ValueError), match=r"0\.tar"):
        Opened(location, counts).read()


@both_modes
def test_an_outage_is_not_taken_for_damage(request, tolerant, capsys, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0")
    write_counted(".", [30])
    server = serve_folder(request, ".", ranges=False, drops=[AT] * 1000)
    url = server.url.replace("//", "//user:secret@") + "/0.tar?token=secret"
    with pytest.raises(ConnectionError, match=r"0\.tar") as caught:
        Opened(url, {"0.tar": 30}, tolerant).read()
    assert main(["index", url, "--to", "index", "--on-error", "warn" if tolerant else "raise"]) == 1
    assert "secret" not in all_text_of(caught.value) + capsys.readouterr().err
    assert not Path("index").exists()


def test_small_reads_take_small_slabs():
    # Each source of a large blend has buffers of its own.
    view = buffers.Buffers().take(10_000)
    assert len(view) == 10_000 and view.obj.nbytes <= 16 * 10_000


def test_an_empty_reply_fits_a_new_buffer():
    # It comes from a remote shard that has been cut short.
    assert not buffers.Buffers().take(0).readonly
