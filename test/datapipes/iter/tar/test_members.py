"""A member is a whole binary file that is safe to keep."""

import copy
import io
import json
import os
import pickle
import pickletools
import random
import resource
import tarfile
import tempfile
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.utils.common import StreamWrapper

from support.resources import descriptors, no_leaks
from support.shards import checked_key, payload, tar_bytes, write_shards, write_tar
from support.tars import WAYS, Download, contents, forked, noise, opened, settle
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar import streamed as streamed_module

every_way = pytest.mark.parametrize("way", WAYS)
LINES = b"one\ntwo\r\n\nthree"
MEBIBYTE = 1 << 20


@pytest.fixture(autouse=True)
def own_spill_file(monkeypatch):
    """Members that another test has left may hold one with pages of another size."""
    monkeypatch.setattr(streamed_module, "_spill_files", weakref.WeakValueDictionary())


@pytest.fixture(params=["file", "download", "download in pages"])
def members_of(request, tmp_path, monkeypatch):
    """Gives a member with each of these contents, kept by reference, in memory or on disk."""
    if "pages" in request.param:
        monkeypatch.setattr(streamed_module, "PAGE_BYTES", 5)

    def make(*datas):
        path = write_tar(tmp_path / "s.tar", [(f"{number}.bin", data) for number, data in enumerate(datas)])
        return [member for _, member in opened([path], request.param.split()[0]).load_from_tar()]

    return make


@contextmanager
def open_file_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def streamed(members):
    download = Download(tar_bytes(members))
    return download, iter(IterableWrapper([("s.tar", download)], deepcopy=False).load_from_tar())


CALLS = st.one_of(
    st.tuples(st.sampled_from(["read", "readline", "readinto"]), st.integers(0, 20)),
    st.tuples(st.sampled_from(["read", "readline", "readlines", "tell"])),
    st.tuples(st.just("read"), st.sampled_from([-1, None])),
    st.tuples(st.just("seek"), st.integers(0, len(LINES))),
    st.tuples(st.just("seek"), st.integers(-len(LINES), 0), st.just(os.SEEK_END)),
)


@given(calls=st.lists(CALLS, max_size=8))
def test_acts_as_a_binary_file_also_through_pickles(members_of, calls):
    def call(file, method, *arguments):
        if method == "readinto":
            buffer = bytearray(*arguments)
            return file.readinto(buffer), buffer
        return getattr(file, method)(*arguments)

    _, member, travelling, _ = members_of(b"before", LINES, LINES, b"after")
    model = io.BytesIO(LINES)
    for step in calls:
        travelling = pickle.loads(pickle.dumps(travelling))
        assert call(member, *step) == call(travelling, *step) == call(model, *step)


def test_libraries_accept_it(members_of):
    image_module = pytest.importorskip("PIL.Image")
    picture, array, arrays = io.BytesIO(), io.BytesIO(), io.BytesIO()
    image_module.new("RGB", (3, 2), "red").save(picture, "PNG")
    np.save(array, np.arange(4))
    np.savez(arrays, x=np.arange(3))
    members = members_of(picture.getvalue(), array.getvalue(), arrays.getvalue(), b'{"a": 1}', "é\r\nb".encode())
    assert image_module.open(members[0]).getpixel((2, 1)) == (255, 0, 0)
    assert np.load(members[1]).tolist() == [0, 1, 2, 3]
    assert np.load(members[2])["x"].tolist() == [0, 1, 2]
    assert json.load(members[3]) == {"a": 1}
    assert list(io.TextIOWrapper(members[4], "utf-8")) == ["é\n", "b"]
    assert isinstance(members[0], io.BufferedIOBase)


@pytest.mark.parametrize(
    "handle", [lambda member: member, copy.copy, lambda member: pickle.loads(pickle.dumps(member))]
)
def test_is_a_working_stream_wrapper(members_of, handle):
    parent, lines, managed = map(handle, members_of(LINES, LINES, LINES))
    assert isinstance(parent, StreamWrapper)
    assert parent.name.endswith("s.tar/0.bin")
    assert parent.name in repr(parent)
    child = StreamWrapper(io.BytesIO(), parent)
    parent.autoclose()
    assert parent.read() == LINES
    child.close()
    assert parent.closed

    assert next(iter(lines)) == b"one\n"
    assert next(lines) == b"two\r\n"
    assert list(lines) == [b"\n", b"three"]
    StreamWrapper.close_streams({"member": lines})

    with managed:
        assert not managed.closed
    for closed in (parent, lines, managed, pickle.loads(pickle.dumps(managed))):
        with pytest.raises(ValueError, match="closed file"):
            closed.read()


