"""Turns text and binary streams into lines of bounded length, whichever way their files were saved."""

import codecs
import functools
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torchdata.datapipes._io.encodings import (
    BOM,
    SAMPLE_BYTES,
    is_wide,
    marked_encoding,
    other_format,
    unmarked_encoding,
)
from torchdata.datapipes._io.formats import HEAD_BYTES
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, is_text, unwrapped

MAX_LINE_LENGTH = 1 << 28
# A file that has CR but no LF in this many characters ends its lines with CR.
_LF_EXPECTED_WITHIN = 1 << 24
_CODECS_READERS = (codecs.StreamReader, codecs.StreamReaderWriter)
_REOPEN = "Open it with the encoding it was saved in, as in `open_files(encoding={!r})`."
_PASS_ENCODING = "Pass the `encoding` it was saved in, as in `encoding={!r}`."
_DATA_FILE = re.compile(r"(?i)\.(?:txt|csv|tsv|json|jsonl|ndjson)(?:\?|$)")


def _undecodable(error: UnicodeDecodeError, advice: str) -> UnicodeDecodeError:
    return UnicodeDecodeError(error.encoding, error.object, error.start, error.end, f"{error.reason} in {advice}")


def peek_at_text(stream: Any) -> bytes | None:
    """The first bytes under a text stream, if they can be seen. A byte-order mark among them sets its encoding."""
    file = unwrapped(stream)
    if isinstance(file, io.TextIOWrapper) and hasattr(file.buffer, "peek"):
        # Raised once some of the text has been read, when the start of the file is gone.
        with suppress(io.UnsupportedOperation):
            head: bytes = file.buffer.peek(SAMPLE_BYTES)
            file.reconfigure(encoding=marked_encoding(head, file.encoding) or file.encoding, errors=file.errors)
            return head
    return None


