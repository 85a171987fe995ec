"""Reads or scans one shard outside a chain of pipes, with the parts that `load_from_tar().webdataset()` uses."""

import os
import sys
from array import array
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.tar.local import ReadHistory
from torchdata.datapipes.iter.tar.reader import Shard
from torchdata.datapipes.iter.tar.samples import ScatteredSampleError, samples_of
from torchdata.datapipes.iter.tar.streamed import SourceFile

__all__ = ["ReadHistory", "ShardScan", "scan_shard", "shard_samples"]


class ShardScan(NamedTuple):
    """What a scan finds out about the samples of a shard."""

    samples: int
    # Where each begins. None if the shard must be read from its start.
    offsets: Sequence[int] | None
    # Each one's `__key__`, less the shard's path and the slash after it.
    keys: Sequence[str]
    # Whether the files of some sample are not neighbours. Then `shard_samples` needs this argument too.
    gather: bool
    # The bytes that its files and their headers take, uncompressed.
    length: int


def _opened(path: str, source: ByteSource | None, stop: int | None) -> Any:
    return open(path, "rb") if source is None else SourceFile(source, stop)


def shard_samples(
    path: str,
    source: ByteSource | None = None,
    *,
    start: int = 0,
    end: int | None = None,
    gather: bool = False,
    on_skip: Callable[[], None] | None = None,
    history: ReadHistory | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Yield the samples of one shard, compressed or not, as `load_from_tar().webdataset()` does.

    Args:
        path: the shard's name, with which its samples' keys begin. Without `source`, it is a local file.
        source: the shard's bytes. They are read once, in order, and announced with `will_need`. The caller closes the
            source, and may do so as soon as the generator has ended or been closed: members do not need it.
        start: where to start in an uncompressed shard. It is 0, or one of `scan_shard`'s offsets.
        end: the offset of the first sample to leave out, or None to read to the end of the file. No byte from there on
            is fetched or announced. An offset at which no header lies raises `tarfile.ReadError`.
        gather: as `scan_shard` gives it. The samples then come whole, in the order in which they begin, and a shard
            that is not a plain local file is copied to a temporary file. Damage anywhere leaves no sample.
        on_skip: stands for `on_error="warn"`. Damage then gives a warning and a call of `on_skip` in place of
            `tarfile.ReadError`, and ends the shard without the sample that it may have cut.
        history: see `ReadHistory`.
    """
    if start < 0 or start % BLOCKSIZE or (end is not None and end < start):
        raise ValueError(f"No samples of {shown(path)} can lie between the offsets {start} and {end}.")
    if end is not None and end == (os.path.getsize(path) if source is None else source.size):
        end = None
    # Eager, so that no member needs its source once the samples have been read.
    stream = _opened(path, source, end)
    shard = Shard(path, stream, history, on_skip=on_skip, eager=True, gather=gather, start=start, stop=end)
    yield from samples_of(shard.info, shard.batches())


def scan_shard(
    path: str,
    source: ByteSource | None = None,
    *,
    on_skip: Callable[[], None] | None = None,
    history: ReadHistory | None = None,
) -> ShardScan:
    """Find the samples that `shard_samples` gives for the same arguments, and where each begins.

    A sample begins with the first header of its first file, or with those of the folders right before that. There are
    no offsets for a shard that is compressed or unsorted, has links, or has a global PAX header that changes members.
    """

    def scan(gather: bool) -> ShardScan:
        shard = Shard(path, _opened(path, source, None), history, on_skip=on_skip, eager=True, gather=gather)
        offsets, keys = array("q"), []
        for sample in samples_of(shard.info, shard.batches(scan=True), remembered=sys.maxsize):
            key, offset, *_ = sample.values()
            offsets.append(offset)
            keys.append(key[len(shard.info.folder) :])
        return ShardScan(len(keys), offsets if shard.is_seekable else None, keys, gather, shard.scanned)

    with suppress(ScatteredSampleError):
        return scan(gather=False)
    return scan(gather=True)
