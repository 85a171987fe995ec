"""Lines and paragraphs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import is_pair, open_streams, type_names
from torchdata.datapipes.iter.records.line_stage import LineStage
from torchdata.datapipes.utils.arguments import check_callable


@functional_datapipe("readlines")
class LineReader(LineStage):
    r"""Yields `(path, line)` for each line of each `(path, stream)`, and closes the stream.

    >>> import io
    >>> files = IterableWrapper([("a.txt", io.BytesIO(b"title\r\none\r\ntwo"))])
    >>> list(files.readlines(skip_lines=1, decode=True))
    [('a.txt', 'one'), ('a.txt', 'two')]

    A binary stream gives bytes unless `decode` is set; `encoding` and `errors` apply only then. A byte-order mark is
    dropped. When `errors="ignore"` drops bytes, a warning names the file. A line over `max_line_length` characters
    (2**28 by default) is a ValueError, and so is decoding a file that is not text.
    """

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "ignore",
        return_path: bool = True,
        max_line_length: int | None = None,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, decode, encoding, errors, return_path, max_line_length)
        self.strip_newline = strip_newline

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
    r"""Joins runs of `(path, line)` into `(path, paragraph)`. An empty line or another path ends a paragraph.

    >>> lines = IterableWrapper([("a", "one"), ("a", "two"), ("a", ""), ("a", "three"), ("b", "four")])
    >>> list(lines.lines_to_paragraphs())
    [('a', 'one\ntwo'), ('a', 'three'), ('b', 'four')]

    `joiner` turns the list of lines into the paragraph. A line of spaces, or one that still has its newline, is not
    empty.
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
            if lines and (not line or path != current):
                yield current, self.joiner(lines)
                lines = []
            current = path
            if line:
                lines.append(line)
        if lines:
            yield current, self.joiner(lines)
