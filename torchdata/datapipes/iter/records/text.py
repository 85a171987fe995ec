"""Turns text and binary streams into lines, whichever way their files were saved."""

import codecs
import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, is_text, read_up_to, unwrapped

BOM = "\ufeff"
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MARK_BYTES = 4


def _marked_encoding(head: bytes, declared: str = "utf-8") -> str | None:
    """The encoding that a byte-order mark names, in a file that therefore cannot be the UTF-8 it was taken for."""
    if codecs.lookup(declared).name not in ("utf-8", "utf-8-sig"):
        return None
    return next((encoding for mark, encoding in _WIDE_MARKS.items() if head.startswith(mark)), None)


def _undecodable(error: UnicodeDecodeError, advice: str) -> UnicodeDecodeError:
    return UnicodeDecodeError(error.encoding, error.object, error.start, error.end, f"{error.reason} in {advice}")


@contextmanager
def decoded_as_opened(path: object, stream: Any) -> Iterator[None]:
    """For reading a stream whose encoding was chosen when it was opened."""
    file = unwrapped(stream)
    if isinstance(file, io.TextIOWrapper) and hasattr(file.buffer, "peek"):
        # Raised once some of the text has been read, when there is no mark left to find.
        with suppress(io.UnsupportedOperation):
            if marked := _marked_encoding(file.buffer.peek(_MARK_BYTES), file.encoding):
                file.reconfigure(encoding=marked, errors=file.errors)
    try:
        yield
    except UnicodeDecodeError as error:
        advice = f"{shown(path)}. Open it with the encoding it was saved in, as in `open_files(encoding='cp1252')`."
        raise _undecodable(error, advice) from None


def _chunks(stream: Any) -> Iterator[bytes]:
    """The bytes of `stream`. The first chunk holds the whole byte-order mark, if there is one."""
    # `read1` hands on what a pipe has delivered, without waiting for a full chunk.
    read = stream.read1 if isinstance(unwrapped(stream), io.BufferedReader) else stream.read
    yield read_up_to(stream, _MARK_BYTES)
    while chunk := read(CHUNK_BYTES):
        yield chunk


def _decode(path: object, chunks: Iterator[bytes], encoding: str, errors: str) -> Iterator[str]:
    head = next(chunks)
    encoding = _marked_encoding(head, encoding) or encoding
    # "ignore" starts out strict, so that the first loss is noticed.
    decoder = codecs.getincrementaldecoder(encoding)("strict" if errors == "ignore" else errors)
    offset = 0
    for chunk in chain([head], chunks, [b""]):
        offset += len(chunk)
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            place = f"{shown(path)}, at byte {offset - len(error.object) + error.start}"
            advice = "Pass the `encoding` it was saved in, such as 'cp1252'."
            if errors != "ignore":
                raise _undecodable(error, f"{place}. {advice}") from None
            warnings.warn(
                f"Dropping bytes that are not {encoding} from {place}. {advice}", UnicodeWarning, stacklevel=1
            )
            decoder.setstate(state)
            decoder.errors = errors
            text = decoder.decode(chunk, final=not chunk)
        yield text


def _keep_crlf_together(chunks: Iterable[str]) -> Iterator[str]:
    holder = io.IncrementalNewlineDecoder(None, translate=False)
    yield from map(holder.decode, chunks)
    yield holder.decode("", final=True)


def _lines_of(text: Any, newline: str) -> list[Any]:
    if isinstance(text, str):
        return io.StringIO(text, newline=newline).readlines()
    return text.splitlines(keepends=True) if not newline else io.BytesIO(text).readlines()


def _split(chunks: Iterable[Any], newline: str) -> Iterator[list[Any]]:
    """Lists of whole lines. `newline` is as for `open`: "\\n", or "" for any kind."""
    unfinished: list[Any] = []
    any_line_ended = False
    for chunk in filter(None, chunks):
        lines = _lines_of(chunk, newline)
        ended = chunk.endswith(newline or ("\n", "\r")) if isinstance(chunk, str) else chunk.endswith(b"\n")
        rest = [] if ended else [lines.pop()]
        if lines:
            lines[0] = chunk[:0].join([*unfinished, lines[0]])
            unfinished.clear()
            any_line_ended = True
            yield lines
        unfinished += rest
    if unfinished:
        last = unfinished[0][:0].join(unfinished)
        unfinished.clear()
        # A file without a single LF may end its lines with CR, as old Mac programs do.
        yield [last] if any_line_ended else _lines_of(last, "")


def _native_lines(path: object, stream: Any) -> Iterator[str]:
    with decoded_as_opened(path, stream):
        yield from stream


def _without_mark(lines: Iterator[Any], mark: Any) -> Iterator[Any]:
    first = next(lines, mark).removeprefix(mark)
    return chain([first] if first else [], lines)


def read_lines(path: object, stream: Any, *, decode: bool, encoding: str, errors: str, newline: str) -> Iterator[Any]:
    """The lines of `stream` with their ends, less a byte-order mark. They are bytes if it is binary and not decoded."""
    if not hasattr(stream, "read"):
        return (line.decode(encoding, errors) if decode and isinstance(line, bytes) else line for line in stream)
    if is_text(stream):
        return _without_mark(_native_lines(path, stream), BOM)
    chunks = _chunks(stream)
    if decode:
        texts = _keep_crlf_together(_decode(path, chunks, encoding, errors))
        return _without_mark(chain.from_iterable(_split(texts, newline)), BOM)
    head = next(chunks)
    if marked := _marked_encoding(head):
        raise ValueError(f"{shown(path)} is {marked} text, whose lines cannot be found as bytes. Pass `decode=True`.")
    return _without_mark(chain.from_iterable(_split(chain([head], chunks), "\n")), codecs.BOM_UTF8)
