"""Splits lines into CSV rows, and points out the files that `csv` would misread without a word."""

import csv
import functools
import importlib.util
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torchdata.datapipes._io.redaction import shown

_EXCEL_SEPARATOR_LINE = re.compile(r"sep=(.)\r?\n?")
_OTHER_SEPARATORS = ";\t|"
# The separator is judged from the start of the file: enough lines to see past a title.
_SAMPLE_LINES = 30
_SAMPLE_CHARACTERS = 1 << 20
_PLAIN_QUOTES = "If quotes in this file are ordinary characters, pass `quoting=csv.QUOTE_NONE`."


@functools.cache
def _own_csv() -> Any:
    """A second instance of the C module behind `csv`, so that lifting its field size limit affects no one else."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # Rows have a limit, which bounds their fields too. This is the largest value that every platform takes.
    module.field_size_limit(2**31 - 1)
    return module


def dialect_of(fmtparams: dict[str, Any]) -> Any:
    """The checked dialect. `csv` itself resolves it, since it holds the names that users have registered."""
    return csv.reader([], **fmtparams).dialect


def _evenness(lines: list[str], separator: str) -> float:
    """The largest share of `lines` that `separator` splits into one same number of fields, two or more."""
    counts = Counter(line.count(separator) for line in lines if separator in line)
    return max(counts.values(), default=0) / len(lines)


def _other_separator(sample: list[str]) -> str | None:
    """A separator that fits these lines at least as well as the comma does."""
    unquoted = re.sub(r'"[^"]*("|\Z)', "_", "\n".join(line[:_SAMPLE_CHARACTERS] for line in sample))
    lines = [line for line in unquoted.split("\n") if line.strip(" \r")]
    if not lines:
        return None
    best = max(_OTHER_SEPARATORS, key=lambda separator: (_evenness(lines, separator), unquoted.count(separator)))
    other, comma = _evenness(lines, best), _evenness(lines, ",")
    # A tie may be decimal commas in a semicolon file. With bars, it is usually a list in a field.
    fits = other >= 0.5 and (other > comma if best == "|" else other >= comma)
    if fits or (best in lines[0] and "," not in lines[0]):
        return best
    return None


def _watching_separator(path: object, lines: Iterator[str]) -> Iterator[str]:
    """The first of `lines`. It reads ahead only once a line holds another separator, so most pipes never wait."""
    sample: list[str] = []
    size = passed = 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if passed == len(sample) - 1 and not any(separator in line for separator in _OTHER_SEPARATORS):
            passed += 1
            yield line
        if len(sample) == _SAMPLE_LINES or size > _SAMPLE_CHARACTERS:
            break
    if passed < len(sample) and (separator := _other_separator(sample)):
        warnings.warn(
            f"{shown(path)} is being split at commas, but it looks separated by {separator!r}. "
            f"Pass `delimiter={separator!r}`, or `delimiter=','` if commas are right.",
            stacklevel=1,
        )
    yield from sample[passed:]


def _holds_rows(field: str, delimiter: str, width: int) -> bool:
    """Whether the lines of a quoted field look like rows of a table with `width` columns."""
    first, *inner, last = re.split(r"\r\n?|\n", field)
    inner = [line for line in inner if line.strip()]
    needed = max(width - 1, 1)
    if delimiter not in ",; ":
        return all(line.count(delimiter) >= needed for line in inner or [first + last])
    # Prose has commas too, but with a space or the end of the line after them.
    tight = re.compile(re.escape(delimiter) + r"\S")
    return bool(inner) and all(line.count(delimiter) >= needed and tight.search(line) for line in inner)


class _Rows:
    """The rows of one file. They are parsed strictly, and a row that fails is parsed again as `csv` does by default."""

    def __init__(self, path: object, lines: Iterator[str], fmtparams: dict[str, Any], skipped: int, limit: int) -> None:
        self._path, self._fmtparams, self._limit = path, fmtparams, limit
        self._dialect = dialect_of(fmtparams)
        # Given either way, `strict` says that the user has thought about quotes.
        self._checks_quotes = "strict" not in fmtparams and not self._dialect.strict
        self._lines = self._remembering(lines)
        self._lines_before = skipped
        # The lines of the row that is being parsed.
        self._row_lines: list[str] = []
        self._ran_out = False
        self._warned: set[str] = set()

    def _remembering(self, lines: Iterator[str]) -> Iterator[str]:
        row_lines, size = self._row_lines, 0
        for line in lines:
            size = size + len(line) if row_lines else len(line)
            if size > self._limit:
                raise self._error(
                    f"the row is longer than the limit of {self._limit} characters. If the file really has such rows, "
                    "pass a higher `max_line_length`"
                )
            row_lines.append(line)
            yield line
        self._ran_out = True

    def _place(self) -> str:
        return f"{shown(self._path)}, line {self._lines_before + 1}"

    def _error(self, problem: object) -> csv.Error:
        advice = f"Check that the file is whole and `delimiter` is right. {_PLAIN_QUOTES}"
        return csv.Error(f"{self._place()}: {problem}. {advice}")

    def _warn_once(self, problem: str, advice: str) -> None:
        if advice not in self._warned:
            self._warned.add(advice)
            warnings.warn(f"{self._place()}: {problem}. {advice}", stacklevel=1)

    def _swallows_rows(self, row: list[Any], width: int) -> bool:
        fields = (field for field in row if isinstance(field, str) and ("\n" in field or "\r" in field))
        return any(_holds_rows(field, self._dialect.delimiter, min(width, len(row))) for field in fields)

    def _misquoted_row(self, width: int) -> list[Any]:
        """The row that the strict parser has refused."""
        row: list[Any] = next(_own_csv().reader(chain(self._row_lines[:], self._lines), self._dialect))
        # The reader looks past the last line of a row only from inside a field.
        if self._ran_out:
            raise self._error("a quote in this row is never closed")
        count = len(self._row_lines)
        if count > 1 and self._swallows_rows(row, width or len(row)):
            raise self._error(f"a stray quote joins this line and the next {count - 1} into one row")
        if count > 1:
            advice = f"{_PLAIN_QUOTES} If the row is right, pass `strict=False`."
            self._warn_once(f"{count} lines are one row, and a quote in it closes in the middle of a field", advice)
        else:
            advice = f"{_PLAIN_QUOTES} To drop them, pass `strict=False`."
            self._warn_once("a quote closes in the middle of a field, so the field loses its quotes", advice)
        return row

    def _check_spaced_quotes(self, row: list[Any]) -> None:
        opening = " " + self._dialect.quotechar
        if any(isinstance(field, str) and field.startswith(opening) for field in row):
            self._warn_once(
                "a quote comes after a space, so it does not protect the field",
                "Pass `skipinitialspace=True`, or `skipinitialspace=False` to keep spaces and quotes.",
            )

    def __iter__(self) -> Iterator[list[Any]]:
        own, dialect, row_lines = _own_csv(), self._dialect, self._row_lines
        checks_quotes = self._checks_quotes and dialect.quoting != csv.QUOTE_NONE
        checks_spaces = checks_quotes and not dialect.skipinitialspace and "skipinitialspace" not in self._fmtparams
        spaced_quote = f"{dialect.delimiter} {dialect.quotechar}"
        reader = own.reader(self._lines, dialect, strict=checks_quotes or dialect.strict)
        width = 0
        try:
            while True:
                try:
                    for row in reader:
                        if len(row_lines) > 1 and checks_quotes and self._swallows_rows(row, width or len(row)):
                            self._warn_once(
                                f"quotes join this line and the next {len(row_lines) - 1} into one row, though they "
                                "look like rows of their own",
                                f"{_PLAIN_QUOTES} If the row is right, pass `strict=True`.",
                            )
                        if checks_spaces and spaced_quote in row_lines[0]:
                            self._check_spaced_quotes(row)
                        self._lines_before += len(row_lines)
                        row_lines.clear()
                        width = len(row) or width
                        yield row
                    return
                except own.Error:
                    if not checks_quotes:
                        raise
                row = self._misquoted_row(width)
                self._lines_before += len(row_lines)
                row_lines.clear()
                yield row
        except own.Error as error:
            raise self._error(error) from None
        except ValueError as error:
            # With QUOTE_NONNUMERIC. Other errors come from reading the lines, and name the file already.
            if not str(error).startswith("could not convert"):
                raise
            raise ValueError(f"{self._place()}: {error}") from error


def read_rows(
    path: object, lines: Iterator[Any], fmtparams: dict[str, Any], skipped: int, limit: int
) -> Iterator[list[Any]]:
    """The rows in `lines`, which begin after `skipped` lines of the file. A row may have `limit` characters."""
    first = next(lines, None)
    if first is None:
        return iter(())
    if isinstance(first, bytes):
        raise csv.Error(f"{shown(path)} is open as bytes, and CSV is parsed as text. Leave `decode=True`.")
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(first):
        fmtparams = {"delimiter": declared[1], **fmtparams}
        skipped += 1
    else:
        lines = chain([first], lines)
        if "delimiter" not in fmtparams and dialect_of(fmtparams).delimiter == ",":
            lines = chain(_watching_separator(path, lines), lines)
    return iter(_Rows(path, lines, fmtparams, skipped, limit))
