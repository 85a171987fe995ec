"""The `check_hash` pipe."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.digests import Digests, checked_hash_type
from torchdata.datapipes._io.sources import source_of
from torchdata.datapipes._io.streams import can_seek, copy_of
from torchdata.datapipes._io.writing import chunks_of
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.lengths import SameLength


@functional_datapipe("check_hash")
class HashChecker(SameLength[tuple[str, Any]]):
    """Pass on each `(name, data)` pair whose digest is `hash_dict[name]`, and raise `RuntimeError` at any other.

    >>> digests = {"a": "900150983cd24fb0d6963f7d28e17f72"}
    >>> list(IterableWrapper([("a", b"abc")]).check_hash(digests, "md5"))
    [('a', b'abc')]

    Text is hashed as UTF-8. A stream is read to its end, and with `rewind` is yielded at its start; one that cannot
    seek, such as a download, is copied to a temporary file for that.
    """

    _unlisted = ("hash_dict",)

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        hash_dict: Mapping[Any, str],
        hash_type: str = "sha256",
        rewind: bool = True,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.hash_dict = hash_dict
        self.hash_type = checked_hash_type(hash_type)
        self.rewind = rewind

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        digests = Digests(self.hash_dict, self.hash_type)
        for name, data in items:
            if not hasattr(data, "read"):
                digests.check(name, data)
                yield name, data
                continue
            stream = data if isinstance(data, StreamWrapper) else StreamWrapper(data)
            # Rewinding a remote file would download it twice.
            if self.rewind and (not can_seek(stream) or source_of(getattr(stream, "buffer", stream)) is not None):
                stream = _seekable_copy(stream)
            # A text file's digest is that of its bytes, before any decoding and newline translation.
            digests.check(name, getattr(stream, "buffer", stream))
            if self.rewind:
                stream.seek(0)
            yield name, stream


def _seekable_copy(stream: Any) -> StreamWrapper:
    copy = copy_of(chunks_of(source := getattr(stream, "buffer", stream)), 0)
    return StreamWrapper(copy if source is stream else io.TextIOWrapper(copy, stream.encoding, stream.errors))
