"""Pipes that remove, keep or flatten the fields of tuples, lists and dicts."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.lengths import SameLength


def _as_set(indices: Hashable | list[Hashable]) -> set[Hashable]:
    return set(indices) if isinstance(indices, list) else {indices}


def _like(item: Any, values: list[Any]) -> Any:
    return tuple(values) if isinstance(item, tuple) else values


def _fields(stage: str, item: Any, indices: Iterable[Any]) -> set[Hashable]:
    """The keys or positions in `item` that `indices` mean. Positions are counted from 0."""
    if isinstance(item, dict):
        missing = [index for index in indices if index not in item]
    elif isinstance(item, (tuple, list)):
        missing = [index for index in indices if index not in range(-len(item), len(item))]
        indices = () if missing else [index % len(item) for index in indices]
    else:
        raise TypeError(f"{stage}() works on tuples, lists and dicts, but got {type(item).__name__}.")
    if missing:
        has = f"the keys {list(item)}" if isinstance(item, dict) else f"{len(item)} positions"
        raise ValueError(f"{stage}() was given {missing}, but an item has only {has}. For optional fields, use `map`.")
    return set(indices)


def _filtered(item: Any, fields: set[Hashable], *, keep: bool) -> Any:
    if isinstance(item, dict):
        return {key: value for key, value in item.items() if (key in fields) == keep}
    return _like(item, [value for position, value in enumerate(item) if (position in fields) == keep])


class _FieldEditor(SameLength[Any]):
    input_name = "datapipe"

    def _edited(self, item: Any) -> Any:
        raise NotImplementedError

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False)

    def process_items(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield self._edited(item)


@functional_datapipe("drop")
class Dropper(_FieldEditor):
    """Remove the field at one position or key, or at each of a list of them, from every item.

    >>> list(IterableWrapper([(1, 2, 3), {0: "a", 1: "b"}]).drop(1))
    [(1, 3), {0: 'a'}]

    Negative positions count from the end. A field that an item lacks is a ValueError.
    """

    def __init__(self, datapipe: IterDataPipe, indices: Hashable | list[Hashable]) -> None:
        self.datapipe = datapipe
        self.indices = _as_set(indices)

    def _edited(self, item: Any) -> Any:
        return _filtered(item, _fields("drop", item, self.indices), keep=False)


@functional_datapipe("slice")
class Slicer(_FieldEditor):
    """Keep `item[index:stop:step]` of each tuple or list, or the key `index` of each dict.

    >>> list(IterableWrapper([(1, 2, 3)]).slice(1))
    [(2, 3)]

    A list as `index` keeps those positions or keys, in the item's own order.

    >>> list(IterableWrapper([{"a": 1, "b": 2, "c": 3}]).slice(["c", "a"]))
    [{'a': 1, 'c': 3}]
    """

    def __init__(self, datapipe: IterDataPipe, index: Any, stop: int | None = None, step: int | None = None) -> None:
        if isinstance(index, list) and (stop, step) != (None, None):
            raise ValueError("slice() takes no `stop` or `step` when `index` is a list.")
        self.datapipe = datapipe
        self.index = index
        self.stop = stop
        self.step = step

    def _edited(self, item: Any) -> Any:
        if isinstance(item, (tuple, list)) and not isinstance(self.index, list):
            return item[self.index : self.stop : self.step]
        fields = _fields("slice", item, _as_set(self.index))
        if not isinstance(self.index, list) and (self.stop, self.step) != (None, None):
            raise ValueError("slice() takes no `stop` or `step` for dicts. Give a list of keys.")
        return _filtered(item, fields, keep=True)


@functional_datapipe("flatten")
class Flattener(_FieldEditor):
    """Replace the nested fields at `indices`, by default all, with their contents. It goes one level deep.

    >>> list(IterableWrapper([(1, (2, 3), "ab"), {"a": 1, "b": {"c": 2}}]).flatten())
    [(1, 2, 3, 'ab'), {'a': 1, 'c': 2}]

    A dict opens dicts, and a tuple or list opens tuples and lists. Other iterables become lists. A key that would
    come twice is a ValueError.
    """

    # Tells an empty selection from none, since `indices` is an empty set for both.
    _has_indices = False

    def __init__(self, datapipe: IterDataPipe, indices: Hashable | list[Hashable] | None = None) -> None:
        self.datapipe = datapipe
        self.indices = set() if indices is None else _as_set(indices)
        self._has_indices = indices is not None

    def _opened(self, item: Any) -> set[Hashable]:
        """The keys or positions of the fields to open."""
        kind = dict if isinstance(item, dict) else (tuple, list)
        chosen = _fields("flatten", item, self.indices)
        for field in chosen:
            if isinstance(item[field], (dict, tuple, list)) and not isinstance(item[field], kind):
                inner, outer = type(item[field]).__name__, type(item).__name__
                raise TypeError(f"flatten() cannot open the {inner} at {field!r} into a {outer}. Use `map`.")
        if not (chosen or self._has_indices):
            chosen = set(item if isinstance(item, dict) else range(len(item)))
        return {field for field in chosen if isinstance(item[field], kind)}

    def _edited(self, item: Any) -> Any:
        if isinstance(item, Iterable) and not isinstance(item, (tuple, list, dict)):
            item = list(item)
        opened = self._opened(item)
        if not isinstance(item, dict):
            return _like(
                item, [inner for at, value in enumerate(item) for inner in (value if at in opened else [value])]
            )
        flat = {}
        for key, value in item.items():
            for name, inner in value.items() if key in opened else [(key, value)]:
                if name in flat:
                    raise ValueError(f"flatten() meets the key {name!r} twice. Rename one, or choose `indices`.")
                flat[name] = inner
        return flat
