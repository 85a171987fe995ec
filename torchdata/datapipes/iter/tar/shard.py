"""Reads or scans one shard outside a chain of pipes, with the parts that `load_from_tar().webdataset()` uses."""

import sys
from array import array
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.tar.reader import Shard
from torchdata.datapipes.iter.tar.samples import ScatteredSampleError, samples_of
from torchdata.datapipes.iter.tar.streamed import SourceFile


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


def _opened(path: str, source: ByteSource | None, on_skip: Callable[[], None] | None, gather: bool) -> Shard:
    stream = open(path, "rb") if source is None else SourceFile(source)  # noqa: SIM115
    # Eager, so that no member needs its source once the samples have been read.
    return Shard(path, stream, on_skip=on_skip, eager=True, gather=gather)


def shard_samples(
    path: str, source: ByteSource | None = None, *, gather: bool = False, on_skip: Callable[[], None] | None = None
) -> Generator[dict[str, Any], None, None]:
    """Yield the samples of one shard, compressed or not, as `load_from_tar().webdataset()` does.

    Args:
        path: the shard's name, with which its samples' keys begin. Without `source`, it is a local file.
        source: the shard's bytes. They are read in order, and a second time only for links. The caller closes the
            source, and may do so as soon as the generator has ended or been closed: members do not need it.
        gather: as `scan_shard` gives it. The samples then come whole, in the order in which they begin, and a shard
            that is not a plain local file is copied to a temporary file. Damage anywhere leaves no sample.
        on_skip: stands for `on_error="warn"`. Damage then gives a warning and a call of `on_skip` in place of
            `tarfile.ReadError`, and ends the shard without the sample that it may have cut.
    """
    shard = _opened(path, source, on_skip, gather)
    yield from samples_of(shard.info, shard.batches())


def scan_shard(path: str, source: ByteSource | None = None, *, on_skip: Callable[[], None] | None = None) -> ShardScan:
    """Find the samples that `shard_samples` gives for the same arguments, and where each begins.

    A sample begins with the first header of its first file, or with those of the folders right before that. There are
    no offsets for a shard that is compressed or unsorted, has links, or has a global PAX header that changes members.
    """

    def scan(gather: bool) -> ShardScan:
        shard = _opened(path, source, on_skip, gather)
        offsets, keys = array("q"), []
        for sample in samples_of(shard.info, shard.batches(scan=True), remembered=sys.maxsize):
            key, offset, *_ = sample.values()
            offsets.append(offset)
            keys.append(key[len(shard.info.folder) :])
        return ShardScan(len(keys), offsets if shard.is_seekable else None, keys, gather, shard.scanned)

    with suppress(ScatteredSampleError):
        return scan(gather=False)
    return scan(gather=True)
