"""JSON and JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import is_text
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.records.text import BOM, LineStage, naming_encoding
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


@functional_datapipe("parse_json_files")
class JsonParser(LineStage):
    r"""Yields `(path, value)` for each `(path, stream)` of JSON, or for each line of JSON Lines, and closes the stream.

    >>> import io
    >>> list(IterableWrapper([("a.json", io.BytesIO(b'{"size": [3, 4]}'))]).parse_json_files())
    [('a.json', {'size': [3, 4]})]
    >>> files = IterableWrapper([("a.jsonl", io.BytesIO(b'{"id": 1}\n{"id": 2}\n\n'))])
    >>> list(files.parse_json_files(lines=True, return_path=False))
    [{'id': 1}, {'id': 2}]

    With `lines=True`, blank lines are skipped, and a line over `max_line_length` characters (2**28 by default) is an
    error. `kwargs` go to `json.loads`. `encoding` is that of the file.
    """

    lines = False
    return_path = True

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        lines: bool = False,
        return_path: bool = True,
        max_line_length: int | None = None,
        encoding: str = "utf-8",
        **kwargs: Any,
    ) -> None:
        if max_line_length is not None and not lines:
            raise ValueError("JsonParser's `max_line_length` needs `lines=True`: otherwise it reads each file whole.")
        super().__init__(source_datapipe, 0, True, encoding, "strict", return_path, max_line_length)
        self.lines = lines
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
        with closing(stream), naming_encoding(path):
            if is_text(stream) or self.encoding != "utf-8":
                return self._loads(path, self._opened(path, stream).read().removeprefix(BOM))
            data = stream.read()
            try:
                return self._loads(path, data)
            except ValueError:
                self._refuse_other_format(path, data)
                raise

    def _by_line(self, path: str, stream: Any) -> Iterator[Any]:
        with self._lines(path, stream) as lines:
            for number, line in enumerate(lines, 1):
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
