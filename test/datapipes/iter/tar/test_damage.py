"""Damaged archives, the limits on headers, and `on_error`."""

import io
import os
import pickle
import tarfile
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.resources import no_leaks
from support.shards import checked_key, tar_bytes, write_shards
from support.tars import COMPRESSORS, WAYS, Download, Remote, contents, events, noise, opened
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.tar.shard import shard_samples

every_way = pytest.mark.parametrize("way", WAYS)
NAMES = ["0.jpg", "0.json", "1.jpg", "1.json", "2.jpg", "2.json"]
# A header and 600 bytes of data.
STRIDE = 1536
SOUND = tar_bytes(NAMES)
FOURTH, END = 3 * STRIDE, 6 * STRIDE


def replaced(at, data, archive=SOUND):
    return archive[:at] + data + archive[at + len(data) :]


def header(kind, size, name="x"):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


def pax(records):
    return header(tarfile.XHDTYPE, len(records)) + records + bytes(-len(records) % 512)


def before_fourth(blocks):
    return SOUND[:FOURTH] + blocks + SOUND[FOURTH:]


def outcome(tmp_path, data, way):
    (tmp_path / "bad.tar").write_bytes(data)
    *members, last = events(opened([tmp_path / "bad.tar"], way).load_from_tar(), lambda item: item[1].read())
    assert {kind for kind, _ in members} <= {"item"}
    assert str(tmp_path / "bad.tar") in last[1]
    return len(members), *last


# The archive, the number of sound members, and the error's offset and reason.
DAMAGE = {
    "empty": (b"", 0, 0, "empty"),
    "web page": (b"<html>" * 200, 0, 0, "not a tar archive"),
    "cut in header": (SOUND[: FOURTH + 100], 3, FOURTH, "inside a header"),
    "cut in data": (SOUND[: FOURTH + 700], 3, FOURTH + 512, "inside the member '1.json'"),
    "cut in padding": (SOUND[: FOURTH - 10], 3, FOURTH - 10, "inside its last member"),
    "cut in end marker": (SOUND[: END + 10], 6, END, "inside its end marker"),
    "no end marker": (SOUND[:FOURTH], 3, FOURTH, "no end marker"),
    "joined with cat": (SOUND + SOUND, 6, END, f"data follows at offset {len(SOUND)}"),
    "zeroed member": (replaced(FOURTH, bytes(STRIDE)), 3, FOURTH, "tar --concatenate"),
    "cut after pax": (SOUND[:FOURTH] + pax(b"11 mtime=1\n"), 3, FOURTH + 1024, "inside a header"),
    "checksum": (replaced(FOURTH + 148, b"000001"), 3, FOURTH, "bad checksum"),
    "name": (replaced(FOURTH, b"7"), 3, FOURTH, "bad checksum"),
    "pax checksum": (before_fourth(b"y" + pax(b"11 mtime=1\n")[1:]), 3, FOURTH, "bad checksum"),
    "zeroed header": (replaced(FOURTH, bytes(512)), 3, FOURTH, "all zeros"),
    "negative size": (before_fourth(header(tarfile.REGTYPE, -512)), 3, FOURTH, "negative size"),
    "negative pax size": (before_fourth(pax(b"14 size=-2048\n")), 3, FOURTH, "bad header"),
    "pax size in words": (before_fourth(pax(b"12 size=six\n")), 3, FOURTH, "no whole number"),
    "absurd size": (before_fourth(header(tarfile.REGTYPE, 2**70)), 3, FOURTH, "impossible size"),
    "absurd size of another type": (before_fourth(header(b"Z", 2**70)), 3, FOURTH, "impossible size"),
    "huge size": (before_fourth(header(tarfile.REGTYPE, 2**50)), 3, FOURTH + 512, "inside the member 'x'"),
    "absurd pax": (before_fourth(header(tarfile.XHDTYPE, 2**40)), 3, FOURTH, "limit of 1048576 bytes"),
    "absurd name": (before_fourth(header(tarfile.GNUTYPE_LONGNAME, 2**40)), 3, FOURTH, "limit of 1048576 bytes"),
    "long name": (SOUND[:FOURTH] + tar_bytes([("n" * 16_385, b"")]), 3, FOURTH, "limit of 16384 characters"),
    "endless headers": (before_fourth(pax(b"11 mtime=1\n") * 2000), 3, FOURTH, "limit of 32 headers"),
    "pax length": (before_fourth(pax(b"99 path=other\n")), 3, FOURTH, "malformed PAX"),
    "pax time length": (before_fourth(pax(b"12 mtime=1\n")), 3, FOURTH, "malformed PAX"),
    "pax overlap": (before_fourth(pax(b"2 " * 400_000 + b"=\n")), 3, FOURTH, "malformed PAX"),
    "pax digits": (before_fourth(pax(b"900010 a=" + b"1" * 900_000 + b"\n")), 3, FOURTH, "1024 digits"),
    "pax NUL": (before_fourth(pax(b"12 path=a\0b\n")), 3, FOURTH, "NUL"),
    "sparse size": (before_fourth(pax(b"40 GNU.sparse.size=99999999999999999999\n")), 3, FOURTH, "limit of 1 TiB"),
    "sparse map": (before_fourth(pax(b"26 GNU.sparse.map=0,90000\n")), 3, FOURTH, "sparse"),
}


