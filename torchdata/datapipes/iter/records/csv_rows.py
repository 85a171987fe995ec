"""Splits lines into CSV rows, without touching the process-wide settings of `csv`."""

import csv
import functools
import importlib.util
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torchdata.datapipes._io.redaction import shown

# Bounds the memory that a stray quote in a huge file can take.
MAX_FIELD_CHARACTERS = 1 << 28
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=(.)\r?\n?")


@functools.cache
def _own_csv() -> Any:
    """A second instance of the C module behind `csv`. Each instance has its own field size limit."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def dialect_of(fmtparams: dict[str, Any]) -> Any:
    """The checked dialect. `csv` itself resolves it, since it holds the names that users have registered."""
    return csv.reader([], **fmtparams).dialect


def _warn_of_other_separator(path: object, line: str) -> None:
    unquoted = re.sub(r'"[^"]*("|$)', "", line)
    separator = max(";\t|", key=unquoted.count)
    if separator in unquoted and "," not in unquoted:
        warnings.warn(
            f"{shown(path)} is being split at commas, but its first line looks separated by {separator!r}. "
            f"Pass `delimiter={separator!r}`, or `delimiter=','` if commas are right.",
            stacklevel=1,
        )


def read_rows(path: object, lines: Iterator[Any], fmtparams: dict[str, Any], skipped: int) -> Iterator[list[Any]]:
    """The rows in `lines`, which begin after `skipped` lines of the file."""
    first = next(lines, None)
    if first is None:
        return
    if isinstance(first, bytes):
        raise csv.Error(f"{shown(path)} is open as bytes, and CSV is parsed as text. Leave `decode=True`.")
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(first):
        fmtparams = {"delimiter": declared[1], **fmtparams}
        skipped += 1
    else:
        if not fmtparams.keys() & {"delimiter", "dialect"}:
            _warn_of_other_separator(path, first)
        lines = chain([first], lines)

    ran_out = False

    def note_the_end() -> None:
        nonlocal ran_out
        ran_out = True

    own = _own_csv()
    own.field_size_limit(max(MAX_FIELD_CHARACTERS, csv.field_size_limit()))
    reader = own.reader(chain(lines, iter(note_the_end, None)), dialect_of(fmtparams))
    rows_end_at = 0
    try:
        for row in reader:
            # The reader looks past the last line of a row only from inside a field.
            if ran_out and "strict" not in fmtparams:
                raise own.Error("a quote in this row is never closed")
            rows_end_at = reader.line_num
            yield row
    except own.Error as error:
        raise csv.Error(
            f"{shown(path)}, line {skipped + rows_end_at + 1}: {error}. Check that the file is whole and `delimiter` "
            "is right. If quotes in it are ordinary characters, pass `quoting=csv.QUOTE_NONE`."
        ) from None
    except ValueError as error:
        # With QUOTE_NONNUMERIC. Subclasses come from reading the lines, and name the file already.
        if type(error) is not ValueError:
            raise
        raise ValueError(f"{shown(path)}, line {skipped + rows_end_at + 1}: {error}") from error
