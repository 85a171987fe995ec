"""Rows as pyarrow tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes.iter.records.tables import check_arguments, chosen_columns, table_of
from torchdata.datapipes.utils.arguments import at_least, check_callable
from torchdata.datapipes.utils.lengths import input_length


def _as_dict(row: Any, names: list[str] | None, index: int) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    fields = getattr(row, "_fields", None)
    if fields is not None and set(names or ()) <= set(fields):
        return row._asdict()
    values = row if isinstance(row, (tuple, list)) else (row,)
    if names is None or len(names) != len(values):
        raise ValueError(
            f"DataFrameMaker needs a name for each of the {len(values)} values in row {index}, but has {names}. "
            "Pass `columns` or `dtype` to match, or give it dicts."
        )
    return dict(zip(names, values, strict=True))


@functional_datapipe("dataframe")
class DataFrameMaker(Stage[Any]):
    """Gathers rows into `pyarrow.Table`s of `dataframe_size` rows. The last may have fewer.

    >>> rows = IterableWrapper([(1, "cat"), (2, "dog"), (3, "eel")])
    >>> [table.to_pydict() for table in rows.dataframe(2, columns=["id", "label"])]
    [{'id': [1, 2], 'label': ['cat', 'dog']}, {'id': [3], 'label': ['eel']}]

    Rows are dicts, named tuples, or else tuples or single values, which `columns` or `dtype` must name. `dtype` is
    what `pyarrow.schema` takes; `dtype_generator()` may return it instead. Without it, each table infers its types.
    A key that a dict lacks is null. `device` must be the CPU.
    """

    input_name = "source_dp"

    def __init__(
        self,
        source_dp: Iterable[Any],
        dataframe_size: int = 1000,
        dtype: Any = None,
        dtype_generator: Callable[[], Any] | None = None,
        columns: Sequence[str] | None = None,
        device: str = "",
    ) -> None:
        check_arguments("DataFrameMaker", dtype, columns, device)
        check_callable("DataFrameMaker", "dtype_generator", dtype_generator, optional=True)
        if dtype is not None and dtype_generator is not None:
            raise ValueError("DataFrameMaker takes `dtype` or `dtype_generator`, but not both.")
        self.source_dp = source_dp
        self.dataframe_size = at_least(1, "DataFrameMaker", "dataframe_size", dataframe_size)
        self.dtype = dtype
        self.dtype_generator = dtype_generator
        self.columns = columns
        self.device = device

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        dtype = self.dtype_generator() if self.dtype is None and self.dtype_generator is not None else self.dtype
        names, fields = chosen_columns("DataFrameMaker", dtype, self.columns)
        rows = (_as_dict(row, names, index) for index, row in enumerate(items))
        start = 0
        while batch := list(islice(rows, self.dataframe_size)):
            keys = names or dict.fromkeys(chain.from_iterable(batch))
            columns = ((key, [row.get(key) for row in batch]) for key in keys)
            yield table_of(columns, fields, f"rows {start} to {start + len(batch) - 1}")
            start += len(batch)

    def __len__(self) -> int:
        return -(-input_length(self, self.source_dp) // self.dataframe_size)
