"""JSON Lines files, for `JsonlSamples`. A piece of the index is a few kilobytes of whole lines."""

import codecs
import json
import warnings
from array import array
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

from torchdata.datapipes._io.compression import compression_of, unpack
from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.member import Member
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.shards.format import Count, Sample, Scan, ShardReader
from torchdata.datapipes.iter.shards.index import ShardIndex, crc32
from torchdata.datapipes.iter.shards.pieces import LazySamples, PieceReader
from torchdata.datapipes.iter.shards.store import Shard
from torchdata.datapipes.iter.shards.stream import Stream

MAX_LINE_BYTES = 1 << 28
_LEAST_PIECE_BYTES = 4096
# A huge file has larger pieces, so that its index stays within a few megabytes.
_MOST_PIECES = 1 << 17
_CHUNK_BYTES = 1 << 18
# JSON's white space, the byte-order marks of files that were joined, and what RFC 7464 and DOS put around values.
_AROUND_A_ROW = b" \t\x1e\x1a" + codecs.BOM_UTF8
_decode = json.JSONDecoder().decode


class JsonlFormat:
    """A `Format`."""

    pipe = "JsonlSamples"
    # Plain `.json` files in a folder tend to be metadata. A glob can still name them.
    suffixes: tuple[str, ...] = (
        *(".jsonl", ".ndjson"),
        *(f".{name}.{end}" for name in ("jsonl", "ndjson", "json") for end in ("gz", "bz2", "xz", "zst", "zstd")),
    )
    has_footer = False

    def scan(self, location: str, options: Mapping[str, Any], *, tolerant: bool) -> Scan:
        offsets, checksums, rows, lines = array("q"), array("I"), array("q"), array("q")
        length = checksum = samples = 0
        with Stream(location, options, tolerant=tolerant) as stream:
            for piece, records, line in _Parser(location, tolerant).pieces(stream):
                offsets.append(length)
                length += len(piece)
                checksums.append(checksum := crc32(piece, checksum))
                rows.append(samples := samples + len(records))
                lines.append(line)
            stream.finish()
        is_plain = (length, checksum) == (stream.position, stream.checksum) and not stream.is_damaged
        count = Count(samples, stream.position, int(is_plain), length, stream.checksum)
        index = ShardIndex(count, offsets, checksums, rows, lines) if is_plain else ShardIndex(count)
        return Scan(replace(index, version=stream.version), is_sound=not stream.is_damaged)

    def reader(self, shard: Shard) -> ShardReader:
        return PieceReader(shard, _Parser(shard.location, shard.tolerant))

    def keys(self, shard: Shard) -> Iterator[str]:
        return shard.row_keys()


def _text(stream: Stream, name: str) -> Generator[bytes, None, None]:
    """The file as chunks of UTF-8, whatever its compression and byte-order mark."""
    chunks: Iterator[bytes] = chain([head := stream.read(HEAD_BYTES)], iter(partial(stream.read, _CHUNK_BYTES), b""))
    if compression := compression_of(head):
        stored = chunks
        chunks = unpack(SimpleNamespace(read=lambda size: next(stored, b"")), compression, name)
        chunks = chain([head := next(chunks, b"")], chunks)
    if head and (reason := what_it_is(head)):
        raise ValueError(f"Cannot read {name} as JSON Lines: {reason}")
    if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
    yield from filter(None, chunks)


def _records(lines: list[bytes], before: int) -> list[tuple[int, bytes]]:
    return [(number, row) for number, line in enumerate(lines, before + 1) if (row := line.strip(_AROUND_A_ROW))]


class _Parser:
    """A record is a line that is not blank, after its number."""

    error: type[Exception] = ValueError

    def __init__(self, location: str, tolerant: bool) -> None:
        self._name, self._tolerant = shown(location), tolerant

    def pieces(self, stream: Stream) -> Generator[tuple[bytes, list[tuple[int, bytes]], int], None, None]:
        """Each piece of the file, with its records and the number of its last line."""
        size, before = max(_LEAST_PIECE_BYTES, (stream.size or 0) // _MOST_PIECES), 0
        try:
            with Member(self._name, partial(_text, stream, self._name)) as file:
                while piece := file.read(size):
                    piece += (rest := file.readline(MAX_LINE_BYTES))
                    records = _records(lines := piece.splitlines(), before)
                    before += len(lines)
                    if len(rest) == MAX_LINE_BYTES:
                        raise ValueError(f"Line {before} of {self._name} is over the limit of {len(rest) >> 20} MB.")
                    try:
                        # A file that is cut short ends inside a row. That is damage, and not just a bad row.
                        if records and records[-1][0] == before and not piece.endswith((b"\n", b"\r")):
                            self._row(*records[-1])
                    except ValueError:
                        yield piece, records[:-1], before
                        raise
                    yield piece, records, before
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            # Each compression has its own errors for damage.
            if stream.on_skip is None:
                raise ValueError(str(error)) from error
            stream.on_skip()
            warnings.warn(f"{error} The rest of it is skipped.", stacklevel=1)

    def streamed(self, stream: Stream, index: ShardIndex | None) -> Generator[Any, None, None]:
        with closing(self.pieces(stream)) as pieces:
            for _, records, _ in pieces:
                yield from records

    def samples(self, index: ShardIndex, first: int, last: int, data: memoryview) -> LazySamples:
        before = index.lines[first - 1] if index.lines and first else 0
        return LazySamples(self.build, _records(bytes(data).splitlines(), before))

    def _row(self, number: int, line: bytes) -> Sample:
        try:
            if line.startswith(b"{"):
                return _decode(line.decode())
            fault = f"it begins with {line[:3].decode(errors='replace')!r}"
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        except UnicodeDecodeError:
            fault = "it is not UTF-8"
        except (ValueError, RecursionError) as error:
            fault = str(error)
        raise ValueError(f"Cannot read line {number} of {self._name}: {fault}. Each line must be one JSON object.")

    def build(self, record: Any) -> Sample | None:
        try:
            return record and self._row(*record)
        except ValueError as error:
            if not self._tolerant:
                raise
            warnings.warn(f"{error} It is skipped.", stacklevel=1)
            return None
