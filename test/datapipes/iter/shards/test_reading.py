import gzip
import itertools
import math
import os
import pickle
import tarfile
import threading
import time
import warnings
from pathlib import Path

import pytest

from support.errors import all_text_of
from support.programs import script
from support.resources import no_leaks
from support.served_shards import keys, serve_folder, share, take_bytes_asked, write_counted
from support.shards import write_tar
from support.stores import s3_bucket
from torchdata.datapipes import traits_of
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.seeking.source import SKIPPED
from torchdata.datapipes.iter.shards import reading

# A sample of `write_counted` takes two headers and four blocks of data.
SAMPLE_BYTES = 6 * 512


def rest(pipe, cuts, number):
    """One worker's samples. `cuts` has a row for each layout so far: the samples that its workers have consumed."""
    plan = pipe.plan(1, len(cuts[0]), None)
    for row, following in itertools.pairwise(cuts):
        plan = pipe.seek(plan, [(count,) for count in row], len(following))
    return [sample for _, sample in pipe.read(plan, number, (cuts[-1][number],))]


def test_offsets_caches_and_stores_change_no_order(request, tmp_path):
    counts = [60, 5, 90, 30]
    write_counted(".", counts)
    options = {"shuffle": True, "buffer_size": 15, "counts": {f"{n}.tar": count for n, count in enumerate(counts)}}

    def order(shards, **more):
        pipe = TarSamples(shards, **options, **more)
        return [keys(rest(pipe, [[20, 7, 61], [3, 11]], number)) for number in range(2)]

    expected = order(".")
    assert sum(map(len, expected)) == 185 - 88 - 14
    assert order(serve_folder(request, ".").url + "/{0..3}.tar") == expected
    assert main(["index", "."]) == 0
    assert order(".") == expected
    for server in {}, {"ranges": False}, {"ranges": False, "framing": "chunked"}:
        urls = serve_folder(request, ".", **server).url + "/{0..3}.tar"
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert order(urls) == order(urls, cache=tmp_path / "cache", cache_bytes=1e8) == expected
    assert order(".", cache=tmp_path / "cache", cache_bytes=1e8) == expected


def test_an_s3_folder_is_listed_indexed_and_read(request):
    expected = write_counted(".", [9, 4])
    packed = gzip.compress(Path("1.tar").read_bytes())
    s3_bucket(request, {"a b/0.tar": Path("0.tar").read_bytes(), "a b/1.tar.gz": packed, "a b/README": b"text"})
    with pytest.raises(ValueError, match=r"python -m torchdata\.datapipes index 's3://bucket/a b'$"):
        TarSamples("s3://bucket/a b")
    assert main(["index", "s3://bucket/a b"]) == 0
    for shards in "s3://bucket/a b", "s3://bucket/a b/", "s3://bucket/**/*.tar*", "s3://bucket/a b/{0.tar,1.tar.gz}":
        pipe = TarSamples(shards)
        assert [key for number in range(3) for key in keys(share(pipe, 3, number))] == expected
    with pytest.raises(FileNotFoundError, match="s3://bucket/other"):
        TarSamples("s3://bucket/other")


def test_any_fsspec_store(request):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    request.addfinalizer(lambda: memory.rm("/tar-samples", recursive=True))
    expected = write_counted(".", [6, 3])
    memory.pipe({f"/tar-samples/{name}": Path(name).read_bytes() for name in ("0.tar", "1.tar")})
    assert main(["index", "memory://tar-samples"]) == 0
    pipe = TarSamples("memory://tar-samples")
    assert keys(share(pipe, 2, 0)) + keys(share(pipe, 2, 1)) == expected


@pytest.fixture
def indexed(request):
    """A pipe over three indexed shards of 400 samples, and their server."""
    write_counted(".", [400] * 3)
    assert main(["index", "."]) == 0
    server = serve_folder(request, ".")
    pipe = TarSamples(server.url + "/{0..2}.tar", shuffle=True)
    take_bytes_asked(server)
    return pipe, server


