"""What the pipes that yield pyarrow tables share."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchdata.datapipes._optional import require


def arrow(module: str = "pyarrow") -> Any:
    return require(module, extra="parquet", needed_by="A pipe of dataframes")


def _schema(pipe: str, dtype: Any) -> Any:
    pa = arrow()
    try:
        return None if dtype is None else pa.schema(dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{pipe}'s `dtype` must be a pyarrow schema, a struct type or a dict of names and types, "
            f"but got {dtype!r}. Tables here are pyarrow's, not torcharrow's."
        ) from error


def check_arguments(pipe: str, dtype: Any, columns: Sequence[str] | None, device: str) -> None:
    _schema(pipe, dtype)
    if isinstance(columns, str):
        raise TypeError(f"{pipe}'s `columns` must be a list of names, such as [{columns!r}].")
    if str(device) not in ("", "cpu"):
        raise ValueError(f"{pipe}'s `device` must be '' or 'cpu', where pyarrow keeps its tables, but got {device!r}.")


def chosen_columns(pipe: str, dtype: Any, columns: Sequence[str] | None) -> tuple[list[str] | None, dict[str, Any]]:
    """The names of the columns, if the user gave any, and the fields of those that have a type."""
    schema = _schema(pipe, dtype)
    fields = {} if schema is None else {field.name: field for field in schema}
    return list(columns) if columns is not None else list(fields) or None, fields


def table_of(columns: Iterable[tuple[str, Any]], fields: dict[str, Any], place: str) -> Any:
    """A table of `columns`, which are names with lists or arrays."""
    pa = arrow()
    arrays, schema = [], []
    for name, values in columns:
        field = fields.get(name)
        try:
            array = _array(values, field) if isinstance(values, list) else values
            arrays.append(array if field is None else array.cast(field.type))
        except (pa.ArrowException, OverflowError) as error:
            wanted = "one type" if field is None else field.type
            raise ValueError(f"Column {name!r} of {place} does not fit {wanted}: {error}. Check `dtype`.") from error
        schema.append(pa.field(str(name), array.type) if field is None else field)
    return pa.Table.from_arrays(arrays, schema=pa.schema(schema))


def _plain(value: Any) -> Any:
    """pyarrow takes no tensors, and arrays only of one dimension."""
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.ndim != 1):
        return value.tolist()
    return value


def _array(values: list[Any], field: Any) -> Any:
    pa = arrow()
    values = [_plain(value) for value in values]
    if field is None:
        return pa.array(values)
    if "int" in str(field.type):
        _refuse_fractions(values, field.type)
    return pa.array(values, type=field.type)


def _refuse_fractions(values: list[Any], wanted: Any) -> None:
    """Converting to a type with integers in it cuts fractions off. A cast from the inferred type raises instead."""
    pa = arrow()
    try:
        inferred = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return
    with suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError):
        inferred.cast(wanted)
