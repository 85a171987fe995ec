"""What the pipes that yield pyarrow tables share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchdata.datapipes._optional import require
from torchdata.datapipes.utils.arguments import checked_columns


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
    chosen_columns(pipe, dtype, columns)
    if str(device) not in ("", "cpu"):
        raise ValueError(f"{pipe}'s `device` must be '' or 'cpu', where pyarrow keeps its tables, but got {device!r}.")


def chosen_columns(pipe: str, dtype: Any, columns: Sequence[str] | None) -> tuple[list[str] | None, dict[str, Any]]:
    """The names of the columns, if the user gave any, and the fields of those that have a type."""
    schema = _schema(pipe, dtype)
    typed = checked_columns(pipe, "dtype", None if schema is None else schema.names)
    return checked_columns(pipe, "columns", columns) or typed, {field.name: field for field in schema or ()}


def table_of(columns: Iterable[tuple[str, Any]], fields: dict[str, Any], place: str) -> Any:
    """A table of `columns`, which are names with lists or arrays."""
    pa = arrow()
    arrays, schema = [], []
    for name, values in columns:
        field = fields.get(name)
        try:
            if isinstance(values, list):
                values = [_plain(value) for value in values]
                array = pa.array(values, type=None if field is None else field.type)
            else:
                array = values if field is None else values.cast(field.type)
            if field is not None:
                for part in [values] if isinstance(values, list) else values.chunks:
                    _refuse_losses(part, field.type)
            arrays.append(array)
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


def _refuse_losses(values: Any, wanted: Any) -> None:
    """Raise where pyarrow has made `wanted` of a list or an array by silently dropping a field or part of a value."""
    pa = arrow()
    if not isinstance(values, list) and values.type == wanted:
        return
    if pa.types.is_struct(wanted) or pa.types.is_map(wanted) or _is_list(wanted):
        split = _parts_of_list if isinstance(values, list) else _parts_of_array
        for part, part_type in split(values, wanted):
            _refuse_losses(part, part_type)
    elif isinstance(values, list):
        if pa.types.is_integer(wanted) or pa.types.is_temporal(wanted):
            # Unlike a conversion, a cast from the inferred type raises if it cuts a fraction off.
            with suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError, OverflowError):
                for kind in set(map(type, values)):
                    inferred = pa.array([value for value in values if type(value) is kind])
                    inferred.cast(wanted)
                    _refuse_losses(inferred, wanted)
    elif (pa.types.is_boolean(wanted) or pa.types.is_date(wanted)) and pa.types.is_primitive(values.type):
        restored = values.cast(wanted).cast(values.type)
        if not restored.equals(values):
            raise pa.ArrowInvalid(f"values of {values.type} would be cut")


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _other_fields(names: Iterable[Any], wanted: Any) -> Exception:
    return arrow().ArrowInvalid(f"its fields are {list(names)}, and the type's are {[field.name for field in wanted]}")


def _parts_of_list(values: list[Any], wanted: Any) -> list[tuple[Any, Any]]:
    """The values one level down, each list with its type."""
    values = [value.as_py() if hasattr(value, "as_py") else value for value in values]
    values = [value for value in values if isinstance(value, Iterable)]
    if _is_list(wanted):
        return [([inner for value in values for inner in value], wanted.value_type)]
    if arrow().types.is_map(wanted):
        pairs = [pair for value in values for pair in (value.items() if isinstance(value, Mapping) else value)]
        return _parts_of_list(pairs, arrow().struct([wanted.key_field, wanted.item_field]))
    names = [field.name for field in wanted]
    rows = [dict(zip(names, value, strict=False)) if isinstance(value, tuple) else dict(value) for value in values]
    for row in rows:
        if row.keys() - names:
            raise _other_fields(row, wanted)
    return [([row.get(field.name) for row in rows], field.type) for field in wanted]


def _parts_of_array(array: Any, wanted: Any) -> list[tuple[Any, Any]]:
    """The values one level down, each array with its type."""
    types = arrow().types
    if types.is_map(array.type) and types.is_map(wanted):
        return [(array.keys, wanted.key_type), (array.items, wanted.item_type)]
    if _is_list(wanted):
        return [(array.values, wanted.value_type)] if hasattr(array, "values") else []
    if not types.is_struct(array.type):
        return []
    names = [field.name for field in array.type]
    if set(names) != {field.name for field in wanted}:
        raise _other_fields(names, wanted)
    return [(array.field(field.name), field.type) for field in wanted]
