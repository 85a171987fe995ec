"""The base of the pipes that read files line by line."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torchdata.datapipes._base import Stage
from torchdata.datapipes.iter.records.text import read_lines
from torchdata.datapipes.utils.arguments import at_least


class LineStage(Stage[Any]):
    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        skip_lines: int,
        decode: bool,
        encoding: str,
        errors: str,
        return_path: bool,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.skip_lines = at_least(0, type(self).__name__, "skip_lines", skip_lines)
        self.decode = decode
        # Text streams use neither, so callers may pass None.
        self.encoding = encoding or "utf-8"
        self.errors = errors or "strict"
        self.return_path = return_path
        if decode:
            codecs.lookup(self.encoding)
            codecs.lookup_error(self.errors)

    @contextmanager
    def _lines(self, path: object, stream: Any, newline: str) -> Iterator[Iterator[Any]]:
        """The lines after the skipped ones. The stream is closed with the block."""
        try:
            options: dict[str, Any] = {"decode": self.decode, "encoding": self.encoding, "errors": self.errors}
            yield islice(read_lines(path, stream, newline=newline, **options), self.skip_lines, None)
        finally:
            if hasattr(stream, "close"):
                stream.close()
