"""What the iterable and the map-style `unzip` share."""

from collections.abc import Iterable


def kept_columns(sequence_length: int, columns_to_skip: Iterable[int] | None) -> list[int]:
    skipped = set() if columns_to_skip is None else set(columns_to_skip)
    if unknown := [column for column in skipped if column not in range(-sequence_length, sequence_length)]:
        raise ValueError(f"unzip's `columns_to_skip` has {unknown}, but `sequence_length` is {sequence_length}.")
    if columns := [column for column in range(sequence_length) if not skipped & {column, column - sequence_length}]:
        return columns
    raise RuntimeError(
        f"All instances are being filtered out: unzip has no column left with `sequence_length={sequence_length}` "
        f"and `columns_to_skip={columns_to_skip}`."
    )


def missing_column(column: int) -> str:
    return f"unzip got an item without a column {column}. Check `sequence_length`."
