"""Pipes that pair the items of several sources, by position or by key."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.arguments import as_bound, check_callable, check_type
from torchdata.datapipes.utils.lengths import input_length
from torchdata.datapipes.utils.streams import janitor


@functional_datapipe("zip_longest")
class ZipperLongest(Pipe[tuple[Any, ...]]):
    """Yield a tuple of one item per source, until all have ended. `fill_value` stands in for those that have.

    >>> list(IterableWrapper("ab").zip_longest(IterableWrapper([1]), fill_value=0))
    [('a', 1), ('b', 0)]
    """

    def __init__(self, *datapipes: IterDataPipe, fill_value: Any = None) -> None:
        for pipe in datapipes:
            check_type("ZipperLongest", "datapipes", pipe, IterDataPipe)
        self.datapipes = datapipes
        self.fill_value = fill_value

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        yield from itertools.zip_longest(*self.datapipes, fillvalue=self.fill_value)

    def __len__(self) -> int:
        return max((input_length(self, pipe) for pipe in self.datapipes), default=0)


def _joined(zipper: "IterKeyZipper | MapKeyZipper", source: IterDataPipe, find: Callable[[Any], Any]) -> Iterator[Any]:
    for item in source:
        key = zipper.key_fn(item)
        merged = (item, find(key)) if zipper.merge_fn is None else zipper.merge_fn(item, find(key))
        yield (key, merged) if zipper.keep_key else merged


class _Lookahead:
    """Finds the items of a stream by key, and holds those that it passes on the way."""

    def __init__(self, items: Iterator[Any], key_fn: Callable[[Any], Any], size: int | None) -> None:
        self._items = items
        self._key_fn = key_fn
        self._size = size
        self._held: OrderedDict[Any, Any] = OrderedDict()
        self._overflowed = False

    def take(self, key: Any) -> Any:
        if key in self._held:
            return self._held.pop(key)
        for item in self._items:
            self._hold(item)
            if key in self._held:
                return self._held.pop(key)
        hint = "It may have been dropped: raise `buffer_size`." if self._overflowed else "Each item matches only once."
        raise BufferError(
            f"No matching key can be found in zip_with_iter's `ref_datapipe` for {shown_key(key)!r}. {hint}"
        )

    def _hold(self, item: Any) -> None:
        key = self._key_fn(item)
        if key in self._held:
            raise ValueError(
                f"Duplicate key is found in zip_with_iter's `ref_datapipe`: {shown_key(key)!r}. Keys must be unique."
            )
        # One more than the size, because the newest item may be the match.
        if self._size is not None and len(self._held) > self._size:
            janitor(self._held.popitem(last=False)[1])
            self._overflowed = True
        self._held[key] = item

    def close(self) -> None:
        janitor(self._held)
        self._held.clear()


@functional_datapipe("zip_with_iter")
class IterKeyZipper(Pipe[Any]):
    """Pair each item with the item of `ref_datapipe` that has the same key.

    >>> names = IterableWrapper(["ant", "bee"])
    >>> list(names.zip_with_iter(IterableWrapper(["b", "a"]), key_fn=lambda text: text[0]))
    [('ant', 'a'), ('bee', 'b')]

    `ref_key_fn` defaults to `key_fn`. `merge_fn(item, match)` replaces the pair, and `keep_key` yields
    `(key, pair)`. Up to `buffer_size` reference items (None: any number) wait for their match; then the oldest are
    dropped. An item without a match is a BufferError.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        ref_datapipe: IterDataPipe,
        key_fn: Callable[[Any], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        check_type("IterKeyZipper", "ref_datapipe", ref_datapipe, IterDataPipe)
        check_callable("IterKeyZipper", "key_fn", key_fn)
        check_callable("IterKeyZipper", "ref_key_fn", ref_key_fn, optional=True)
        check_callable("IterKeyZipper", "merge_fn", merge_fn, optional=True)
        self.source_datapipe = source_datapipe
        self.ref_datapipe = ref_datapipe
        self.key_fn = key_fn
        self.ref_key_fn = key_fn if ref_key_fn is None else ref_key_fn
        self.keep_key = keep_key
        self.buffer_size = None if buffer_size is None else as_bound("IterKeyZipper", "buffer_size", buffer_size)
        self.merge_fn = merge_fn

    def __iter__(self) -> Iterator[Any]:
        with closing(_Lookahead(iter(self.ref_datapipe), self.ref_key_fn, self.buffer_size)) as references:
            yield from _joined(self, self.source_datapipe, references.take)

    def __len__(self) -> int:
        return input_length(self, self.source_datapipe)


@functional_datapipe("zip_with_map")
class MapKeyZipper(Pipe[Any]):
    """Pair each item with `map_datapipe[key_fn(item)]`.

    >>> from torchdata.datapipes.map import SequenceWrapper
    >>> list(IterableWrapper(["ab", "c"]).zip_with_map(SequenceWrapper({1: "one", 2: "two"}), len))
    [('ab', 'two'), ('c', 'one')]

    `merge_fn(item, match)` replaces the pair, and `keep_key` yields `(key, pair)`. A missing key is a KeyError.
    """

    def __init__(
        self,
        source_iterdatapipe: IterDataPipe,
        map_datapipe: MapDataPipe,
        key_fn: Callable[[Any], Any],
        merge_fn: Callable[[Any, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> None:
        check_type("MapKeyZipper", "map_datapipe", map_datapipe, MapDataPipe)
        check_callable("MapKeyZipper", "key_fn", key_fn)
        check_callable("MapKeyZipper", "merge_fn", merge_fn, optional=True)
        self.source_iterdatapipe = source_iterdatapipe
        self.map_datapipe = map_datapipe
        self.key_fn = key_fn
        self.merge_fn = merge_fn
        self.keep_key = keep_key

    def _find(self, key: Any) -> Any:
        try:
            return self.map_datapipe[key]
        except LookupError as error:
            # The map's own error would show the credentials in a key that is a signed URL.
            cause = None if isinstance(key, str) and shown_key(key) != key else error
            raise KeyError(
                f"{shown_key(key)!r}, from `key_fn`, is not a valid key in the given MapDataPipe."
            ) from cause

    def __iter__(self) -> Iterator[Any]:
        yield from _joined(self, self.source_iterdatapipe, self._find)

    def __len__(self) -> int:
        return input_length(self, self.source_iterdatapipe)