def test_its_name_can_be_set_and_is_kept_in_a_pickle(members_of):
    first, second = members_of(b"", b"")
    second.name = "other.png"
    names = [pickle.loads(pickle.dumps(member)).name for member in (first, second)]
    assert (names[0].endswith("s.tar/0.bin"), names[1]) == (True, "other.png")


def test_pickles_name_no_inner_module(members_of):
    operations = pickletools.genops(pickle.dumps(members_of(LINES), protocol=3))
    modules = {argument.split()[0] for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    assert modules == {"torchdata.datapipes.iter"}


def test_a_local_member_pickles_as_a_reference_that_works_from_any_folder(tmp_path, monkeypatch):
    write_tar(tmp_path / "s.tar", [("a.bin", noise(100_000))])
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(list(opened(["s.tar"]).load_from_tar()))
    monkeypatch.chdir("/")
    assert len(pickled) < 1000
    assert contents(pickle.loads(pickled)) == [("a.bin", noise(100_000))]


def test_members_of_400_shards_are_read_by_threads_under_a_limit_of_256_files(tmp_path):
    paths = write_shards(tmp_path, shards=400, samples=4)
    with no_leaks(), open_file_limit(256):
        before = descriptors()
        samples = list(opened(paths).load_from_tar().webdataset())
        assert len(descriptors() - before) == 256 // 4
        random.Random(0).shuffle(samples)
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(checked_key, samples))) == 1600
        del samples


def test_a_shard_closes_with_its_last_member(tmp_path):
    before = descriptors()
    (_, one), (_, two) = opened([write_tar(tmp_path / "s.tar", ["a.txt", "b.txt"])]).load_from_tar()
    one.read(1)
    one.close()
    assert len(descriptors() - before) == 1
    del two
    assert descriptors() <= before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_members_are_read_on_both_sides_of_a_fork(members_of):
    (member,) = members_of(LINES)
    with forked(lambda: member.read() == LINES):
        assert member.read() == LINES


def rewrite(path):
    write_tar(path, [("a.txt", noise(600)), ("b.txt", noise(600))])


def replace_keeping_size_and_time(path):
    rewrite(f"{path}.new")
    settle(f"{path}.new")
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("change", [rewrite, lambda path: os.truncate(path, 100)])
def test_a_shard_that_changes_while_open_is_an_error(tmp_path, change):
    settle(path := write_tar(tmp_path / "s.tar", ["a.txt", "b.txt"]))
    (_, one), (_, two) = opened([path]).load_from_tar()
    assert one.read() == payload("a.txt")
    change(path)
    for _ in range(2):
        with pytest.raises(tarfile.ReadError, match=r"s\.tar at offset 2048: it has changed"):
            two.read()


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_tiny_members_that_came_with_the_headers_need_no_read(tmp_path, kind):
    # In runs, so that some lie across the end of what was read.
    datas = [noise(size) for size in (3000, 0, 1, 511, 512, 513, 12, 12, 12, 12) * 20]
    with tarfile.open(path := tmp_path / "s.tar", "w", format=kind) as tar:
        for number, data in enumerate([bytes(9 * MEBIBYTE), *datas]):
            info = tarfile.TarInfo(f"{number}.bin")
            info.size, info.mtime = len(data), 1.5 if kind == tarfile.PAX_FORMAT else 1
            tar.addfile(info, io.BytesIO(data))
    settle(path)

    def members():
        return [member for _, member in opened([path]).load_from_tar()][1:]

    assert [member.read() + member.read() for member in members()] == datas
    assert [member.read(1) + member.read() for member in members()] == datas
    assert [member.read() for member in pickle.loads(pickle.dumps(members()))] == datas
    listed, sizes = members(), set()
    path.write_bytes(bytes(path.stat().st_size))
    for member, data in zip(listed, datas, strict=True):
        with suppress(tarfile.ReadError):
            assert member.read() == data
            sizes.add(len(data))
    assert {1, 12} <= sizes <= {1, 12, 511, 512}


def test_a_write_is_seen_by_a_read_that_follows_at_once(tmp_path):
    path = write_tar(tmp_path / "s.tar", ["a.txt", "b.txt"])
    with open(path, "r+b", buffering=0) as file:
        # Many times, since only a warm loop is as quick as can be.
        for _ in range(100):
            settle(path)
            (_, one), (_, two) = opened([path]).load_from_tar()
            with pytest.raises(tarfile.ReadError, match="it has changed"):
                one.read()
                os.pwrite(file.fileno(), b"other", 2048)
                two.read()


