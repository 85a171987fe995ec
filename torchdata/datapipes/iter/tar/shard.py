"""Reads or scans one shard outside a chain of pipes, with the parts that `load_from_tar().webdataset()` uses."""

import os
from array import array
from collections.abc import Callable, Generator, Sequence
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes.iter.tar.local import Index
from torchdata.datapipes.iter.tar.reader import ArchiveReader, Shard
from torchdata.datapipes.iter.tar.samples import Checked, samples_of
from torchdata.datapipes.iter.tar.streamed import SpillFile

# How far ahead of the reader a source is told what will be needed. Several shards may share the source's budget.
_ANNOUNCED_BYTES = 32 << 20


class ReadHistory:
    """What reads of shards have in common. Keep one for each pipe and process, and leave it out of pickles.

    With it, the headers of a local shard are parsed once, each warning about samples comes once, and the large members
    of all streamed shards share one temporary file.
    """

    def __init__(self) -> None:
        self.index = Index()
        self.checked = Checked()
        self._spill = SpillFile()

    def reader(self, on_skip: Callable[[], None] | None) -> ArchiveReader:
        if self._spill.pid != os.getpid():
            self._spill = SpillFile()
        # Eager, so that no member needs its source once the samples have been read.
        return ArchiveReader(self.index, self._spill, mode=None, on_skip=on_skip, eager=True)


class ShardScan(NamedTuple):
    """How many samples a shard has, and the offset at which each begins, or None if it must be read from its start."""

    samples: int
    offsets: Sequence[int] | None


class _SourceFile:
    """A `ByteSource` up to `stop` as a file that is read forwards. Closing it leaves the source open."""

    def __init__(self, source: ByteSource, stop: int | None) -> None:
        self.byte_source, self._stop = source, stop
        self._position = 0

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        ahead = _ANNOUNCED_BYTES if self._stop is None else min(_ANNOUNCED_BYTES, self._stop - self._position)
        self.byte_source.will_need(self._position, ahead)
        data = self.byte_source.pread(size, self._position)
        self._position += len(data)
        return data

    def close(self) -> None:
        pass


def _opened(path: str, source: ByteSource | None, stop: int | None) -> Any:
    return open(path, "rb") if source is None else _SourceFile(source, stop)


def shard_samples(
    path: str,
    source: ByteSource | None = None,
    *,
    start: int = 0,
    end: int | None = None,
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
        on_skip: stands for `on_error="warn"`. Damage then gives a warning and a call of `on_skip` in place of
            `tarfile.ReadError`, and ends the shard without the sample that it may have cut.
        history: see `ReadHistory`.
    """
    if start < 0 or start % BLOCKSIZE or (end is not None and end < start):
        raise ValueError(f"No samples of {shown(path)} can lie between the offsets {start} and {end}.")
    history = history or ReadHistory()
    if end is not None and end == (os.path.getsize(path) if source is None else source.size):
        end = None
    shard = Shard(path, _opened(path, source, end), start, end)
    yield from samples_of(shard.info, history.reader(on_skip).batches(shard), history.checked)


def scan_shard(
    path: str,
    source: ByteSource | None = None,
    *,
    on_skip: Callable[[], None] | None = None,
    history: ReadHistory | None = None,
) -> ShardScan:
    """Count the samples that `shard_samples` gives for the same arguments, and find where each begins.

    A sample begins with the first header of its first file, or with those of the folders and links right before that.
    There are no offsets for a compressed shard, or for one whose global PAX header changes later members.
    """
    history, shard = history or ReadHistory(), Shard(path, _opened(path, source, None))
    try:
        samples = samples_of(shard.info, history.reader(on_skip).offsets(shard), history.checked)
        offsets = array("q", (list(sample.values())[1] for sample in samples))
    finally:
        shard.stop_reading_ahead()
        shard.stream.close()
    return ShardScan(len(offsets), offsets if shard.info.is_seekable else None)
