"""The header scan, buffered members, the index and the fused loop, each against the plain way."""

import os
import posixpath
import tarfile
import tracemalloc
from contextlib import contextmanager
from itertools import chain
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.contract import plain
from support.shards import payload, tar_bytes, write_tar
from support.tars import COMPRESSORS, WAYS, archives, contents, events, maybe_damaged, noise, opened, settle
from torchdata.datapipes.iter.tar import headers, local, reader, streamed
from torchdata.datapipes.iter.tar.headers import scan


def written(folder, *datas):
    paths = [folder / f"{number}.tar" for number in range(len(datas))]
    for path, data in zip(paths, datas, strict=True):
        path.write_bytes(data)
    settle(*paths)
    return paths


@contextmanager
def one_at_a_time():
    with mock.patch.object(reader, "_BUFFER_BYTES", 0), mock.patch.object(streamed, "_MAX_MEMBERS", 0):
        yield


@given(data=archives(), way=st.sampled_from(WAYS))
def test_members_are_those_that_tarfile_finds(tmp_path, data, way):
    (path,) = written(tmp_path, data)
    with tarfile.open(path) as tar:
        expected = [[os.path.normpath(path / info.name), tar.extractfile(info).read()] for info in tar if info.isreg()]
        assume(not any(info.islnk() for info in tar))
    assert plain(list(opened([path], way).load_from_tar())) == expected


@settings(max_examples=300)
@given(data=maybe_damaged(), way=st.sampled_from(WAYS), ahead=st.sampled_from([700, 3000, 1 << 18]))
def test_the_scan_changes_nothing_even_in_damaged_archives(tmp_path, data, way, ahead):
    files = opened(written(tmp_path, data), way)
    with mock.patch.object(headers, "scan", lambda pread, offset, *_, **keywords: offset), one_at_a_time():
        expected = events(files.load_from_tar().process_items(files), plain)
    with mock.patch.object(reader, "_BUFFER_BYTES", ahead):
        assert events(files.load_from_tar().process_items(files), plain) == expected


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_unpacking_ahead_changes_nothing_even_in_damaged_streams(tmp_path, compression):
    data = COMPRESSORS[compression](tar_bytes([(f"{number}.bin", noise(9000, number)) for number in range(40)]))
    for damaged in (data, data[:200_000], data[:-1], data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]):
        files = opened(written(tmp_path, damaged))
        with one_at_a_time():
            expected = events(files.load_from_tar().process_items(files), plain)
        assert events(files.load_from_tar().process_items(files), plain) == expected


def test_small_members_of_a_compressed_archive_come_many_at_a_time(tmp_path):
    files = opened(written(tmp_path, tar_bytes([f"{number}.txt" for number in range(500)])), "gz")
    sizes = [len(batch.members) for _, batches in files.load_from_tar()._shards(files) for batch in batches]
    assert sum(sizes) == 500
    assert len(sizes) < 20


@pytest.mark.parametrize("mtime", [0, 1.7e9 + 0.5, 1.7e9 + 0.1234567])
@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_the_scan_takes_the_common_headers(form, mtime):
    expected = ["a.jpg", "./d/a.json", "n" * 100]
    if form != tarfile.USTAR_FORMAT:
        expected += ["folder/" * 20 + "a.jpg", "猫" * 200, "l" * 511, "l" * 950, "b.jpg"]
    data, names = tar_bytes(expected, format=form, mtime=mtime), []
    scan(lambda size, offset: data[offset : offset + size], 0, len(data), 10, (names, [], []))
    assert names == expected


@given(data=maybe_damaged(), stop=st.integers(0, 6), budget=st.sampled_from([0, 2500, 1 << 20]))
def test_the_index_changes_nothing(tmp_path, data, stop, budget):
    files = opened(written(tmp_path, data))
    expected = events(files.load_from_tar().process_items(files), plain)
    members = files.load_from_tar()
    with mock.patch.multiple(local, LISTING_MEMBERS=2, _LONG_AFTER_BYTES=4096, MAX_INDEX_BYTES=budget):
        events(members.header(stop), plain)
        assert events(members.process_items(files), plain) == expected
        assert events(members.process_items(files), plain) == expected


@pytest.fixture
def read_listing():
    with mock.patch.object(local, "read_listing", wraps=local.read_listing) as spy:
        yield spy


