"""Expands numeric ranges in the names of shards."""

import os
import re
from collections.abc import Iterable, Iterator

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage

_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")


def _fault(low: str, high: str) -> str | None:
    if len(low) > len(high):
        return "the low bound must be shorter than the high bound, or as long"
    if len(low) < len(high) and low != "0" and low.startswith("0"):
        return "the low bound must not start with 0 unless both bounds have the same number of digits"
    if int(low) >= int(high):
        return "bad range, the low bound must be below the high bound (write a single number without braces)"
    return None


def _names(pieces: list[str]) -> Iterator[str]:
    """Expand `[text, low, high, text, ...]`. Not with `itertools.product`, which would store each range."""
    if len(pieces) == 1:
        yield pieces[0]
        return
    *before, low, high, text = pieces
    for start in _names(before):
        for number in range(int(low), int(high) + 1):
            yield f"{start}{number:0{len(low)}}{text}"


@functional_datapipe("shard_expand")
class ShardExpander(Stage[str]):
    """Expand each `{low..high}` in a name into all numbers from `low` to `high`, keeping zero padding.

    >>> list(IterableWrapper(["train-{08..10}.tar"]).shard_expand())
    ['train-08.tar', 'train-09.tar', 'train-10.tar']

    Several ranges multiply, with the last changing fastest. Other braces stay as they are.
    """

    def __init__(self, source_datapipe: IterDataPipe[str]) -> None:
        self.source_datapipe = source_datapipe

    def process_items(self, items: Iterable[str]) -> Iterator[str]:
        for item in items:
            pattern = os.fspath(item)
            for match in _RANGE.finditer(pattern):
                if fault := _fault(*match.groups()):
                    # Not the whole name: a URL's query or user part may hold credentials.
                    raise ValueError(f"shard_expand cannot expand {match.group()}: {fault}.")
            yield from _names(_RANGE.split(pattern))
