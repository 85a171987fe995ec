"""CSV files as rows or as dicts."""

import csv
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.records.csv_rows import dialect_of, read_rows
from torchdata.datapipes.iter.records.line_stage import LineStage


class _CSVStage(LineStage):
    # Entries of `fmtparams` that are for `_records`, not for the dialect.
    _record_options: tuple[str, ...] = ()

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "ignore",
        return_path: bool = False,
        max_line_length: int | None = None,
        **fmtparams: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, decode, encoding, errors, return_path, max_line_length)
        self.fmtparams = fmtparams
        dialect_of(self._format())

    def _limit(self) -> int:
        # A program that has raised the limit of `csv` expects longer fields.
        return self.max_line_length or min(max(super()._limit(), csv.field_size_limit()), sys.maxsize - 1)

    def _format(self) -> dict[str, Any]:
        return {name: value for name, value in self.fmtparams.items() if name not in self._record_options}

    def _records(self, path: str, rows: Iterator[list[Any]]) -> Iterator[Any]:
        raise NotImplementedError

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for path, stream in open_streams(self, items, or_lines=True):
            with self._lines(path, stream, any_end=True, is_parsed=True, error=csv.Error) as lines:
                rows = read_rows(path, lines, self._format(), self.skip_lines, self._limit())
                for record in self._records(path, rows):
                    yield (path, record) if self.return_path else record


@functional_datapipe("parse_csv")
class CSVParser(_CSVStage):
    r"""Yields the rows of each `(path, stream)` as lists of strings, and closes the stream.

    >>> import io
    >>> files = IterableWrapper([("a.csv", io.BytesIO(b'id;text\r\n1;"two\nlines"\r\n'))])
    >>> list(files.parse_csv(skip_lines=1, delimiter=";"))
    [['1', 'two\nlines']]

    `fmtparams` are those of `csv.reader`; `decode`, `encoding` and `errors` are as for `LineReader`. An empty line
    gives `[]`. Stray quotes are an error or a warning, unless `strict` is passed. A row over `max_line_length`
    characters (2**28 by default) is an error.
    """

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "ignore",
        return_path: bool = False,
        as_tuple: bool = False,
        max_line_length: int | None = None,
        **fmtparams: Any,
    ) -> None:
        super().__init__(
            source_datapipe,
            skip_lines=skip_lines,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            max_line_length=max_line_length,
            **fmtparams,
        )
        self.as_tuple = as_tuple

    def _records(self, path: str, rows: Iterator[list[Any]]) -> Iterator[Any]:
        return map(tuple, rows) if self.as_tuple else rows


def _warn_of_header(path: str, problem: str) -> None:
    advice = "If the header is not its first line, pass `skip_lines`. To name the columns yourself, pass `fieldnames`."
    warnings.warn(f"{shown(path)} {problem}. {advice}", stacklevel=1)


def _warn_of_spaced_names(path: str, names: list[Any]) -> None:
    if len(names) > 1 and all(str(name).startswith(" ") for name in names[1:]):
        warnings.warn(
            f"{shown(path)} has a space after each separator, so a column is named {names[1]!r}. "
            "Pass `skipinitialspace=True`, or `skipinitialspace=False` to keep the spaces.",
            stacklevel=1,
        )


@functional_datapipe("parse_csv_as_dict")
class CSVDictParser(_CSVStage):
    r"""Yields the rows of each `(path, stream)` as dicts, keyed by that file's header, and closes the stream.

    >>> import io
    >>> files = IterableWrapper([("a.csv", io.StringIO("id,label\n1,cat\n\n2\n"))])
    >>> list(files.parse_csv_as_dict())
    [{'id': '1', 'label': 'cat'}, {'id': '2', 'label': None}]

    `fmtparams` are those of `csv.DictReader`, with `fieldnames`, `restkey` and `restval`. The rest is as for
    `CSVParser`, except that empty lines are skipped.
    """

    _record_options = ("fieldnames", "restkey", "restval")

    def _records(self, path: str, rows: Iterator[list[Any]]) -> Iterator[Any]:
        names, restkey, restval = map(self.fmtparams.get, self._record_options)
        rows = filter(None, rows)
        names = list(next(rows, []) if names is None else names)
        width = len(names)
        last_column = {name: column for column, name in enumerate(names)}
        hidden = [column for column, name in enumerate(names) if last_column[name] != column]
        # Passing one of these options says that rows of other lengths are expected.
        watch_width = not self.fmtparams.keys() & {"fieldnames", "restkey"}
        watch_blanks = not self.fmtparams.keys() & {"fieldnames", "restval"}
        if not self.fmtparams.keys() & {"fieldnames", "skipinitialspace"}:
            _warn_of_spaced_names(path, names)
        for row in rows:
            if len(row) < width:
                if watch_blanks and len(row) == 1 and str(row[0]).isspace():
                    watch_blanks = False
                    advice = "Filter it out, and pass `restval=None` to say that short rows are expected."
                    warnings.warn(f"{shown(path)} has a line of spaces, which is read as a row. {advice}", stacklevel=1)
                row += [restval] * (width - len(row))
            record = dict(zip(names, row, strict=False))
            if len(row) > width:
                record[restkey] = row[width:]
                if watch_width and any(record[restkey]):
                    watch_width = False
                    _warn_of_header(
                        path, "has rows longer than its header; the rest is under the key None, or `restkey`"
                    )
            if hidden and (lost := [names[column] for column in hidden if row[column] not in ("", restval)]):
                hidden = []
                _warn_of_header(path, f"has several columns named {lost[0]!r}, and only the last is kept")
            yield record
