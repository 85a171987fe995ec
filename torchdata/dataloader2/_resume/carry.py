"""What users' pipes and functions carry from one epoch into the next: a counter, a generator, a list that is reordered.

A resumed loader starts from the graph as it was built, so it has to be told what earlier epochs changed.
"""

import collections
import enum
import functools
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torchdata.dataloader2._resume.values import MAX_BYTES, Encoded, TooLarge, decode, encode
from torchdata.dataloader2.graph.utils import is_pipe, is_stock
from torchdata.datapipes._torch import ITERATION_ATTRIBUTES
from torchdata.datapipes.utils.topology import upstream_of

# The way from a pipe or hook, by its number, to one variable.
Path = tuple[Any, ...]
# The pickled value of each variable that has changed; None if it is too large to save.
Changes = dict[Path, bytes | None]

_MAX_VARIABLES = 10_000
_MAX_DEPTH = 6
# A container that holds more objects than this is data, and is not searched for variables.
_MAX_SEARCHED = 64

_NONE = encode(None)
_UNSET = {_NONE, encode(False), encode(True), encode("")}


class Carry:
    """The variables of a graph and its hooks, compared with their values when this object was made."""

    def __init__(self, datapipe: Any, hooks: Iterable[Any] = ()) -> None:
        pipes = [pipe for pipe, _ in upstream_of(datapipe)] if is_pipe(datapipe) else []
        roots = [*enumerate(pipes), *((-1 - number, hook) for number, hook in enumerate(hooks))]
        self._roots = {number: root for number, root in roots if _may_change(root)}
        self._first = self._read()

    def __bool__(self) -> bool:
        return bool(self._roots)

    def changes(self) -> Changes:
        now = self._read()
        # Objects made since the start, such as connections: a new process makes its own.
        made = {path for path, value in now.items() if _is_object(value) and not _is_object(self._first.get(path, b""))}
        # A flag beside one, or a name for it, says that it is there, and in a new process it is not.
        set_up = {path[:-1] for path in made}
        changes: Changes = {}
        for path, value in now.items():
            first = self._first.get(path, _NONE)
            if value == first or any(path[:length] in made for length in range(2, len(path))):
                continue
            if isinstance(value, bytes) and not (path[:-1] in set_up and first in _UNSET):
                changes[path] = value
            elif isinstance(value, TooLarge) and isinstance(first, TooLarge):
                changes[path] = None
        return changes

    def restore(self, changes: Changes) -> None:
        """Give each variable its value from `changes`, or else its first one."""
        now = self._read()
        wanted = {path: value for path, value in self._first.items() if isinstance(value, bytes)} | changes
        for path, value in wanted.items():
            if value is None:
                root = type(self._roots.get(path[0])).__name__
                warnings.warn(
                    f"{root}.{'.'.join(map(str, path[1:]))} had changed in earlier epochs, but is over "
                    f"{MAX_BYTES} bytes and was not saved. The resumed run may differ from the saved one.",
                    stacklevel=2,
                )
            elif value != now.get(path):
                owner = functools.reduce(
                    lambda owner, key: _parts(owner).get(key), path[1:-1], self._roots.get(path[0])
                )
                _assign(owner, path[-1], decode(value, _parts(owner).get(path[-1])))

    def _read(self) -> dict[Path, Encoded]:
        seen: set[int] = set()
        found = (entry for number, root in self._roots.items() for entry in _variables(root, (number,), seen))
        return dict(entry for entry, _ in zip(found, range(_MAX_VARIABLES), strict=False))


def _is_object(value: Encoded) -> bool:
    return not isinstance(value, bytes)


def _variables(owner: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Encoded]]:
    if id(owner) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(owner))
    for key, value in _parts(owner).items():
        if not is_pipe(value):
            pickled = encode(value)
            yield (*path, key), pickled
            if pickled is None:
                yield from _variables(value, (*path, key), seen)


def _parts(owner: Any) -> dict[Any, Any]:
    """The values that `owner` holds, by name or index."""
    if is_pipe(owner):
        state = vars(owner).copy()
        if not is_stock(owner):
            return {name: value for name, value in state.items() if name not in ITERATION_ATTRIBUTES}
        carried = getattr(type(owner), "_carried", ())
        return {
            name: value
            for name, value in state.items()
            if name in carried or (not name.startswith("_") and not is_pipe(value) and _may_change(value))
        }
    if isinstance(owner, (list, tuple, dict)):
        if len(owner) > _MAX_SEARCHED:
            return {}
        entries = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return {key: value for key, value in list(entries) if type(key) in (str, int)}
    if isinstance(owner, functools.partial):
        return {name: getattr(owner, name) for name in ("func", "args", "keywords")}
    if isinstance(owner, types.MethodType):
        return {"__self__": owner.__self__}
    if isinstance(owner, types.FunctionType):
        return dict(enumerate(owner.__closure__ or ()))
    if isinstance(owner, types.CellType):
        return {"cell_contents": owner.cell_contents} if owner != types.CellType() else {}
    if isinstance(owner, (type, types.ModuleType, enum.Enum)):
        return {}
    return dict(getattr(owner, "__dict__", ()))


def _may_change(value: Any) -> bool:
    """Whether this is a user's pipe, object or closure, or holds one. Containers count as data."""
    if isinstance(value, (list, tuple, dict, type, types.ModuleType, enum.Enum)):
        return False
    if isinstance(value, types.FunctionType) or (is_pipe(value) and is_stock(value)):
        return bool(_parts(value))
    return hasattr(value, "__dict__")


def _assign(owner: Any, key: Any, value: Any) -> None:
    """Set a variable: in place where possible, since other objects may share it."""
    old: Any = _parts(owner).get(key)
    if value is old:
        return
    if type(old) is type(value) and isinstance(old, (list, dict, set, collections.deque)):
        old.clear()
        getattr(old, "update" if isinstance(old, (dict, set)) else "extend")(value)
    elif isinstance(owner, (list, dict)):
        owner[key] = value
    elif isinstance(owner, types.CellType):
        owner.cell_contents = value
    elif isinstance(owner, functools.partial) or not hasattr(owner, "__dict__"):
        # A tuple cannot change, but the list in it can.
        for index, part in enumerate(value if isinstance(old, tuple) else ()):
            _assign(old, index, part)
    else:
        vars(owner)[key] = value
