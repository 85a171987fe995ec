"""`shard_samples` and `scan_shard`, against the chain of pipes."""

import gzip
import os
import tarfile
from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.archives import given as given_stream
from support.contract import plain
from support.resources import no_leaks
from support.shards import tar_bytes, write_tar
from support.tars import Remote, archives, events, maybe_damaged, noise, opened, settle
from torchdata.datapipes.iter.tar import ReadHistory, scan_shard, shard_samples

NAMES = [f"{number}.{extension}" for number in range(4) for extension in ("jpg", "json")]
# Two members, each a header and 600 bytes of data.
SAMPLE = 3072


def local(path):
    return None


either_way = pytest.mark.parametrize("way", [local, Remote])


@settings(max_examples=100)
@given(data=maybe_damaged(), packed=st.booleans(), way=st.sampled_from([local, Remote]), tolerant=st.booleans())
def test_samples_warnings_and_errors_are_those_of_the_chain(tmp_path, data, packed, way, tolerant):
    (path := tmp_path / "s.tar").write_bytes(gzip.compress(data) if packed else data)
    files = opened([path]) if way is local else given_stream(str(path), path.read_bytes())
    chain, skips = files.load_from_tar(on_error="warn" if tolerant else "raise"), []
    expected = events(next(chain._samples_by_shard(files)), plain)
    on_skip = (lambda: skips.append(1)) if tolerant else None
    found = events(shard_samples(str(path), way(path), on_skip=on_skip), plain)
    # The chain raises for a link without a target only when it is read.
    assume(not any("is a link" in str(event) for event in found))
    assert found == expected
    assert len(skips) == chain._skipped

    scanned = events((scan_shard(str(path), way(path), on_skip=on_skip) for _ in [0]), tuple)
    if expected and expected[-1][0] == "ReadError":
        assert scanned[-1][0] == "ReadError"
    elif not (expected and expected[-1][0].endswith("Error")):
        count, offsets, keys, *_ = scanned[-1][1]
        assert [f"{path}/{key}" for key in keys] == [sample["__key__"] for kind, sample in expected if kind == "item"]
        assert count == len(keys)
        assert not (packed and offsets)


@settings(max_examples=60)
@given(data=archives(), way=st.sampled_from([local, Remote]), draw=st.data())
def test_any_range_gives_its_samples_and_touches_nothing_outside(tmp_path, data, way, draw):
    (path := tmp_path / "s.tar").write_bytes(data)
    settle(path)
    path, history = str(path), ReadHistory()
    log = events(shard_samples(path), plain)
    assume(all(kind == "item" for kind, _ in log))
    whole = [sample for _, sample in log]
    count, offsets, *_ = scan_shard(path, way(path))
    if offsets is None:
        assert b"path=same.txt" in data or b"entry" in data
        return
    bounds = [*offsets, len(data)]
    for _ in range(4):
        first, last = sorted(draw.draw(st.integers(0, count)) for _ in range(2))
        if first < count:
            source, start, end = way(path), bounds[first], bounds[last]
            found = shard_samples(path, source, start=start, end=end, history=history)
            assert [plain(sample) for sample in found] == whole[first:last]
            if source and last < count:
                assert all(start <= low < high <= end for low, high in source.reads + source.announced)
    assert [plain(sample) for sample in shard_samples(path, history=history)] == whole


@either_way
def test_offsets_are_those_of_the_first_headers(tmp_path, way):
    path = write_tar(tmp_path / "s.tar", ["n" * 200 + name for name in NAMES], mtime=0.5)
    with tarfile.open(path) as tar:
        assert list(scan_shard(path, way(path)).offsets) == [info.offset for info in tar][::2]


@pytest.mark.parametrize("read", [scan_shard, lambda *arguments: list(shard_samples(*arguments))])
def test_a_source_is_read_once_in_order_and_in_large_pieces(tmp_path, read):
    path = write_tar(tmp_path / "s.tar", [(f"{number}.bin", bytes(5000)) for number in range(500)])
    read(path, source := Remote(path))
    assert len(source.reads) < 20
    assert all(one[1] == other[0] for one, other in pairwise(source.reads[:-1]))
    assert source.announced[0][1] >= source.size


def test_members_do_not_need_their_source(tmp_path):
    members = [(f"{number}.bin", noise(1_100_000, number)) for number in range(3)]
    source = Remote(path := write_tar(tmp_path / "s.tar", members))
    with no_leaks():
        samples = shard_samples(path, source)
        sample = next(samples)
        samples.close()
        source.data = b""
        assert sample.pop(".bin").read() == members[0][1]


@either_way
@pytest.mark.parametrize(
    ("start", "end"), [(512, None), (0, SAMPLE + 512), (0, SAMPLE + 1100), (0, SAMPLE + 1200), (0, SAMPLE + 100)]
)
def test_offsets_that_do_not_fit_are_an_error(tmp_path, way, start, end):
    path = write_tar(tmp_path / "s.tar", NAMES)
    with pytest.raises(tarfile.ReadError, match=r"s\.tar at offset"):
        list(shard_samples(path, way(path), start=start, end=end))


@either_way
@pytest.mark.parametrize("data", [tar_bytes(NAMES)[:SAMPLE], tar_bytes(NAMES[:2]), gzip.compress(tar_bytes(NAMES))])
def test_a_shard_that_has_shrunk_or_been_compressed_is_an_error(tmp_path, way, data):
    (path := tmp_path / "s.tar").write_bytes(data)
    for start in (0, 2 * SAMPLE):
        with pytest.raises(tarfile.ReadError, match=r"s\.tar at offset"):
            list(shard_samples(str(path), way(path), start=start, end=3 * SAMPLE))


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="between the offsets 1024 and 512"):
        next(shard_samples("s.tar", start=1024, end=512))
    with pytest.raises(FileNotFoundError):
        scan_shard(os.path.join(tmp_path, "missing.tar"), on_skip=print)