@pytest.mark.parametrize("change", [rewrite, replace_keeping_size_and_time, os.remove])
def test_a_shard_that_changes_while_closed_is_an_error(tmp_path, change):
    settle(path := write_tar(tmp_path / "s.tar", ["a.txt", "b.txt"]))
    pickled = pickle.dumps(list(opened([path]).load_from_tar()))
    change(path)
    with pytest.raises(tarfile.ReadError, match=r"s\.tar at offset 512: it (has changed|cannot be opened again)"):
        contents(pickle.loads(pickled))


@every_way
def test_inputs_are_closed_after_a_pass_and_after_a_break(tmp_path, way):
    inputs = list(opened(write_shards(tmp_path, shards=2, samples=2), way))
    list(IterableWrapper(inputs[:1], deepcopy=False).load_from_tar())
    _, member = next(iter(IterableWrapper(inputs[1:], deepcopy=False).load_from_tar()))
    assert all(stream.closed for _, stream in inputs)
    assert member.read() == payload("001-00000.jpg")


def test_a_large_member_is_read_lazily_and_outlives_its_pass():
    data = noise(4 * MEBIBYTE)
    download, members = streamed([("large.bin", data)])
    _, member = next(members)
    assert member.read(10) == data[:10]
    del members
    assert download.taken < 2 * MEBIBYTE
    assert member.read() == data[10:]
    member.close()
    assert download.closed


def test_large_members_that_are_held_share_one_file_and_take_no_memory():
    expected = [(f"{number}.bin", noise(MEBIBYTE + 1, number)) for number in range(12)]
    download, members = streamed(expected)
    before = descriptors()
    tracemalloc.start()
    held = list(members)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * MEBIBYTE
    assert len(descriptors() - before) == 1
    assert contents(reversed(held)) == expected[::-1]
    assert download.taken == len(tar_bytes(expected))


def test_the_spill_file_grows_only_to_what_is_held(monkeypatch):
    monkeypatch.setattr(streamed_module, "PAGE_BYTES", 100)
    before, window = descriptors(), []
    for item in streamed([f"{number}.bin" for number in range(50)])[1]:
        window.append(item)
        if len(window) == 3:
            path, member = window.pop(0)
            assert member.read() == payload(path)
    ((number, _),) = descriptors() - before
    assert os.fstat(number).st_size <= 4 * 600


def test_closed_members_are_not_spilled(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    large = [("a.bin", bytes(2 * MEBIBYTE)), ("b.bin", bytes(2 * MEBIBYTE))]
    assert len([member.close() for _, member in streamed(large)[1]]) == 2
    with pytest.raises(OSError, match=r"'a\.bin' of s\.tar.*TMPDIR"):
        list(streamed(large)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_keeps_spilled_members_and_leaves_the_stream_alone(monkeypatch):
    monkeypatch.setattr(streamed_module, "PAGE_BYTES", 100)
    _, members = streamed(["a.bin", "b.bin", "c.bin"])
    (_, spilled), (_, current) = next(members), next(members)

    def check():
        with pytest.raises(tarfile.ReadError, match="before forking"):
            current.read()
        return spilled.read() == payload("a.bin")

    with forked(check):
        spilled.close()
        assert contents(members) == [("c.bin", payload("c.bin"))]


@every_way
def test_torch_s_dataloader_gets_members_from_workers_after_an_abandoned_epoch(tmp_path, way):
    samples = opened(write_shards(tmp_path, shards=2, samples=20), way).load_from_tar().webdataset()
    loader = DataLoader(samples.shuffle(buffer_size=10), batch_size=None, num_workers=1, persistent_workers=True)
    checked_key(next(iter(loader)))
    assert len({checked_key(sample) for sample in loader}) == 40


@every_way
def test_memory_does_not_grow_with_members_passed(tmp_path, way):
    settle(path := write_tar(tmp_path / "s.tar", [(f"{number:06}.cls", b"1") for number in range(3000)]))
    tracemalloc.start()
    members = enumerate(opened([path], way).load_from_tar())
    early, late = [tracemalloc.get_traced_memory()[0] for number, _ in members if number in (500, 2500)]
    tracemalloc.stop()
    # A local shard's index takes its share of this, up to its own bound.
    assert (late - early) / 2000 < (50 if way == "file" else 10)


def test_a_signed_url_stays_out_of_its_repr():
    stream = io.BytesIO(tar_bytes(["a.jpg"]))
    ((_, member),) = IterableWrapper([("https://host/s.tar?Signature=secret", stream)]).load_from_tar()
    assert repr(member) == "StreamWrapper<https://host/s.tar?.../a.jpg,600 bytes>"
