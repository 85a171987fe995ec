"""JSON and JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.encodings import BOM, SAMPLE_BYTES, other_format
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.records.line_stage import checked_line_length
from torchdata.datapipes.iter.records.text import MAX_LINE_LENGTH, TextFile, decoded_as_opened, peek_at_text
from torchdata.datapipes.utils.lengths import input_length, no_length

# JSON's own white space, the marks of files that were joined, and what RFC 7464 and DOS put between and after values.
_AROUND_A_LINE = f" \t\r\n{BOM}\x1e\x1a"


def _advice(error: json.JSONDecodeError, *, in_line: bool) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not before and not after:
        return " (the file is empty)"
    if after[:1] in ("/", "#", "`"):
        return " (JSON allows no comments or Markdown fences)"
    if (after[:1] in ("]", "}") and before.endswith(",")) or after == ",":
        return " (JSON allows no trailing comma)"
    if after[:1] == "'":
        return " (JSON needs double quotes: write the file with `json.dump`, not `str`)"
    if in_line and not after:
        return " (the value does not end on its line: the file is cut short, or needs `lines=False`)"
    if error.msg == "Extra data" and not in_line:
        return " (for one value per line, use `parse_json_files(lines=True, return_path=False)`)"
    return ""


def _refuse_other_format(path: str, head: bytes) -> None:
    if found := other_format(head):
        raise json.JSONDecodeError(f"{shown(path)} is {found.what}. {found.remedy} No JSON value", "", 0) from None


@functional_datapipe("parse_json_files")
class JsonParser(Stage[Any]):
    r"""Yields `(path, value)` for each `(path, stream)` of JSON, or for each line of JSON Lines, and closes the stream.

    >>> import io
    >>> list(IterableWrapper([("a.json", io.BytesIO(b'{"size": [3, 4]}'))]).parse_json_files())
    [('a.json', {'size': [3, 4]})]
    >>> files = IterableWrapper([("a.jsonl", io.BytesIO(b'{"id": 1}\n{"id": 2}\n\n'))])
    >>> list(files.parse_json_files(lines=True, return_path=False))
    [{'id': 1}, {'id': 2}]

    With `lines=True`, blank lines are skipped, and a line over `max_line_length` characters (2**28 by default) is an
    error. `kwargs` go to `json.loads`. A binary stream may be UTF-8, or UTF-16 or UTF-32 with a byte-order mark.
    """

    lines = False
    return_path = True
    max_line_length: int | None = None

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        lines: bool = False,
        return_path: bool = True,
        max_line_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.lines = lines
        self.return_path = return_path
        self.max_line_length = checked_line_length(self, max_line_length)
        self.kwargs = kwargs

    def declare_traits(self) -> Traits:
        return Traits() if self.lines else Traits(count=same_count, drops=False, holds=False)

    def _loads(self, path: str, text: str | bytes, line: int | None = None) -> Any:
        try:
            return json.loads(text, **self.kwargs)
        except json.JSONDecodeError as error:
            message = f"{error.msg.removesuffix(' at')} in {shown(path)}{_advice(error, in_line=line is not None)}"
            named = json.JSONDecodeError(message, error.doc, error.pos)
            if line is not None:
                named.lineno, named.args = line, (f"{message}: line {line} column {error.colno}",)
            raise named from None
        except RecursionError:
            raise RecursionError(f"{shown(path)} is nested more deeply than `json` can parse") from None

    def _whole(self, path: str, stream: Any) -> Any:
        with closing(stream), decoded_as_opened(path):
            head = peek_at_text(stream)
            try:
                data = stream.read()
                if head is None:
                    head = data[:SAMPLE_BYTES] if isinstance(data, bytes) else b""
                return self._loads(path, data.removeprefix(BOM) if isinstance(data, str) else data)
            except (json.JSONDecodeError, UnicodeDecodeError):
                _refuse_other_format(path, head or b"")
                raise

    def _by_line(self, path: str, stream: Any) -> Iterator[Any]:
        file = TextFile(
            path=path, max_line_length=self.max_line_length or MAX_LINE_LENGTH, is_parsed=True, takes_encoding=False
        )
        with closing(stream):
            for number, line in enumerate(file.lines(stream), 1):
                if text := line.strip(_AROUND_A_LINE):
                    yield self._loads(path, text, number)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for path, stream in open_streams(self, items):
            for value in self._by_line(path, stream) if self.lines else [self._whole(path, stream)]:
                yield (path, value) if self.return_path else value

    def __len__(self) -> int:
        if self.lines:
            raise no_length(self)
        return input_length(self, self.source_datapipe)