@every_way
@pytest.mark.parametrize("damage", DAMAGE)
def test_sound_members_come_first_and_then_an_error_with_file_and_offset(tmp_path, damage, way):
    data, sound, offset, reason = DAMAGE[damage]
    count, kind, message = outcome(tmp_path, data, way)
    assert (count, kind) == (sound, "ReadError")
    assert f"at offset {offset}:" in message
    assert reason in message


@every_way
def test_a_name_at_the_limit_and_half_an_end_marker_are_fine(tmp_path, way):
    members = [("n" * 16_384, b"")]
    (tmp_path / "s.tar").write_bytes(tar_bytes(members).rstrip(b"\0").ljust(36 * 512, b"\0"))
    log = events(opened([tmp_path / "s.tar"], way).load_from_tar(), lambda item: os.path.basename(item[0]))
    assert log == [("item", "n" * 16_384)]


@pytest.mark.parametrize("way", ["file", "download"])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_data_that_is_cut_or_altered(tmp_path, compression, way):
    data = COMPRESSORS[compression](tar_bytes([(name, noise(3000, name)) for name in NAMES]))
    altered = [replaced(at, bytes([data[at] ^ 1]), data) for at in (len(data) // 2, len(data) - 3)]
    for damaged in (data[:20], data[: len(data) // 2], data[:-1], *altered):
        _, kind, message = outcome(tmp_path, damaged, way)
        assert kind == "ReadError"
        assert "at offset" in message


@pytest.mark.parametrize("way", ["file", "download"])
@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("split", [FOURTH, END, len(SOUND)], ids=["between members", "before the end", "after the end"])
def test_damage_after_the_first_compressed_part(tmp_path, compression, split, way):
    first, second = (COMPRESSORS[compression](part) for part in (SOUND[:split], SOUND[split:]))
    for rest in (b"?" + second[1:], replaced(5, b"????????", second)[:-1], second[:3]):
        count, kind, _ = outcome(tmp_path, first + rest, way)
        assert kind == "ReadError"
        assert count >= min(split, END) // STRIDE


CUT_READERS = {
    "file": lambda path: opened([path]).load_from_tar().webdataset(),
    "download": lambda path: opened([path], "download").load_from_tar().webdataset(),
    "source": lambda path: shard_samples(str(path), Remote(path)),
}


def check_cuts(path, samples, pack, cuts, read, **options):
    """Each cut gives the first of `samples`, whole, and then an error, unless it spares the end marker."""
    members = [(f"{number}{extension}", data) for number, sample in enumerate(samples) for extension, data in sample]
    data = tar_bytes(members, **options)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        tar.getmembers()
        data = data[: tar.offset + 512]
    path.write_bytes(data := COMPRESSORS[pack](data) if pack else data)

    def files(sample):
        return [(extension, file.read()) for extension, file in list(sample.items())[1:]]

    expected = [("item", sample) for sample in samples]
    assert events(read(path), files) == expected
    for cut in sorted(cuts(len(data)), reverse=True):
        os.truncate(path, cut)
        *found, (kind, message) = events(read(path), files)
        assert (kind, found) == ("ReadError", expected[: len(found)]), cut
        assert path.name in message


@pytest.mark.parametrize("pack", [None, "gz"])
def test_a_shard_cut_at_every_byte_gives_whole_samples_and_then_an_error(tmp_path, pack):
    samples = [[(".a", b""), (".b", bytes(512))], [(".a", b"1"), (".b", b"")]]
    check_cuts(tmp_path / "s.tar", samples, pack, range, lambda path: shard_samples(str(path)))


@settings(max_examples=100)
@given(
    sizes=st.lists(st.lists(st.sampled_from([0, 1, 511, 512, 1500]), min_size=1, max_size=3), min_size=1, max_size=4),
    pack=st.sampled_from([None, None, None, *COMPRESSORS]),
    reader=st.sampled_from(list(CUT_READERS)),
    form=st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    extension=st.sampled_from([".", ".猫", "." + "n" * 120]),
    random=st.randoms(use_true_random=False),
)
def test_any_shard_cut_anywhere_gives_whole_samples_and_then_an_error(
    tmp_path, sizes, pack, reader, form, extension, random
):
    def cuts(size):
        return [*range(0, size, 512), *(random.randrange(size) for _ in range(5))]

    samples = [[(f"{extension}{at}", noise(size, at)) for at, size in enumerate(sample)] for sample in sizes]
    check_cuts(tmp_path / "s.tar", samples, pack, cuts, CUT_READERS[reader], format=form)


def test_members_that_arrived_before_a_remote_file_failed_are_not_lost():
    class Dropped(Download):
        def readinto(self, buffer):
            if count := super().readinto(buffer):
                return count
            raise ConnectionResetError("peer went away")

    class Remote(io.BufferedReader):
        pass

    stream = Remote(Dropped(SOUND[: FOURTH + 100]))
    stream.byte_source = mock.Mock(size=len(SOUND))
    log = events(IterableWrapper([("s.tar", stream)], deepcopy=False).load_from_tar(), len)
    assert [kind for kind, _ in log] == ["item"] * 3 + ["ReadError"]


def test_a_lack_of_memory_is_not_taken_for_damage():
    # As when an lzma header asks for a dictionary of gigabytes.
    stream = mock.Mock(closed=False, read=mock.Mock(side_effect=[b"", SOUND[:512], MemoryError]))
    with pytest.raises(MemoryError, match=r"s\.tar at offset 512"):
        list(IterableWrapper([]).load_from_tar(on_error="warn").process_items([("s.tar", stream)]))


def test_a_stream_that_fails_once_never_passes_for_ended():
    class Dropped(Download):
        def readinto(self, buffer):
            if self.taken < 1_200_000:
                return super().readinto(buffer)
            self.readinto = lambda buffer: 0
            raise ConnectionResetError("peer went away from /s.tar?key=secret")

    stream = Dropped(tar_bytes([("large.bin", noise(3_000_000))]))
    members = iter(
        IterableWrapper([("https://me:secret@host/s.tar?key=secret", stream)], deepcopy=False).load_from_tar()
    )
    _, member = next(members)
    for step in (member.read, members.__next__):
        with pytest.raises(tarfile.ReadError, match=r"https://host/s\.tar.* at offset \d+.*peer went away") as caught:
            step()
        assert "secret" not in str(caught.value)
        assert isinstance(caught.value.__cause__, ConnectionResetError)


@pytest.fixture
def shards(tmp_path):
    """Three shards of three samples. The second is cut between the members of its second sample."""
    paths = write_shards(tmp_path, shards=3, samples=3)
    os.truncate(paths[1], FOURTH + 700)
    return paths


@every_way
def test_on_error_warn_goes_on_with_the_next_shard(shards, way):
    members = opened(shards, way).load_from_tar(on_error="warn")
    for passes in (1, 2):
        with no_leaks(), pytest.warns(UserWarning, match=r"shard-001\.tar.* at offset 5120.*skipped.*'001-00001'"):
            assert len(contents(members)) == 6 + 3 + 6
        assert members._skipped == passes
    assert pickle.loads(pickle.dumps(members))._skipped == 0


def test_on_error_warn_gives_out_no_large_member_that_is_cut():
    cut = tar_bytes([("large.bin", noise(3_000_000))])[:2_000_000]
    members = IterableWrapper([("cut", io.BytesIO(cut)), ("sound", io.BytesIO(SOUND))]).load_from_tar(on_error="warn")
    with pytest.warns(UserWarning, match=r"inside the member 'large\.bin'"):
        assert [path for path, _ in members] == [f"sound/{name}" for name in NAMES]


def test_on_error_warn_leaves_the_errors_of_other_stages_alone(tmp_path):
    with pytest.raises(FileNotFoundError):
        list(opened([tmp_path / "missing.tar"]).load_from_tar(on_error="warn"))


def copied(stream):
    return io.BytesIO(stream.read())


@every_way
@pytest.mark.parametrize("count", [2, 3], ids=["last shard", "middle shard"])
@pytest.mark.parametrize("between", [lambda members: members, lambda members: members.map(copied, 1)])
def test_a_sample_that_damage_cut_in_half_is_dropped(shards, between, count, way):
    samples = between(opened(shards[:count], way).load_from_tar(on_error="warn")).webdataset()
    with pytest.warns(UserWarning, match="'001-00001', may lack members"):
        keys = [checked_key(sample) for sample in samples]
    assert len(keys) == 3 * count - 2
    assert [key for key in keys if key.startswith("001")] == ["001-00000"]


@every_way
def test_by_default_a_sample_cut_in_half_gives_way_to_the_error(shards, way):
    log = events(opened(shards, way).load_from_tar().webdataset(), checked_key)
    assert [kind for kind, _ in log] == ["item"] * 4 + ["ReadError"]


@every_way
def test_the_last_sample_is_kept_when_the_cut_is_in_the_next_one(shards, way):
    os.truncate(shards[1], 2 * STRIDE + 700)
    with pytest.warns(UserWarning, match="The rest of it is skipped.$"):
        samples = list(opened(shards[1:2], way).load_from_tar(on_error="warn").webdataset())
    assert [checked_key(sample) for sample in samples] == ["001-00000"]
