"""TFRecord files."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import count
from typing import Any

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import read_up_to
from torchdata.datapipes._optional import require
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.records.tfrecord_example import (
    BadRecord,
    TFRecordExample,
    TFRecordExampleSpec,
    check_spec,
    message_classes,
    parse_example,
)
from torchdata.datapipes.utils.lengths import declared_length

# protobuf's own limit for a message.
MAX_RECORD_BYTES = 2**31 - 1
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_FRAME_BYTES = _LENGTH.size + 2 * _CHECKSUM.size
_FETCH_AGAIN = "If the file is damaged or incomplete, fetch it again."


def _crc32c() -> Callable[[bytes], int]:
    return require("google_crc32c", extra="tfrecord", needed_by="TFRecordLoader").value


def _masked(crc: int) -> bytes:
    return _CHECKSUM.pack((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


class _KeepsHead:
    """A stream that remembers its first bytes, to say what the file is if it holds no records."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._head = b""

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self._head += data[: HEAD_BYTES - len(self._head)]
        return data

    def head(self) -> bytes:
        return self._head + read_up_to(self._stream, HEAD_BYTES - len(self._head))


def _next_record(stream: Any, crc32c: Callable[[bytes], int] | None) -> bytes | None:
    def checked(data: bytes, size: int, part: str) -> bytes:
        checksum = read_up_to(stream, _CHECKSUM.size)
        if len(data) < size or len(checksum) < _CHECKSUM.size:
            raise BadRecord(f"the file ends inside its {part}. {_FETCH_AGAIN}")
        if crc32c is None or checksum == _masked(crc32c(data)):
            return data
        advice = _FETCH_AGAIN if any(checksum) else "If its writer leaves checksums out, pass `verify=False`."
        raise BadRecord(f"the checksum of its {part} is wrong. {advice}")

    if not (header := read_up_to(stream, _LENGTH.size)):
        return None
    (length,) = _LENGTH.unpack(checked(header, _LENGTH.size, "length"))
    if length > MAX_RECORD_BYTES:
        raise BadRecord(f"it claims {length} bytes, and the limit is {MAX_RECORD_BYTES}. {_FETCH_AGAIN}")
    return checked(read_up_to(stream, length), length, "data")


@functional_datapipe("load_from_tfrecord")
class TFRecordLoader(Stage[TFRecordExample]):
    """Yields a dict of features for each example in each `(path, binary stream)` of TFRecords.

    >>> import io, torch
    >>> record = bytes.fromhex("0f000000000000006d532b090a0d0a0b0a017812061a040a0201028a05cc54")
    >>> files = IterableWrapper([("a.tfrecord", io.BytesIO(record))])
    >>> list(files.load_from_tfrecord())
    [{'x': tensor([1, 2])}]
    >>> list(files.load_from_tfrecord(spec={"x": ((-1, 1), torch.float32)}))
    [{'x': tensor([[1.], [2.]])}]

    Numbers become int64 or float32 tensors, bytes a list, and a sequence feature a list of those. `spec` maps the
    features to keep to `(shape, dtype)`; either may be None. `length` is what `len` reports. Checksums are verified
    unless `verify` is false. A damaged record, or one that does not fit `spec`, is a RuntimeError.
    """

    input_name = "datapipe"

    def __init__(
        self,
        datapipe: Iterable[tuple[str, Any]],
        spec: TFRecordExampleSpec | None = None,
        length: int = -1,
        *,
        verify: bool = True,
    ) -> None:
        message_classes()
        if verify:
            _crc32c()
        if spec is not None:
            check_spec(spec)
        self.datapipe = datapipe
        self.spec = spec
        self.length = length
        self.verify = verify

    def _examples(self, path: str, stream: Any) -> Iterator[TFRecordExample]:
        crc32c = _crc32c() if self.verify else None
        offset, start = 0, _KeepsHead(stream)
        for index in count():
            try:
                if (record := _next_record(stream if index else start, crc32c)) is None:
                    return
                example = parse_example(record, self.spec)
            except BadRecord as error:
                # A length can look like another format's signature, so a right checksum overrules that guess.
                head = b"" if index else start.head()
                if head and not (crc32c and head[8:12] == _masked(crc32c(head[:8]))) and (reason := what_it_is(head)):
                    raise RuntimeError(f"Cannot read {shown(path)} as TFRecords: {reason}") from None
                raise RuntimeError(f"Cannot read record {index} of {shown(path)}, at byte {offset}: {error}") from None
            offset += _FRAME_BYTES + len(record)
            yield example

    def declare_traits(self) -> Traits:
        return Traits(total=None if self.length == -1 else self.length, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[TFRecordExample]:
        for path, stream in open_streams(self, items, binary=True):
            # A bare stream is its owner's, who may rewind it for another pass.
            with closing(stream) if isinstance(stream, StreamWrapper) else nullcontext():
                yield from self._examples(path, stream)

    def __len__(self) -> int:
        return declared_length(self, self.length)
