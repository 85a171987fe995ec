"""Parquet files, for `ParquetSamples`. A file's footer is its index."""

import io
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from statistics import median_high
from typing import Any

from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import Part, read_range
from torchdata.datapipes._optional import require
from torchdata.datapipes.iter.shards.format import Count, Sample, Samples, Scan, ShardReader
from torchdata.datapipes.iter.shards.index import ShardIndex, crc32
from torchdata.datapipes.iter.shards.pieces import LazySamples, joined
from torchdata.datapipes.iter.shards.store import Shard

_TAIL_BYTES = 1 << 14
# A larger part of a column is fetched this much at a time, and about as much is decoded at a time.
_BUFFER_BYTES = 1 << 20
# Smaller parts are fetched together, up to about this much and this many.
_PREFETCH_BYTES = 8 << 20
_PREFETCH_PARTS = 1024
_MOST_BATCH_ROWS = 8192


class _Damage(ValueError):
    """What `on_error="warn"` skips, unlike a failure of the store."""


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, extra="parquet", needed_by="ParquetSamples")


def _damage(location: str, fault: object) -> _Damage:
    return _Damage(f"Cannot read {shown(location)} as Parquet: {str(fault).strip().rstrip('.')}.")


class ParquetFormat:
    """A `Format` whose samples have only `columns`, if those are given."""

    pipe = "ParquetSamples"
    suffixes: tuple[str, ...] = (".parquet", ".parq", ".pq")
    has_footer = True

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self.columns = None if columns is None else list(columns)
        if isinstance(columns, str) or self.columns == [] or not all(type(name) is str for name in self.columns or ()):
            raise ValueError(f"ParquetSamples' `columns` must be a list of names, such as ['text'], not {columns!r}.")

    def scan(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> Scan:
        head = read_range(location, options, 0, HEAD_BYTES)
        try:
            footer = _Footer(location, partial(read_range, location, options, version=head.version), head.size)
        except _Damage as error:
            if not tolerant:
                raise
            warnings.warn(f"{error} It is skipped.", stacklevel=1)
            return Scan(ShardIndex(Count(0, head.size)), is_sound=False)
        footer.leaves(self.columns)
        return Scan(ShardIndex(footer.count, version=head.version))

    def reader(self, shard: Shard) -> ShardReader:
        return _Reader(shard, self.columns)

    def keys(self, shard: Shard) -> Iterator[str]:
        return shard.row_keys()


class _Footer:
    def __init__(self, location: str, fetch: Callable[[int, int], Part], size: int | None) -> None:
        if size is None:
            raise OSError(f"Cannot read {shown(location)} as Parquet, since its store does not tell its size.")
        tail = fetch(max(size - _TAIL_BYTES, 0), max(size, 1)).data
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or length > size:
            cut = "it has no footer, so it is cut short, encrypted or another kind of file"
            raise _damage(location, what_it_is(fetch(0, HEAD_BYTES).data, "parquet") or cut)
        data = tail[-length:] if length <= len(tail) else fetch(size - length, size - len(tail)).data + tail
        try:
            self.metadata = _arrow("pyarrow.parquet").read_metadata(_arrow().BufferReader(data))
        except (_arrow().ArrowException, OSError) as error:
            raise _damage(location, error) from error
        groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
        # The number of each row group's first row, and then that of all rows.
        self.starts = [0, *accumulate(group.num_rows for group in groups)]
        unit = median_high([group.num_rows for group in groups if group.num_rows] or [1])
        self.count = Count(self.starts[-1], size, unit, sum(group.total_byte_size for group in groups), crc32(data))
        self.size, self._location = size, location

    def leaves(self, columns: list[str] | None) -> list[int]:
        """The numbers of the stored columns that make up these. A struct has one for each of its fields."""
        file = _arrow("pyarrow.parquet").ParquetFile(_arrow().BufferReader(b""), metadata=self.metadata)
        present = file.schema_arrow.names
        for name in columns or present:
            # pyarrow would pass over a name that it does not know.
            if present.count(name) != 1:
                fault = "several columns" if name in present else "no column"
                raise ValueError(f"{shown(self._location)} has {fault} {name!r}. Choose `columns` from {present}.")
        return [number for number, path in enumerate(file.reader.column_paths) if path[0] in (columns or present)]


class _File(io.RawIOBase):
    """A shard as a file for pyarrow. A read is a request, unless its bytes were fetched ahead."""

    def __init__(self, shard: Shard, size: int) -> None:
        self._shard, self._size, self._position = shard, size, 0
        # Bytes by their offset.
        self.ahead: dict[int, bytes] = {}
        self.has_failed = False

    def readable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def fetch(self, start: int, stop: int) -> bytes:
        self.has_failed = True
        data = self._shard.fetch(start, stop).data
        self.has_failed = False
        return data

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self._position + size
        at = next((at for at, data in self.ahead.items() if at <= start and stop <= at + len(data)), None)
        data = self.ahead[at][start - at : stop - at] if at is not None else self.fetch(start, stop) if size else b""
        self._position += len(data)
        return data


class _Reader:
    """Decodes a row group a batch at a time, and goes on in it at the next call."""

    def __init__(self, shard: Shard, columns: list[str] | None) -> None:
        self._shard, self._columns = shard, columns
        self._parquet: Any = None
        # The row groups up to this one have been fetched ahead.
        self._fetched = -1
        self.close()

    def close(self) -> None:
        self._batches: Iterator[Any] = iter(())
        # The open row group, and the numbers and named columns of its last batch.
        self._group, self._rows = -1, range(0)
        self._batch: list[tuple[str, Any]] | None = None

    def _read_footer(self) -> _Footer:
        shard = self._shard
        footer = _Footer(shard.location, shard.fetch, shard.count.size or shard.fetch(0, 1).size)
        shard.check_count(footer.count)
        # Parsed, a footer takes several times its stored size.
        shard.nbytes = 8 * footer.metadata.serialized_size
        return footer

    def _open(self) -> None:
        self._footer = footer = self._shard.once("footer", self._read_footer)
        self._leaves = self._shard.once("leaves", lambda: footer.leaves(self._columns))
        self._file = _File(self._shard, footer.size)
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        self._parquet = _arrow("pyarrow.parquet").ParquetFile(self._file, metadata=footer.metadata, **options)

    def read(self, numbers: Sequence[int]) -> Samples:
        numbers, records, build = list(numbers), list[Any](), partial(_build, self._shard.location)
        while len(records) < len(numbers):
            try:
                if self._parquet is None:
                    self._open()
                self._reach(numbers, len(records))
            except _Damage as error:
                if not self._shard.tolerant:
                    raise
                # Without a footer the whole file is lost, and otherwise the rest of one row group.
                stop = self._footer.starts[self._group + 1] if self._parquet else self._shard.count.samples
                self._batch, self._rows = None, range(numbers[len(records)], stop)
                warnings.warn(f"{error} Its rows {self._rows.start} to {stop - 1} are skipped.", stacklevel=1)
            wanted = numbers[len(records) : bisect_left(numbers, self._rows.stop)]
            found = [self._batch and (self._batch, number - self._rows.start) for number in wanted]
            # A few rows must not keep their whole batch in memory.
            records += found if 4 * len(found) >= len(self._rows) else map(build, found)
        # This reader may be kept for rounds to come.
        if self._parquet is not None and numbers and numbers[-1] + 1 == self._rows.stop:
            self._batch = None
        # pyarrow's allocator would keep its scratch memory for each reading thread, which doubles a worker's size.
        _arrow().default_memory_pool().release_unused()
        return LazySamples(build, records)

    def _parts(self, group: int) -> list[Any]:
        row_group = self._footer.metadata.row_group(group)
        return [row_group.column(leaf) for leaf in self._leaves]

    def _fetch_ahead(self, numbers: list[int], at: int) -> None:
        """Fetch the small parts of the row groups that hold `numbers[at:]`, in few requests."""
        spans, size, starts = list[tuple[int, int]](), 0, self._footer.starts
        while at < len(numbers) and size < _PREFETCH_BYTES and len(spans) < _PREFETCH_PARTS:
            self._fetched = bisect_right(starts, numbers[at]) - 1
            at = bisect_left(numbers, starts[self._fetched + 1])
            for part in self._parts(self._fetched):
                if 0 < (length := part.total_compressed_size) <= _BUFFER_BYTES:
                    start = min(part.dictionary_page_offset or part.data_page_offset, part.data_page_offset)
                    spans.append((start, start + length))
                    size += length
        self._file.ahead = {span[0]: self._file.fetch(*span) for span in (joined(sorted(spans)) if spans else ())}

    def _reach(self, numbers: list[int], at: int) -> None:
        """Go on to the batch that holds the row `numbers[at]`."""
        starts = self._footer.starts
        try:
            if (group := bisect_right(starts, numbers[at]) - 1) != self._group:
                self._group, self._rows = group, range(starts[group], starts[group])
                if group > self._fetched:
                    self._fetch_ahead(numbers, at)
                size = sum(part.total_uncompressed_size for part in self._parts(group))
                # The buffers of an open row group take more memory than all the rows of a small one.
                at_once = size if size <= 4 * _BUFFER_BYTES else _BUFFER_BYTES
                rows = min(at_once * (starts[group + 1] - starts[group]) // (size + 1) + 1, _MOST_BATCH_ROWS)
                self._batches = self._parquet.reader.iter_batches(rows, [group], self._leaves, use_threads=False)
            while numbers[at] not in self._rows:
                if (batch := next(self._batches, None)) is None:
                    raise OSError("a row group has fewer rows than the footer says")
                self._rows = range(self._rows.stop, self._rows.stop + batch.num_rows)
                self._batch = [(name, batch.column(name)) for name in self._columns or batch.schema.names]
            if self._rows.stop == starts[group + 1]:
                self._batches = iter(())
            if group == self._fetched:
                self._file.ahead = {}
        except (_arrow().ArrowException, OSError) as error:
            if self._file.has_failed or isinstance(error, MemoryError):
                raise
            raise _damage(self._shard.location, error) from error


def _build(location: str, record: Any) -> Sample | None:
    """A record is a sample, or the named columns of a batch with the number of a row in them."""
    if type(record) is not tuple:
        return record
    columns, row = record
    try:
        return {name: column[row].as_py() for name, column in columns}
    except (ValueError, OverflowError) as error:
        raise _damage(location, f"a value has no form in Python ({error})") from error
