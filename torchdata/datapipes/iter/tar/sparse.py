"""A sparse member, whose holes are not stored."""

from bisect import bisect_right
from itertools import accumulate

from torchdata.datapipes.iter.tar.source import Source


class _TarSparseFile:
    """The file whose `extents`, each a start and a length, are stored end to end from `offset` in `source`."""

    def __init__(self, source: Source, offset: int, extents: list[tuple[int, int]]) -> None:
        self._source = source
        self._extents = extents
        self._stored_at = list(accumulate((length for _, length in extents), initial=offset))

    def read_exactly(self, size: int, offset: int) -> bytes:
        data = bytearray(size)
        # The first extent that ends after `offset`.
        for number in range(bisect_right(self._extents, offset, key=sum), len(self._extents)):
            start, length = self._extents[number]
            low, high = max(start, offset), min(start + length, offset + size)
            if low >= high:
                break
            part = self._source.read_exactly(high - low, self._stored_at[number] + low - start)
            data[low - offset : high - offset] = part
        return bytes(data)