def test_headers_are_read_only_when_needed_and_only_once(tmp_path, read_listing):
    members = opened(written(tmp_path, tar_bytes([f"{number}.txt" for number in range(640)]))).load_from_tar()
    for _ in range(2):
        assert sum(1 for _ in members.header(5)) == 5
        assert read_listing.call_count == 1
    for _ in range(2):
        assert len(list(members)) == 640
        assert read_listing.call_count == 11


@pytest.mark.parametrize("settled", [True, False], ids=["time restored", "coarse clock"])
def test_a_rewritten_shard_is_listed_again(tmp_path, settled, read_listing):
    members = opened([tmp_path / "s.tar"]).load_from_tar()
    for name in ("old.txt", "new.txt"):
        path = write_tar(tmp_path / "s.tar", [name])
        if settled:
            # Until the clock that stamps files has moved on.
            first = os.stat(path).st_ctime_ns
            while os.stat(path).st_ctime_ns == first:
                settle(path)
        read_listing.reset_mock()
        assert contents(members) == contents(members) == [(name, payload(name))]
        assert read_listing.call_count == (2 if settled else 4)


def test_the_index_keeps_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "MAX_INDEX_BYTES", 40_000)
    data = tar_bytes([(f"{number:060}.txt", b"") for number in range(400)])
    members = opened(written(tmp_path, *[data] * 5)).load_from_tar()
    tracemalloc.start()
    assert sum(1 for _ in members) == 2000
    full = tracemalloc.get_traced_memory()[0]
    members._history = None
    held = full - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 20_000 < held <= 40_000


@settings(max_examples=100)
@given(
    datas=st.lists(maybe_damaged(), min_size=2, max_size=2),
    order=st.lists(st.integers(0, 1), max_size=4),
    way=st.sampled_from(["file", "download"]),
    on_error=st.sampled_from(["raise", "warn"]),
)
def test_the_fused_loop_changes_nothing(tmp_path, datas, order, way, on_error):
    paths = written(tmp_path, *datas)
    files = opened([paths[number] for number in order], way)
    apart, fused = files.load_from_tar(on_error=on_error), files.load_from_tar(on_error=on_error)

    def read(sample):
        return list(plain(sample).items())

    expected = events(apart.webdataset().process_items(apart.process_items(files)), read)
    found = events(chain.from_iterable(fused._samples_by_shard(files)), read)
    (expected_samples, expected_rest), (samples, rest) = (
        ([value for kind, value in log if kind == "item"], {event for event in log if event[0] != "item"})
        for log in (expected, found)
    )
    assert rest == expected_rest
    assert samples[: len(expected_samples)] == expected_samples
    # `webdataset` holds a shard's last sample until the next shard gives a member, which an error may prevent.
    assert len(samples) - len(expected_samples) <= any(kind != "warning" for kind, _ in rest)
    assert fused._skipped == apart._skipped


@pytest.mark.filterwarnings("ignore:.*is skipped")
@pytest.mark.parametrize("way", WAYS)
def test_each_shard_has_one_iterator_even_in_passes_that_overlap(tmp_path, way):
    sound = tar_bytes(["a.jpg", "a.json", "b.jpg"])
    files = opened(written(tmp_path, sound, b"junk" * 200, tar_bytes([]), sound), way)
    pipe = files.load_from_tar(on_error="warn")
    passes = zip(pipe._members_by_shard(list(files)), pipe._samples_by_shard(list(files)), strict=True)
    assert [(len(list(members)), len(list(samples))) for members, samples in passes] == [(3, 2), (0, 0), (0, 0), (3, 2)]


def test_a_shards_iterator_outlives_the_iterator_that_gave_it(tmp_path):
    files = opened(written(tmp_path, tar_bytes(["a.jpg", "b.jpg"])))
    assert len(list(next(files.load_from_tar()._samples_by_shard(files)))) == 2


@given(st.lists(st.text("./\\ab", max_size=7), max_size=6))
def test_names_are_split_as_their_normal_forms_are(names):
    paths = [posixpath.normpath("/" + name).lstrip("/") for name in names]
    cuts = [(path[: headers.key_length(path)], path[headers.key_length(path) :]) for path in paths]
    assert list(zip(*headers.split_names(names), strict=True)) == cuts
