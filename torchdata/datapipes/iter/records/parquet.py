"""Parquet files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.member import naming, random_access
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.records.tables import arrow, check_arguments, chosen_columns, table_of

# How pyarrow's versions say that they cannot read over 2 GiB of a nested column at once.
_TOO_LARGE = re.compile("overflow|chunked array outputs|cannot contain more than")


def read_row_group(file: Any, index: int, columns: list[str] | None, use_threads: bool = False) -> Any:
    """One row group of a `ParquetFile` as a table, however large it is."""
    pa, rows = arrow(), None
    while True:
        try:
            if rows is None:
                return file.read_row_group(index, columns=columns, use_threads=use_threads)
            return pa.Table.from_batches(file.iter_batches(rows, [index], columns, use_threads))
        except pa.ArrowException as error:
            if rows == 1 or not _TOO_LARGE.search(str(error)):
                raise
        # The file does not say how large its values are once unpacked, so fewer rows are tried until they fit.
        rows = max((rows or file.metadata.row_group(index).num_rows) // 8, 1)


@functional_datapipe("load_parquet_as_df")
class ParquetDataFrameLoader(Stage[Any]):
    """Yields a `pyarrow.Table` for each row group of each Parquet file, given as a path or a `(path, binary stream)`.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2, 3], "y": [4, 5, 6]}), "a.parquet", row_group_size=2)
    >>> [table.to_pydict() for table in IterableWrapper(["a.parquet"]).load_parquet_as_df(columns=["y"])]
    [{'y': [4, 5]}, {'y': [6]}]

    Only `columns` are read, or else those in `dtype`, which is what `pyarrow.schema` takes and gives their types. A
    column that the file lacks is an error. `use_threads` reads columns in parallel. `device` must be the CPU.
    """

    input_name = "source_dp"

    def __init__(
        self,
        source_dp: Iterable[Any],
        dtype: Any = None,
        columns: Sequence[str] | None = None,
        device: str = "",
        use_threads: bool = False,
    ) -> None:
        check_arguments("ParquetDataFrameLoader", dtype, columns, device)
        self.source_dp = source_dp
        self.dtype = dtype
        self.columns = columns
        self.device = device
        self.use_threads = use_threads

    def _row_groups(self, path: object, source: Any) -> Iterator[Any]:
        names, fields = chosen_columns("ParquetDataFrameLoader", self.dtype, self.columns)
        with naming(path, source, "parquet"):
            file = arrow("pyarrow.parquet").ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
        with file:
            # pyarrow passes over names that it does not know. One may also lead into a struct, as "point.x" does.
            present = file.schema_arrow.names
            paths = file.reader.column_paths
            known = {".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}
            for name in names or ():
                if name not in (present if name in fields else known):
                    raise ValueError(
                        f"{shown(path)} has no column {name!r}. Choose `columns` or `dtype` from {present}."
                    )
            for index in range(file.num_row_groups):
                with naming(path):
                    table = read_row_group(file, index, names, self.use_threads)
                if fields:
                    table = table_of(zip(table.column_names, table.columns, strict=True), fields, shown(path))
                yield table

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if isinstance(item, (str, os.PathLike)):
                yield from self._row_groups(item, item)
            else:
                pair = (getattr(item, "name", "a stream"), item) if hasattr(item, "read") else item
                [(path, stream)] = open_streams(self, [pair], binary=True)
                with random_access(stream) as source:
                    yield from self._row_groups(path, source)
