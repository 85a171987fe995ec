"""Splits lines into CSV rows, and refuses the files that `csv` would misread without a word."""

import csv
import functools
import importlib.util
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torchdata.datapipes._io.redaction import shown

# A row's fields, the number of its first line, and its lines.
Row = tuple[list[Any], int, list[str]]

_EXCEL_SEPARATOR_LINE = re.compile(r"sep=(.)\r?\n?")
# How many rows are compared with a first row that may be a title or have another separator.
_FIRST_ROWS = 10
_PLAIN_QUOTES = "If quotes in this file are ordinary characters, pass `quoting=csv.QUOTE_NONE`."
_AS_IT_IS = "If the file is right as it is, pass `strict=True`."


def error_at(path: object, number: int, problem: str) -> csv.Error:
    return csv.Error(f"{shown(path)}, line {number}: {problem}")


def dialect_of(fmtparams: dict[str, Any]) -> Any:
    """The checked dialect. `csv` itself resolves it, since it holds the names that users have registered."""
    return csv.reader([], **{"strict": True, **fmtparams}).dialect


@functools.cache
def _own_csv() -> Any:
    """A second instance of the C module behind `csv`, so that lifting its field size limit affects no one else."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # Rows have a limit, which bounds their fields too. This is the largest value that every platform takes.
    module.field_size_limit(2**31 - 1)
    return module


def _parsed(path: object, lines: Iterator[str], dialect: Any, number: int, limit: int) -> Iterator[Row]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else len(line)
            if size > limit:
                problem = f"the row is longer than the limit of {limit} characters, which `max_line_length` sets."
                raise error_at(path, number, f"{problem} {_PLAIN_QUOTES}")
            taken.append(line)
            yield line

    try:
        for fields in _own_csv().reader(remembered(), dialect):
            yield fields, number, taken
            number, taken = number + len(taken), []
    except _own_csv().Error as error:
        advice = f"Check that the file is whole and `delimiter` is right. {_PLAIN_QUOTES}"
        raise error_at(path, number, f"{error}. {advice}") from None
    except ValueError as error:
        # With QUOTE_NONNUMERIC. Other errors come from reading the lines, and name the file already.
        if not str(error).startswith("could not convert"):
            raise
        raise ValueError(f"{shown(path)}, line {number}: {error}") from error


def _checked(path: object, rows: Iterator[Row], dialect: Any, checks_spaces: bool) -> Iterator[Row]:
    """The rows that are not empty, up to one whose quotes are out of place."""
    blank, opening = dialect.delimiter + " \t\r\n", f" {dialect.quotechar}"
    spaced_quote = dialect.delimiter + opening if checks_spaces and dialect.quoting != csv.QUOTE_NONE else None
    # Prose has commas and semicolons too, but with a space after them.
    separator = re.compile(re.escape(dialect.delimiter) + ("(?! )" if dialect.delimiter in ",;" else ""))
    width = 0
    for row in rows:
        fields, number, lines = row
        if len(lines) > 1 and dialect.quoting != csv.QUOTE_NONE:
            widths = {len(separator.findall(line)) + 1 for line in lines if line.strip()}
            if widths == {width or len(fields)} != {1}:
                problem = f"quotes join this line and the next {len(lines) - 1}, each of which could be a row."
                raise error_at(path, number, f"{problem} {_PLAIN_QUOTES} {_AS_IT_IS}")
        if spaced_quote and spaced_quote in lines[0] and any(str(field).startswith(opening) for field in fields):
            raise error_at(path, number, "a quote comes after a space. Pass `skipinitialspace=True`, or False.")
        if lines[0].strip(blank):
            width = len(fields)
            yield row


def _other_separators(row: Row) -> set[str]:
    unquoted = re.sub(r'"[^"]*"', "", "".join(row[2]))
    # Between commas, a bar usually separates the entries of a list.
    return {separator for separator in (";\t" if "," in unquoted else ";\t|") if separator in unquoted}


def _is_one_value(row: Row) -> bool:
    return all(field == "" for field in row[0][1:])


def _checked_start(path: object, rows: Iterator[Row], fmtparams: dict[str, Any]) -> list[Row]:
    """The first rows. More than one is read only if it is in doubt, so that rows from a live stream do not wait."""
    start = list(islice(rows, 1))
    if not start:
        return start
    fields, number, _ = first = start[0]
    if _is_one_value(first) or _other_separators(first):
        start += islice(rows, _FIRST_ROWS - 1)
    for other in ";\t|" if "delimiter" not in fmtparams and dialect_of(fmtparams).delimiter == "," else "":
        has_it = [other in _other_separators(row) for row in start]
        if 2 * sum(has_it) > len(start) or (has_it[0] and len(fields) == 1):
            problem = f"the file has {other!r} between its values. Pass `delimiter={other!r}`, or `delimiter=','`."
            raise error_at(path, number, problem)
    if _is_one_value(first) and not all(map(_is_one_value, start)):
        problem = "this row has one value and a later one has more. If it is a title, pass `skip_lines`."
        raise error_at(path, number, f"{problem} {_AS_IT_IS}")
    if "skipinitialspace" not in fmtparams and {str(field)[:1] for field in fields[1:]} == {" "}:
        raise error_at(path, number, "a space follows each separator. Pass `skipinitialspace=True`, or False.")
    return start


def read_rows(path: object, lines: Iterator[Any], fmtparams: dict[str, Any], skipped: int, limit: int) -> Iterator[Row]:
    """The rows in `lines`, which begin after `skipped` lines of the file. A row may have `limit` characters."""
    first = next(lines, None)
    if first is None:
        return iter(())
    if isinstance(first, bytes):
        raise csv.Error(f"{shown(path)} is open as bytes, and CSV is parsed as text. Leave `decode=True`.")
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(first):
        fmtparams, skipped = {"delimiter": declared[1], **fmtparams}, skipped + 1
    else:
        lines = chain([first], lines)
    dialect = dialect_of(fmtparams)
    rows = _parsed(path, lines, dialect, skipped + 1, limit)
    if "strict" in fmtparams:
        return rows
    rows = _checked(path, rows, dialect, "skipinitialspace" not in fmtparams)
    start = _checked_start(path, rows, fmtparams)
    # Callers of torchdata 0.9 expect an empty row of a file that is only a line break.
    return chain(start, rows) if start or first.strip("\r\n") else iter([([], skipped + 1, [first])])
