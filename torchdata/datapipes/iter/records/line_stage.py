"""The base of the pipes that read files line by line."""

import codecs
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torchdata.datapipes._base import Stage
from torchdata.datapipes.iter.records.text import MAX_LINE_LENGTH, TextFile
from torchdata.datapipes.utils.arguments import as_bound, at_least


def checked_line_length(pipe: object, value: int | None) -> int | None:
    # One less than the largest size, because readers ask for one character more than the limit.
    return None if value is None else min(as_bound(type(pipe).__name__, "max_line_length", value), sys.maxsize - 1)


class LineStage(Stage[Any]):
    max_line_length: int | None = None

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        skip_lines: int,
        decode: bool,
        encoding: str,
        errors: str,
        return_path: bool,
        max_line_length: int | None,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.skip_lines = at_least(0, type(self).__name__, "skip_lines", skip_lines)
        self.decode = decode
        # Text streams use neither, so callers may pass None.
        self.encoding = encoding or "utf-8"
        self.errors = errors or "strict"
        self.return_path = return_path
        self.max_line_length = checked_line_length(self, max_line_length)
        if decode:
            codecs.lookup(self.encoding)
            codecs.lookup_error(self.errors)

    def _limit(self) -> int:
        return self.max_line_length or MAX_LINE_LENGTH

    @contextmanager
    def _lines(self, path: object, stream: Any, **options: Any) -> Iterator[Iterator[Any]]:
        """The lines after the skipped ones. The stream is closed with the block."""
        options |= {"decode": self.decode, "encoding": self.encoding, "errors": self.errors}
        try:
            lines = TextFile(path=path, max_line_length=self._limit(), **options).lines(stream)
            yield islice(lines, self.skip_lines, None)
        finally:
            if hasattr(stream, "close"):
                stream.close()
