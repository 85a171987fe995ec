"""Rewrites the references that a pipe holds to one of its inputs."""

import functools
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from torchdata.datapipes.utils.traverse import DataPipe, traverse_dps

_OPAQUE = (IterDataPipe, MapDataPipe, type, types.ModuleType, types.FunctionType)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def replace_input(pipe: DataPipe, old: DataPipe, new: DataPipe) -> None:
    """Replace each reference from `pipe` to `old`, at any depth of containers and plain objects."""
    _Rewrite(old, new).attributes(pipe)
    if old is not new and id(old) in traverse_dps(pipe)[id(pipe)][1]:
        raise RuntimeError(
            f"{type(pipe).__name__} holds its input {type(old).__name__} in a place where it cannot be replaced. "
            f"Keep inputs in attributes, lists, tuples, sets or dicts."
        )


def slot_descriptors(owner: Any) -> list[Any]:
    classes = [cls for cls in type(owner).__mro__ if "__slots__" in vars(cls)]
    return [slot for cls in classes for slot in vars(cls).values() if type(slot) is types.MemberDescriptorType]


def slots_of(owner: Any) -> Iterator[tuple[Any, Any]]:
    """Each of the object's `__slots__` that is set, with its value."""
    for slot in slot_descriptors(owner):
        with suppress(AttributeError):
            yield slot, slot.__get__(owner)


class _Rewrite:
    def __init__(self, old: DataPipe, new: DataPipe) -> None:
        # By id: each value that has been seen, kept alive, and what stands for it now.
        self._done: dict[int, tuple[Any, Any]] = {id(old): (old, new)}

    def attributes(self, owner: Any) -> None:
        state = getattr(owner, "__dict__", None)
        for name, value in list(state.items()) if type(state) is dict else ():
            if (new := self.value(value)) is not value:
                vars(owner)[name] = new
        for slot, value in slots_of(owner):
            if (new := self.value(value)) is not value:
                slot.__set__(owner, new)

    def value(self, value: Any) -> Any:
        """`value` with the replacement made: in place if it is mutable, else as a copy."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            if not isinstance(value, _OPAQUE):
                self._done[id(value)] = value, self._rebuilt(value)
        return self._done[id(value)][1]

    def _changed(self, parts: Any) -> list[Any] | None:
        before = list(parts)
        after = [self.value(part) for part in before]
        return after if any(a is not b for a, b in zip(after, before, strict=True)) else None

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, dict):
            keys, values = self._changed(value), self._changed(value.values())
            if keys or values:
                entries = list(zip(keys or value, values or value.values(), strict=True))
                value.clear()
                value.update(entries)
        elif isinstance(value, (list, deque, set)):
            if parts := self._changed(value):
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(parts)
        elif isinstance(value, (tuple, frozenset)):
            if parts := self._changed(value):
                return getattr(type(value), "_make", type(value))(parts)
        elif isinstance(value, types.MethodType):
            owner = self.value(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__, value)
        elif isinstance(value, functools.partial) and (
            parts := self._changed([value.func, value.args, value.keywords])
        ):
            return functools.partial(parts[0], *parts[1], **parts[2])
        self.attributes(value)
        return value
