"""Lines and paragraphs."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import is_pair, open_streams, type_names
from torchdata.datapipes.iter.records.text import LineStage
from torchdata.datapipes.utils.arguments import check_callable


@functional_datapipe("readlines")
class LineReader(LineStage):
    r"""Yields `(path, line)` for each line of each `(path, stream)`, and closes the stream.

    >>> import io
    >>> files = IterableWrapper([("a.txt", io.BytesIO(b"title\r\none\r\ntwo"))])
    >>> list(files.readlines(skip_lines=1, decode=True))
    [('a.txt', 'one'), ('a.txt', 'two')]

    A binary stream gives bytes unless `decode` is set. `encoding` and `errors` are as for `open`, and a byte-order
    mark is dropped. A line over `max_line_length` characters (2**28 by default) is a ValueError, and so is a file
    that is not text.
    """

    # A stray CR must not split a line, or the lines of parallel files would no longer match.
    _newline = "\n"
    _formats = ("empty", "html")

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
        max_line_length: int | None = None,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, decode, encoding, errors, return_path, max_line_length)
        self.strip_newline = strip_newline

    def _all_lines(self, path: object, stream: Any) -> Iterator[Any]:
        lines = super()._all_lines(path, stream)
        first = next(lines, None)
        if first is None:
            return lines
        # A file without any LF may end its lines with CR, as old Mac programs do.
        if isinstance(first, str):
            return chain(io.StringIO(first, newline="") if "\r" in first and "\n" not in first else [first], lines)
        return chain(first.splitlines(keepends=True) if b"\r" in first and b"\n" not in first else [first], lines)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        strip_newline, return_path = self.strip_newline, self.return_path
        for path, stream in open_streams(self, items, or_lines=True):
            with self._lines(path, stream) as lines:
                for line in lines:
                    if strip_newline:
                        line = line.strip("\r\n" if isinstance(line, str) else b"\r\n")
                    yield (path, line) if return_path else line


def _join_lines(lines: list[Any]) -> Any:
    return (b"\n" if isinstance(lines[0], bytes) else "\n").join(lines)


@functional_datapipe("lines_to_paragraphs")
class ParagraphAggregator(Stage[tuple[str, Any]]):
    r"""Joins runs of `(path, line)` into `(path, paragraph)`. A blank line or another path ends a paragraph.

    >>> lines = IterableWrapper([("a", "one"), ("a", "two"), ("a", ""), ("a", "three"), ("b", "four")])
    >>> list(lines.lines_to_paragraphs())
    [('a', 'one\ntwo'), ('a', 'three'), ('b', 'four')]

    `joiner` turns the list of lines into the paragraph.
    """

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]], joiner: Callable[..., Any] = _join_lines) -> None:
        check_callable("ParagraphAggregator", "joiner", joiner)
        self.source_datapipe = source_datapipe
        self.joiner = joiner

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        current: Any = None
        lines: list[Any] = []
        for item in items:
            if not is_pair(item):
                raise TypeError(
                    f"ParagraphAggregator takes (path, line) pairs, but got {type_names(item)}. "
                    "Use `readlines(return_path=True)`."
                )
            path, line = item
            is_blank = not line or (isinstance(line, (str, bytes)) and line.isspace())
            if lines and (is_blank or path != current):
                yield current, self.joiner(lines)
                lines = []
            current = path
            if not is_blank:
                lines.append(line)
        if lines:
            yield current, self.joiner(lines)
