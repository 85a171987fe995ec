"""Stages that fill a budget of tokens: by packing documents into rows, or by batching items of similar length."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataChunk, IterDataPipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.items.shuffling import Shuffling
from torchdata.datapipes.utils.arguments import as_integer, at_least, check_callable

Row = dict[str, torch.Tensor]

# The label that torch's cross entropy leaves out.
_IGNORED = -100
# Gathering the tokens of more rows or batches than this takes memory, and saves hardly any padding.
_MOST_ROWS, _MOST_BATCHES = 1024, 128


class _Packer(Stage[Row], sized=False):
    """What `pack_sequences` runs. Without `split`, it fits at most `chunk` documents into rows at a time."""

    def __init__(
        self, source_datapipe: IterDataPipe, length: int, *, split: bool = True, pad_id: int = 0, chunk: int
    ) -> None:
        self.source_datapipe = source_datapipe
        self.length = at_least(1, "pack_sequences", "length", length)
        self.split = bool(split)
        self.pad_id = as_integer("pack_sequences", "pad_id", pad_id)
        self.chunk = at_least(1, "pack_sequences", "window", chunk)

    @staticmethod
    def default_window(length: int) -> int:
        """Enough documents for 34 rows if they have 4 tokens each, so that one short row is under 3% of a window."""
        return max(17 * at_least(1, "pack_sequences", "length", length) // 2, 2048)

    def declare_traits(self) -> Traits:
        settings = {"length": self.length, "split": self.split, "window": 0 if self.split else self.chunk}
        return Traits(settings=settings)

    def process_items(self, items: Iterable[Any]) -> Iterator[Row]:
        documents = filter(len, map(self._as_tokens, items))
        positions = np.arange(self.length, dtype=np.int64)
        for pieces in self._cut(documents) if self.split else self._fitted(documents):
            yield self._row(pieces, positions)

    def _as_tokens(self, item: Any) -> np.ndarray:
        try:
            # A copy, because the source may use its buffer again while the document waits for its row.
            tokens = np.array(item.numpy(force=True) if isinstance(item, torch.Tensor) else item)
        except (TypeError, ValueError):
            tokens = np.array(None)
        if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
            found = f" of {tokens.dtype} with the shape {tokens.shape}" if tokens.ndim else ""
            raise TypeError(
                f"pack_sequences takes flat lists, arrays or tensors of integer tokens, but got a "
                f"{type(item).__name__}{found}. Use `map` to make each item into its token ids."
            )
        if len(tokens) > self.length and not self.split:
            raise ValueError(
                f"pack_sequences got a document of {len(tokens)} tokens, and a row has {self.length}. Truncate or "
                f"filter the documents first, raise `length`, or pass `split=True`."
            )
        return tokens

    def _cut(self, documents: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        pieces: list[np.ndarray] = []
        room = self.length
        for tokens in documents:
            while len(tokens) >= room:
                yield [*pieces, tokens[:room]]
                tokens, pieces, room = tokens[room:], [], self.length
            if len(tokens):
                pieces.append(tokens)
                room -= len(tokens)
        if pieces:
            yield pieces

    def _fitted(self, documents: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        for chunk, sizes in _gathered(documents, len, self.chunk, _MOST_ROWS * self.length):
            # `_best_fit` lists the rows from the longest document down. Sorting by input position undoes that order.
            for row in sorted(_best_fit(sizes, self.length)):
                yield [chunk[index] for index in row]

    def _row(self, pieces: list[np.ndarray], positions: np.ndarray) -> Row:
        used = sum(map(len, pieces))
        if used < self.length:
            # The padding counts as one more document, so that its positions stay below `length` too.
            pieces = [*pieces, np.full(self.length - used, self.pad_id, np.int64)]
        input_ids = np.concatenate(pieces, dtype=np.int64, casting="unsafe")
        position_ids = np.concatenate([positions[: len(piece)] for piece in pieces])
        labels = input_ids.copy()
        labels[position_ids == 0] = labels[used:] = _IGNORED
        return {
            "input_ids": torch.from_numpy(input_ids),
            "position_ids": torch.from_numpy(position_ids),
            "labels": torch.from_numpy(labels),
        }


def _gathered(
    items: Iterable[Any], size_of: Callable[[Any], Any], count: int, total: float
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Lists of items, with their sizes. A list ends at `count` items, or once its sizes add up to `total`."""
    chunk, sizes, room = [], [], total
    for item in items:
        chunk.append(item)
        sizes.append(size_of(item))
        room -= sizes[-1]
        if len(chunk) == count or room <= 0:
            yield chunk, sizes
            chunk, sizes, room = [], [], total
    if chunk:
        yield chunk, sizes


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The indexes of `sizes` in rows of `length`. From the largest down, each joins the fullest row that has room."""
    rows: list[list[int]] = []
    # The room left in each row, with the row's number, in ascending order.
    rooms: list[tuple[int, int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        place = bisect.bisect_left(rooms, (sizes[index], 0))
        if place < len(rooms):
            room, number = rooms.pop(place)
        else:
            room, number = length, len(rows)
            rows.append([])
        rows[number].append(index)
        if room > sizes[index]:
            bisect.insort(rooms, (room - sizes[index], number))
    return rows


class _LengthBatcher(Shuffling[DataChunk], sized=False):
    """What `batch_by_length` runs. It sorts at most `chunk` items at a time."""

    def __init__(
        self, datapipe: IterDataPipe, max_tokens: float, *, len_fn: Callable[[Any], float] = len, chunk: int
    ) -> None:
        super().__init__(datapipe)
        check_callable("batch_by_length", "len_fn", len_fn)
        self.max_tokens = _checked_budget(max_tokens)
        self.len_fn = len_fn
        self.chunk = at_least(1, "batch_by_length", "window", chunk)

    @staticmethod
    def default_window(max_tokens: float) -> int:
        """Enough items for 32 batches if they have 4 tokens each. The cap is for budgets that count audio samples."""
        return min(max(math.ceil(8 * _checked_budget(max_tokens)), 1024), 65_536)

    def declare_traits(self) -> Traits:
        settings = {"max_tokens": self.max_tokens, "window": self.chunk, "shuffle": self._enabled}
        return Traits(drops=False, functions=(self.len_fn,), settings=settings)

    def process_items(self, items: Iterable[Any]) -> Iterator[DataChunk]:
        for chunk, lengths in _gathered(items, self._length, self.chunk, _MOST_BATCHES * self.max_tokens):
            longest_first = sorted(range(len(chunk)), key=lengths.__getitem__, reverse=True)
            groups, start = [], 0
            while start < len(chunk):
                longest = lengths[longest_first[start]]
                size = int(min(self.max_tokens // longest, len(chunk))) if longest else len(chunk)
                groups.append(longest_first[start : start + size])
                start += size
            if self._enabled:
                self._rng.shuffle(groups)
            else:
                # Without shuffling, the batches follow the input positions of their longest items.
                groups.sort()
            for group in groups:
                yield DataChunk([chunk[index] for index in group])

    def _length(self, item: Any) -> float:
        if self.len_fn is len and isinstance(item, Mapping):
            raise TypeError(
                "batch_by_length got a dict, whose `len` counts its keys. Pass a `len_fn` that returns an item's "
                'length, such as `lambda item: len(item["input_ids"])`.'
            )
        length = float(self.len_fn(item))
        if not 0 <= length <= self.max_tokens:
            raise ValueError(
                f"batch_by_length got an item of length {length:.12g}, and takes lengths from 0 to `max_tokens`, "
                f"which is {self.max_tokens:.12g}. Truncate or filter the items first, or raise `max_tokens`."
            )
        return length


def _checked_budget(max_tokens: Any) -> float:
    """`max_tokens` as a float. It need not be a whole number, since lengths may be in seconds."""
    if not isinstance(max_tokens, Real) or not 0 < float(max_tokens) < math.inf:
        raise ValueError(f"batch_by_length's `max_tokens` must be a positive number, but got {max_tokens!r}.")
    return float(max_tokens)