@contextmanager
def decoded_as_opened(path: object) -> Iterator[None]:
    """For reading a stream whose encoding was chosen when it was opened."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise _undecodable(error, f"{shown(path)}. {_REOPEN.format('cp1252')}") from None


def _chunks(stream: Any) -> Iterator[bytes]:
    """The bytes of `stream`. The first chunk is long enough to tell its format, or else holds its first line."""
    # `read1` hands on what a pipe has delivered, without waiting for a full chunk.
    read = stream.read1 if isinstance(unwrapped(stream), io.BufferedReader) else stream.read
    head = b""
    while len(head) < HEAD_BYTES and (len(head) < 4 or b"\n" not in head or b"\0" in head):
        if not (chunk := read(CHUNK_BYTES)):
            break
        head += chunk
    yield head
    while chunk := read(CHUNK_BYTES):
        yield chunk


def _decode(path: object, chunks: Iterator[bytes], encoding: str, errors: str, advice: str) -> Iterator[str]:
    # "ignore" starts out strict, so that the first loss is noticed.
    decoder = codecs.getincrementaldecoder(encoding)("strict" if errors == "ignore" else errors)
    offset = 0
    for chunk in chain(chunks, [b""]):
        offset += len(chunk)
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            place = f"{shown(path)}, at byte {offset - len(error.object) + error.start}"
            if errors != "ignore":
                raise _undecodable(error, f"{place}. {advice}") from None
            warnings.warn(
                f"Dropping bytes that are not {encoding} from {place}. {advice}", UnicodeWarning, stacklevel=1
            )
            decoder.setstate(state)
            decoder.errors = errors
            text = decoder.decode(chunk, final=not chunk)
        yield text


def _cr(like: Any) -> Any:
    return "\r" if isinstance(like, str) else b"\r"


def _keep_crlf_together(chunks: Iterable[Any]) -> Iterator[Any]:
    held = None
    for chunk in chunks:
        if held:
            chunk, held = held + chunk, None
        if chunk.endswith(_cr(chunk)):
            chunk, held = chunk[:-1], chunk[-1:]
        yield chunk
    if held:
        yield held


def _lines_of(text: Any, any_end: bool) -> list[Any]:
    if isinstance(text, str):
        return io.StringIO(text, newline="" if any_end else "\n").readlines()
    return text.splitlines(keepends=True) if any_end else io.BytesIO(text).readlines()


def _is_ended(line: Any, any_end: bool) -> bool:
    return line[-1:] in (("\n", "\r") if isinstance(line, str) else (b"\n", b"\r"))[: 1 + any_end]


def _without_mark(lines: Iterator[Any], mark: Any) -> Iterator[Any]:
    first = next(lines, mark).removeprefix(mark)
    return chain([first] if first else [], lines)


@dataclass(frozen=True, kw_only=True)
class TextFile:
    """How to read one file's lines."""

    path: object
    decode: bool = True
    encoding: str = "utf-8"
    errors: str = "strict"
    max_line_length: int = MAX_LINE_LENGTH
    # A lone CR always ends a line, and not only in a file without LF.
    any_end: bool = False
    # The lines will be parsed, so a web page or a Git LFS pointer is an error and not a warning.
    is_parsed: bool = False
    # Whether the pipe has an `encoding` argument for messages to point to.
    takes_encoding: bool = True
    # What is raised for a line that is too long, and for a file that is not text.
    error: type[Exception] = ValueError

    def lines(self, stream: Any) -> Iterator[Any]:
        """The lines with their ends, less a byte-order mark. They are bytes if `stream` is binary and not decoded."""
        if not hasattr(stream, "read"):
            return (
                line.decode(self.encoding, self.errors) if self.decode and isinstance(line, bytes) else line
                for line in stream
            )
        if is_text(stream):
            return _without_mark(self._native_lines(stream), BOM)
        rest = _chunks(stream)
        head = next(rest)
        chunks: Iterator[Any] = filter(None, chain([head], rest))
        if self.decode:
            encoding = marked_encoding(head, self.encoding) or self.encoding
            advice = _PASS_ENCODING if self.takes_encoding else _REOPEN
            self._check(head, encoding, advice)
            chunks = _decode(self.path, chunks, encoding, self.errors, advice.format("cp1252"))
        elif marked := marked_encoding(head):
            raise self.error(
                f"{shown(self.path)} is {marked} text, whose lines cannot be found as bytes. Pass `decode=True`."
            )
        else:
            self._check(head, None, "Pass `decode=True, encoding={!r}`.")
        lines = chain.from_iterable(self._split(chunks, self.any_end))
        return _without_mark(lines, BOM if self.decode else codecs.BOM_UTF8)

    def _check(self, head: bytes, encoding: str | None, advice: str) -> None:
        """Refuse a file that is not text in `encoding`. Where its lines may still be what is wanted, only warn."""
        if found := other_format(head, encoding or "utf-8"):
            problem = f"is {found.what}. {found.remedy}"
            is_error = self.is_parsed or (encoding is not None and not found.is_text)
            if not is_error and found.is_text and found.name != "git-lfs" and not _DATA_FILE.search(str(self.path)):
                return
        elif not is_wide(encoding or "utf-8") and (unmarked := unmarked_encoding(head)):
            problem = f"looks like {unmarked} text without a byte-order mark. {advice.format(unmarked)}"
            is_error = encoding is not None
        else:
            return
        if is_error:
            raise self.error(f"{shown(self.path)} {problem}")
        warnings.warn(f"{shown(self.path)} is being read as lines, but it {problem}", stacklevel=1)

    def _too_long(self, number: int) -> Exception:
        return self.error(
            f"{shown(self.path)}, line {number}: the line is longer than the limit of {self.max_line_length} "
            "characters. If the file really has such lines, pass a higher `max_line_length`."
        )

    def _native_lines(self, stream: Any) -> Iterator[str]:
        limit = self.max_line_length
        if (head := peek_at_text(stream)) is not None:
            self._check(head, unwrapped(stream).encoding, _REOPEN)
        # For the readers in `codecs`, the argument of `readline` is not a limit.
        is_bounded = hasattr(stream, "readline") and not isinstance(unwrapped(stream), _CODECS_READERS)
        lines = iter(functools.partial(stream.readline, limit + 1), "") if is_bounded else stream
        with decoded_as_opened(self.path):
            for number, line in enumerate(lines, 1):
                if len(line) > limit:
                    raise self._too_long(number)
                if head is None:
                    self._check(head := line[:SAMPLE_BYTES].encode(errors="replace"), "utf-8", _REOPEN)
                yield line

    def _split(self, chunks: Iterator[Any], any_end: bool) -> Iterator[list[Any]]:
        """Lists of whole lines."""
        limit = self.max_line_length
        unfinished: list[Any] = []
        size = count = 0
        has_cr = False
        for chunk in filter(None, _keep_crlf_together(chunks) if any_end else chunks):
            lines = _lines_of(chunk, any_end)
            rest = None if _is_ended(chunk, any_end) else lines.pop()
            if lines:
                if size + len(lines[0]) > limit:
                    raise self._too_long(count + 1)
                lines[0] = chunk[:0].join([*unfinished, lines[0]])
                unfinished, size = [], 0
                if len(chunk) > limit and max(map(len, lines)) > limit:
                    sound = next(place for place, line in enumerate(lines) if len(line) > limit)
                    yield lines[:sound]
                    raise self._too_long(count + sound + 1)
                count += len(lines)
                yield lines
            if rest:
                unfinished.append(rest)
                size += len(rest)
                has_cr = has_cr or (not count and _cr(rest) in rest[:-1])
                if has_cr and not count and size > min(limit, _LF_EXPECTED_WITHIN):
                    yield from self._split(chain(unfinished, chunks), any_end=True)
                    return
                if size > limit:
                    raise self._too_long(count + 1)
        if unfinished:
            last = unfinished[0][:0].join(unfinished)
            unfinished.clear()
            # A file without a single LF may end its lines with CR, as old Mac programs do.
            yield _lines_of(last, any_end=True) if not count and _cr(last) in last else [last]
