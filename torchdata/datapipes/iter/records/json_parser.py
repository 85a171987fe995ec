"""JSON files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.records.text import BOM, decoded_as_opened
from torchdata.datapipes.utils.lengths import SameLength


def _advice(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if not error.doc.strip():
        return " (the file is empty)"
    if found in ("/", "#", "`"):
        return " (JSON allows no comments or Markdown fences)"
    if found in ("]", "}") and error.doc[: error.pos].rstrip().endswith(","):
        return " (JSON allows no trailing comma)"
    if error.msg == "Extra data":
        return " (for one value per line, use `readlines(return_path=False).map(json.loads)`)"
    return ""


@functional_datapipe("parse_json_files")
class JsonParser(SameLength[tuple[str, Any]]):
    """Yields `(path, value)` for each `(path, stream)` that holds one JSON value, and closes the stream.

    >>> import io
    >>> list(IterableWrapper([("a.json", io.BytesIO(b'{"size": [3, 4]}'))]).parse_json_files())
    [('a.json', {'size': [3, 4]})]

    `kwargs` go to `json.loads`. A binary stream may be UTF-8, -16 or -32, with or without a byte-order mark.
    """

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]], **kwargs: Any) -> None:
        self.source_datapipe = source_datapipe
        self.kwargs = kwargs

    def _parse(self, path: str, stream: Any) -> Any:
        with closing(stream), decoded_as_opened(path, stream):
            data = stream.read()
            try:
                return json.loads(data.removeprefix(BOM) if isinstance(data, str) else data, **self.kwargs)
            except json.JSONDecodeError as error:
                message = f"{error.msg.removesuffix(' at')} in {shown(path)}{_advice(error)}"
                raise json.JSONDecodeError(message, error.doc, error.pos) from None
            except RecursionError:
                raise RecursionError(f"{shown(path)} is nested more deeply than `json` can parse") from None

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for path, stream in open_streams(self, items):
            yield path, self._parse(path, stream)
