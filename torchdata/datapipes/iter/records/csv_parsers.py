"""CSV files as rows or as dicts."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes.iter.records.csv_rows import Row, dialect_of, error_at, read_rows
from torchdata.datapipes.iter.records.text import LineStage

_FIND_HEADER = "If the header is not the first line, pass `skip_lines`. To name the columns, pass `fieldnames`."


class _CSVStage(LineStage):
    _error = csv.Error
    # Entries of `fmtparams` that are for `_records`, not for the dialect.
    _record_options: tuple[str, ...] = ()

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        max_line_length: int | None = None,
        **fmtparams: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, decode, encoding, errors, return_path, max_line_length)
        self.fmtparams = fmtparams
        dialect_of(self._format())

    def _limit(self) -> int:
        # A program that has raised the limit of `csv` expects longer fields.
        return self.max_line_length or max(super()._limit(), csv.field_size_limit())

    def _format(self) -> dict[str, Any]:
        return {name: value for name, value in self.fmtparams.items() if name not in self._record_options}

    def _records(self, path: str, rows: Iterator[Row]) -> Iterator[Any]:
        raise NotImplementedError

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for path, stream in open_streams(self, items, or_lines=True):
            with self._lines(path, stream) as lines:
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

    `fmtparams` are those of `csv.reader`; the other arguments are as for `LineReader`. Empty rows are skipped. Stray
    quotes, another separator or a title are a `csv.Error` that names the argument to pass. With `strict` given,
    True or False, the rows are exactly those of `csv.reader`.
    """

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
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

    def _records(self, path: str, rows: Iterator[Row]) -> Iterator[Any]:
        return (tuple(fields) if self.as_tuple else fields for fields, _, _ in rows)


@functional_datapipe("parse_csv_as_dict")
class CSVDictParser(_CSVStage):
    r"""Yields the rows of each `(path, stream)` as dicts, keyed by that file's header, and closes the stream.

    >>> import io
    >>> files = IterableWrapper([("a.csv", io.StringIO("id,label\n1,cat\n\n2\n"))])
    >>> list(files.parse_csv_as_dict())
    [{'id': '1', 'label': 'cat'}, {'id': '2', 'label': None}]

    `fmtparams` are those of `csv.DictReader`. A repeated name is a `csv.Error`. Under the file's own header, so is a
    longer row without `restkey`, and a shorter first row without `restval`. The rest is as for `CSVParser`.
    """

    _record_options = ("fieldnames", "restkey", "restval")

    def _records(self, path: str, rows: Iterator[Row]) -> Iterator[Any]:
        names, restkey, restval = map(self.fmtparams.get, self._record_options)
        keeps_rest = names is not None or "restkey" in self.fmtparams
        may_be_short = names is not None or "restval" in self.fmtparams
        rows, number = (row for row in rows if row[0]), self.skip_lines + 1
        may_be_two_rows = False
        if names is None:
            names, number, _ = next(rows, ([], number, []))
            if "strict" not in self.fmtparams:
                names = [name.strip() if isinstance(name, str) else name for name in names]
                # Spreadsheets add separators for columns that are no longer used.
                while names and names[-1] == "":
                    names.pop()
                # A cell that spans columns leaves a gap. The first column often has no name, as an index.
                may_be_two_rows = "" in names[1:]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise error_at(path, number, f"several columns are named {repeated[0]!r}. {_FIND_HEADER}")
        width = len(names)
        for fields, number, _ in rows:
            record = dict(zip(names, fields, strict=False))
            if may_be_two_rows and record.get(""):
                raise error_at(path, number, f"the first row has a value in a column that has no name. {_FIND_HEADER}")
            if len(fields) < width:
                if not may_be_short:
                    problem = f"the first row has {len(fields)} values for {width} columns. {_FIND_HEADER}"
                    raise error_at(path, number, f"{problem} To fill short rows, pass `restval`.")
                record.update(dict.fromkeys(names[len(fields) :], restval))
            elif len(fields) > width:
                if keeps_rest:
                    record[restkey] = fields[width:]
                elif any(field != "" for field in fields[width:]):
                    problem = f"the row has {len(fields)} values for {width} columns. {_FIND_HEADER}"
                    raise error_at(path, number, f"{problem} To keep the extra values, pass `restkey`.")
            # A row that fits has shown that the header is no title.
            may_be_short, may_be_two_rows = True, False
            yield record