@pytest.mark.parametrize("shares", [1, 7, 16])
def test_with_offsets_an_epoch_fetches_each_byte_once(indexed, shares):
    pipe, server = indexed
    assert sum(len(keys(rest(pipe, [[0] * shares], number))) for number in range(shares)) == 1200
    assert 1200 * SAMPLE_BYTES <= take_bytes_asked(server) < 1.04 * 1200 * SAMPLE_BYTES


def test_going_on_with_many_more_workers_fetches_little_twice(indexed):
    pipe, server = indexed
    assert sum(len(keys(rest(pipe, [[1000], [0] * 10], number))) for number in range(10)) == 200
    assert take_bytes_asked(server) < (200 + 0.08 * 1200) * SAMPLE_BYTES


def test_resuming_fetches_only_the_buffer_and_what_follows(indexed):
    pipe, server = indexed
    assert len(keys(rest(pipe, [[1100]], 0))) == 100
    assert take_bytes_asked(server) < 150 * SAMPLE_BYTES


def test_without_offsets_the_start_of_a_shard_does_not_fetch_its_end(request):
    write_counted(".", [2000])
    server = serve_folder(request, ".")
    assert len(keys(share(TarSamples(server.url + "/0.tar", counts={"0.tar": 2000}), 4, 0))) == 500
    assert take_bytes_asked(server) < 800 * SAMPLE_BYTES


def test_leaving_a_pass_leaves_nothing_running(indexed):
    pipe, _ = indexed
    with no_leaks(only_files=True):
        samples = iter(pipe)
        kept = next(samples)
        del samples
    assert keys([pickle.loads(pickle.dumps(kept))])


@pytest.mark.parametrize("stalls", [True, False], ids=["stalled", "retried"])
def test_requests_that_nobody_waits_for_do_not_keep_a_program_running(indexed, stalls):
    _, server = indexed
    server.routes["/1.tar"].drops, server.routes["/1.tar"].stalls = [0] * 10_000, stalls
    Path("first.py").write_text(
        "import time\nfrom torchdata.datapipes.iter import TarSamples\n"
        f"samples = iter(TarSamples('{server.url}/{{0..2}}.tar', buffer_size=500))\n"
        "print(next(samples)['__key__'], next(samples)['__key__'])\ntime.sleep(1)\n"
    )
    assert script("first.py", cwd=".", timeout=25).stdout
    assert "/1.tar" in server.requests


