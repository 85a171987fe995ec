"""What the iterable and the map-style `unzip` share."""

from collections.abc import Iterable
from typing import Any


def kept_columns(sequence_length: int, columns_to_skip: Iterable[int] | None) -> list[int]:
    skipped = set() if columns_to_skip is None else set(columns_to_skip)
    if columns := [column for column in range(sequence_length) if column not in skipped]:
        return columns
    raise RuntimeError(
        f"All instances are being filtered out: unzip has no column left with `sequence_length={sequence_length}` "
        f"and `columns_to_skip={columns_to_skip}`."
    )


def column_of(item: Any, column: int) -> Any:
    try:
        return item[column]
    except IndexError as error:
        # An IndexError from a map-style pipe would pass for the end of the data.
        raise ValueError(f"unzip got an item without a column {column}. Check `sequence_length`.") from error
