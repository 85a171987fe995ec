"""Reads streams as lines of bounded length."""

import codecs
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.formats import HEAD_BYTES, format_of
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, is_text, unwrapped
from torchdata.datapipes.utils.arguments import as_bound, at_least

BOM = "\ufeff"
MAX_LINE_LENGTH = 1 << 28
_PASS_ENCODING = "Pass the `encoding=` that it was saved in, such as 'cp1252' or 'utf-16'"


class _Raw(io.RawIOBase):
    """Anything that has `read`, as a file that `io` can buffer."""

    def __init__(self, stream: Any) -> None:
        # `read1` hands on what a pipe has delivered, without waiting for a full buffer.
        self._read = stream.read1 if isinstance(unwrapped(stream), io.BufferedReader) else stream.read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def naming_encoding(path: object) -> Iterator[None]:
    """Add the file and the remedy to an error in decoding it."""
    try:
        yield
    except UnicodeDecodeError as error:
        error.reason += f" in {shown(path)}. {_PASS_ENCODING}"
        raise


class LineStage(Stage[Any]):
    """The base of the pipes that read text files."""

    skip_lines = 0
    decode = True
    encoding = "utf-8"
    errors = "strict"
    max_line_length: int | None = None
    # As for `open`: "" ends a line at a lone CR too.
    _newline = ""
    # The kinds of file that `format_of` knows and this pipe can read.
    _formats: tuple[str, ...] = ("empty",)
    _error: type[Exception] = ValueError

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
        name = type(self).__name__
        self.source_datapipe = source_datapipe
        self.skip_lines = at_least(0, name, "skip_lines", skip_lines)
        self.decode = decode
        self.encoding = codecs.lookup(encoding or "utf-8").name
        self.errors = errors or "strict"
        codecs.lookup_error(self.errors)
        self.return_path = return_path
        self.max_line_length = None if max_line_length is None else as_bound(name, "max_line_length", max_line_length)

    def _limit(self) -> int:
        return self.max_line_length or MAX_LINE_LENGTH

    def _refuse_other_format(self, path: object, head: bytes) -> None:
        if (found := format_of(head)) and found.name not in self._formats:
            raise self._error(f"{shown(path)} is {found.what}. {found.remedy}")

    def _opened(self, path: object, stream: Any) -> Any:
        """`stream` as a text file, or as a binary one if it is not to be decoded."""
        if is_text(stream):
            file = unwrapped(stream)
            if isinstance(file, io.TextIOWrapper):
                # It keeps the encoding that it was opened with, unless this pipe was given another.
                if self.encoding != "utf-8" or self.errors != "strict":
                    file.reconfigure(encoding=None if self.encoding == "utf-8" else self.encoding, errors=self.errors)
                if hasattr(file.buffer, "peek"):
                    self._refuse_other_format(path, file.buffer.peek(HEAD_BYTES))
            return file
        file = io.BufferedReader(_Raw(stream), CHUNK_BYTES)
        self._refuse_other_format(path, file.peek(HEAD_BYTES))
        if self.decode:
            return io.TextIOWrapper(file, self.encoding, self.errors, self._newline)
        if not self.encoding.startswith("utf-8"):
            raise self._error(f"{shown(path)} is open as bytes, so `encoding` needs `decode=True`.")
        return file

    def _all_lines(self, path: object, stream: Any) -> Iterator[Any]:
        limit = self._limit()
        lines = self._opened(path, stream) if hasattr(stream, "read") else stream
        if isinstance(lines, io.IOBase):
            end = "" if isinstance(lines, io.TextIOBase) else b""
            lines = iter(partial(lines.readline, min(limit + 1, sys.maxsize)), end)
        elif self.decode:
            lines = (line.decode(self.encoding, self.errors) if isinstance(line, bytes) else line for line in lines)
        for number, line in enumerate(lines, 1):
            if len(line) > limit:
                raise self._error(
                    f"{shown(path)}, line {number}: the line is longer than the limit of {limit} characters. "
                    "If the file really has such lines, pass a higher `max_line_length`."
                )
            if number == 1:
                mark, nul = (BOM, "\0") if isinstance(line, str) else (codecs.BOM_UTF8, b"\0")
                # UTF-16 and UTF-32 often pass for UTF-8.
                if nul in line:
                    raise self._error(f"{shown(path)} has a NUL in its first line. {_PASS_ENCODING}, and decode it.")
                if line == mark:
                    continue
                line = line.removeprefix(mark)
            yield line

    @contextmanager
    def _lines(self, path: object, stream: Any) -> Iterator[Iterator[Any]]:
        """The lines after the skipped ones, with their ends. The stream is closed with the block."""
        try:
            with naming_encoding(path):
                yield islice(self._all_lines(path, stream), self.skip_lines, None)
        finally:
            if hasattr(stream, "close"):
                stream.close()