@pytest.mark.parametrize("on_error", ["raise", "warn"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(("count", "fault"), [(9, "has more"), (11, "has 10"), (0, "has 10")])
def test_a_wrong_count_is_an_error_that_names_the_shard(count, fault, suffix, on_error):
    write_counted(".", [10, 10])
    Path("1.tar.gz").write_bytes(gzip.compress(Path("1.tar").read_bytes()))
    with pytest.raises(ValueError, match=rf"count of 1\.tar{suffix} is wrong.*{fault}.*--force 1\.tar"):
        counts = {"0.tar": 10, f"1.tar{suffix}": count}
        # No more than `len` promises, as a loader with several ranks takes.
        list(itertools.islice(TarSamples(list(counts), counts=counts, on_error=on_error), 10 + count))


def test_a_shard_that_changed_after_it_was_counted_is_an_error():
    write_counted(".", [10])
    pipe = TarSamples(".")
    write_counted(".", [20])
    with pytest.raises(ValueError, match=r"0\.tar is wrong or stale: the shard had 40960 bytes"):
        next(iter(pipe))


@pytest.mark.parametrize(("names", "size"), [("abcdefghijkl", 0), ("ab", 2000), ("abcd", 599)])
def test_a_stale_index_of_a_shard_of_the_same_size_is_an_error(names, size):
    write_tar("0.tar", [(f"{name}.txt", b"x" * 600) for name in "abcd"])
    os.utime("0.tar", (1, 1))
    assert main(["index", "."]) == 0
    write_tar("0.tar", [(f"{name}.txt", b"x" * size) for name in names])
    pipe = TarSamples(".")
    with pytest.raises(ValueError, match=r"0\.tar.*index --force"):
        for number in range(4):
            list(share(pipe, 4, number))
    assert main(["index", "."]) == 0
    assert len(list(TarSamples("."))) == len(names)


DAMAGE = {
    "header": lambda data: data[: 12 * SAMPLE_BYTES + 1536] + b"junk" + data[12 * SAMPLE_BYTES + 1540 :],
    "cut in a member": lambda data: data[: 12 * SAMPLE_BYTES + 600],
    "cut between members": lambda data: data[: 12 * SAMPLE_BYTES + 1536],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("remote", [False, True])
def test_damage_is_skipped_and_counted_and_shifts_no_position(request, damage, remote):
    write_counted(".", [20, 30, 20])
    options = {"shuffle": True, "buffer_size": 8, "counts": {"0.tar": 20, "1.tar": 30, "2.tar": 20}}

    def positions(pipe, start=0):
        pairs = pipe.read(pipe.plan(1, 1, None), 0, (start,))
        return {position: keys([sample])[0] for (position,), sample in pairs if sample is not SKIPPED}

    sound = positions(TarSamples(".", **options))
    Path("1.tar").write_bytes(DAMAGE[damage](Path("1.tar").read_bytes()))
    shards = serve_folder(request, ".").url + "/{0..2}.tar" if remote else "."
    pipe = TarSamples(shards, on_error="warn", **options)
    expected = {position: key for position, key in sound.items() if not "001-00012" <= key < "002"}
    with pytest.warns(UserWarning, match=r"1\.tar"):
        assert positions(pipe) == expected
        assert traits_of(pipe).skipped() == 18
        assert positions(pipe, 40) == {position: key for position, key in expected.items() if position > 40}
    with warnings.catch_warnings(), pytest.raises((tarfile.ReadError, ValueError), match=r"1\.tar"):
        warnings.simplefilter("ignore")
        list(TarSamples(shards, **options))


def test_a_missing_shard_is_an_error_without_credentials(request):
    write_counted(".", [3])
    url = serve_folder(request, ".").url.replace("//", "//user:secret-1@") + "/{0..1}.tar?token=secret-2"
    options = {"headers": {"Authorization": "secret-3"}}
    for counts, error in ({"0.tar": 3, "1.tar": 3}, FileNotFoundError), ({"0.tar": 2, "1.tar": 3}, ValueError):
        with pytest.raises(error, match=r"/[01]\.tar") as caught:
            list(TarSamples(url, counts=counts, storage_options=options, on_error="warn"))
        assert "secret" not in all_text_of(caught.value)


def test_a_position_keeps_its_meaning_when_the_shards_are_indexed_later():
    write_counted(".", [30, 20])
    counted, indexed = TarSamples(".", shuffle=True, counts={"0.tar": 30, "1.tar": 20}), TarSamples(".", shuffle=True)
    plan = counted.plan(1, 1, None)
    assert indexed.seek(plan, [(9,)], 1) == plan != indexed.plan(1, 1, None)
    assert keys(sample for _, sample in indexed.read(plan, 0, (9,))) == keys(rest(counted, [[9]], 0))


def test_shards_that_are_streamed_are_fetched_once(request):
    expected = write_counted(".", [150] * 6)
    server = serve_folder(request, ".")
    counts = {f"{number}.tar": 150 for number in range(6)}
    pipe = TarSamples(server.url + "/{0..5}.tar", shuffle=True, buffer_size=40, counts=counts)
    assert sorted(key for number in range(2) for key in keys(share(pipe, 2, number))) == expected
    assert take_bytes_asked(server) < 1.1 * 900 * SAMPLE_BYTES


def test_threads_take_over_from_a_disk_that_waits_and_change_no_order(monkeypatch):
    expected = write_counted(".", [40] * 12)
    assert main(["index", "."]) == 0
    readers, preadv = [], os.preadv

    def slow_read(*arguments):
        readers.append(threading.current_thread())
        time.sleep(0.01)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", slow_read)
    with no_leaks():
        order = keys(TarSamples(".", shuffle=True).set_seed(1))
    assert sorted(order) == sorted(expected)
    assert readers.count(threading.main_thread()) == 2 < len(readers)
    readers.clear()
    monkeypatch.setattr(reading, "_PATIENCE_SECONDS", math.inf)
    assert keys(TarSamples(".", shuffle=True).set_seed(1)) == order
    assert set(readers) == {threading.main_thread()}
