"""Pipes that remove, keep or flatten the fields of tuples, lists and dicts."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.lengths import SameLength


def _as_set(indices: Hashable | list[Hashable]) -> set[Hashable]:
    return set(indices) if isinstance(indices, list) else {indices}


def _like(item: Any, values: list[Any]) -> Any:
    return tuple(values) if isinstance(item, tuple) else values


def _with_positions(item: Any) -> Any:
    return list(item) if isinstance(item, Iterable) and not isinstance(item, (tuple, list, dict)) else item


def _filtered(item: Any, indices: set[Hashable], *, keep: bool) -> Any:
    if isinstance(item, dict):
        return {key: value for key, value in item.items() if (key in indices) == keep}
    return _like(item, [value for position, value in enumerate(item) if (position in indices) == keep])


def _edited(stage: str, items: Iterable[Any], edit: Callable[[Any], Any], indices: set[Hashable]) -> Iterator[Any]:
    """Apply `edit` to each item that has fields, with a warning for other items and for `indices` that it lacks."""
    for item in items:
        if not isinstance(item, (tuple, list, dict)):
            warnings.warn(
                f"{stage}() works on tuples, lists and dicts. It leaves this {type(item).__name__} as it is.",
                stacklevel=2,
            )
            yield item
            continue
        present = item if isinstance(item, dict) else range(len(item))
        if missing := [index for index in indices if index not in present]:
            warnings.warn(
                f"{stage}() ignores {missing}, which an item lacks. Give dict keys, or positions counted from 0.",
                stacklevel=2,
            )
        yield edit(item)


@functional_datapipe("drop")
class Dropper(SameLength[Any]):
    """Remove the field at one position or key, or at each of a list of them, from every item.

    >>> list(IterableWrapper([(1, 2, 3), {0: "a", 1: "b"}]).drop(1))
    [(1, 3), {0: 'a'}]

    A field that an item lacks causes a warning. Positions count from 0, never from the end.
    """

    input_name = "datapipe"

    def __init__(self, datapipe: IterDataPipe, indices: Hashable | list[Hashable]) -> None:
        self.datapipe = datapipe
        self.indices = _as_set(indices)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        yield from _edited("drop", items, lambda item: _filtered(item, self.indices, keep=False), self.indices)


@functional_datapipe("slice")
class Slicer(SameLength[Any]):
    """Keep `item[index:stop:step]` of each tuple or list, or the key `index` of each dict.

    >>> list(IterableWrapper([(1, 2, 3)]).slice(1))
    [(2, 3)]

    A list as `index` keeps those positions or keys, in the item's own order.

    >>> list(IterableWrapper([{"a": 1, "b": 2, "c": 3}]).slice(["c", "a"]))
    [{'a': 1, 'c': 3}]
    """

    input_name = "datapipe"

    def __init__(self, datapipe: IterDataPipe, index: Any, stop: int | None = None, step: int | None = None) -> None:
        if isinstance(index, list) and (stop or step):
            warnings.warn("slice() ignores `stop` and `step` when `index` is a list.", stacklevel=2)
        self.datapipe = datapipe
        self.index = index
        self.stop = stop
        self.step = step

    def _cut(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return item[self.index : self.stop : self.step]
        if self.index in item:
            return {self.index: item[self.index]}
        warnings.warn(f"slice() leaves a dict as it is, because {self.index!r} is not one of its keys.", stacklevel=2)
        return item

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        if isinstance(self.index, list):
            wanted = set(self.index)
            yield from _edited("slice", items, lambda item: _filtered(item, wanted, keep=True), wanted)
        else:
            yield from _edited("slice", items, self._cut, set())


@functional_datapipe("flatten")
class Flattener(SameLength[Any]):
    """Replace the nested fields at `indices`, by default all, with their contents. It goes one level deep.

    >>> list(IterableWrapper([(1, (2, 3), "ab"), {"a": 1, "b": {"c": 2}}]).flatten())
    [(1, 2, 3, 'ab'), {'a': 1, 'c': 2}]

    Where dict keys clash, it warns, and keeps the outer value or else the last nested one. `flatten(0)` opens
    all fields, as `flatten()` does; write `flatten([0])` for the first alone. Other iterables become lists.
    """

    input_name = "datapipe"

    def __init__(self, datapipe: IterDataPipe, indices: Hashable | list[Hashable] | None = None) -> None:
        self.datapipe = datapipe
        self.indices = _as_set(indices) if indices else set()

    def _opens(self, index: Hashable, value: Any, kind: Any) -> bool:
        return isinstance(value, kind) and (not self.indices or index in self.indices)

    def _flat_dict(self, item: dict[Any, Any]) -> dict[Any, Any]:
        outer = {key for key, value in item.items() if not self._opens(key, value, dict)}
        flat = {}
        for key, value in item.items():
            if key in outer:
                flat[key] = value
                continue
            for name, inner in value.items():
                if name in outer or name in flat:
                    warnings.warn(f"flatten() meets the key {name!r} twice and drops one value.", stacklevel=2)
                if name not in outer:
                    flat[name] = inner
        return flat

    def _flat(self, item: Any) -> Any:
        if isinstance(item, dict):
            return self._flat_dict(item)
        values: list[Any] = []
        for position, value in enumerate(item):
            values += value if self._opens(position, value, (tuple, list)) else [value]
        return _like(item, values)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        yield from _edited("flatten", map(_with_positions, items), self._flat, self.indices)
