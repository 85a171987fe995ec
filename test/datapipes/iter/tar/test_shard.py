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
from support.shards import write_tar
from support.tars import Remote, archives, events, maybe_damaged, noise, opened
from torchdata.datapipes.iter.tar.shard import scan_shard, shard_samples

NAMES = [f"{number}.{extension}" for number in range(4) for extension in ("jpg", "json")]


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
@given(data=archives(), way=st.sampled_from([local, Remote]))
def test_the_bytes_between_two_offsets_hold_one_sample(tmp_path, data, way):
    (path := tmp_path / "s.tar").write_bytes(data)
    log = events(shard_samples(str(path)), plain)
    assume(all(kind == "item" for kind, _ in log))
    if (offsets := scan_shard(str(path), way(path)).offsets) is None:
        assert b"path=same.txt" in data or b"entry" in data
        return
    for expected, (start, stop) in zip(log, pairwise([*offsets, len(data)]), strict=True):
        path.write_bytes(data[start:stop] + bytes(1024))
        assert events(shard_samples(str(path)), plain) == [expected]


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


def test_a_missing_shard_is_not_taken_for_damage(tmp_path):
    with pytest.raises(FileNotFoundError):
        scan_shard(os.path.join(tmp_path, "missing.tar"), on_skip=print)
