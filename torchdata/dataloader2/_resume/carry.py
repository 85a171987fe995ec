"""What users' pipes and functions carry from one epoch into the next: a counter, a generator, a list that is reordered.

A resumed loader starts from the graph as it was built, so it has to be told what earlier epochs changed. An object with
`state_dict` and `load_state_dict` is asked. Any other is searched for variables.
"""

import collections
import enum
import functools
import itertools
import pathlib
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchdata.dataloader2._resume import RESTART_HINT, values
from torchdata.dataloader2._resume.values import Encoded, TooLarge
from torchdata.dataloader2.graph.references import slot_descriptors, slots_of
from torchdata.dataloader2.graph.utils import is_pipe
from torchdata.datapipes._torch import ITERATION_ATTRIBUTES
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import declares_state, is_stock, traits_of
from torchdata.datapipes.iter.seeking.source import Seekable
from torchdata.datapipes.utils.topology import upstream_of

# The way to one variable from a pipe or hook. The path begins with its name, or with its number in the graph.
Path = tuple[Any, ...]
# The pickled value of each variable that has changed; None if it could not be saved.
Changes = dict[Path, bytes | None]

# The last step in the path of a declared state.
DECLARED = "state_dict()"

_MAX_VARIABLES = 10_000
_MAX_DEPTH = 6
# A container that holds more objects than this is data, and is not searched for variables.
_MAX_SEARCHED = 64
# So many entries stand for a container that is too large to save.
_SAMPLE = 256

# The name under which the loader itself carries the seeds of later passes.
_SEED_STREAM = f"hook {zlib.crc32(b'SeedStream'):x} 1"

_NONE = values.encode(None)
_UNSET = {_NONE, values.encode(False), values.encode(True), values.encode("")}


def matters(path: Path, value: bytes | None) -> bool:
    """Whether losing this change could alter more than which random numbers are drawn."""
    return not (path[0] == _SEED_STREAM or (value is not None and values.is_encoded_generator(value)))


def described(path: Path) -> str:
    root = path[0].partition(" ")[0] if isinstance(path[0], str) else f"pipe {path[0]}"
    return ".".join([root, *map(str, masked(path)[1:])])


def masked(path: Path) -> Path:
    """The path without keys of dicts that are no names, since those may be URLs or tokens."""
    return path[0], *(
        key if not isinstance(key, str) or key == DECLARED or values.is_name(key) else "..." for key in path[1:]
    )


def _pipes(datapipe: Any) -> list[Any]:
    return [pipe for pipe, _ in upstream_of(datapipe)] if is_pipe(datapipe) else []


def _in_windows(datapipe: Any) -> set[int]:
    windows = [pipe for pipe in _pipes(datapipe) if isinstance(pipe, Seekable) and not pipe.cursor_is_count]
    return {id(inner) for pipe in windows for inner in _pipes(pipe)}


def _roots(datapipe: Any, hooks: Iterable[Any]) -> dict[int, Any]:
    # A user's own stage runs afresh for each window, but a function that a stock stage calls lasts. A source that seeks
    # keeps all that it needs in its plan.
    inner = _in_windows(datapipe)
    roots = [(number, pipe) for number, pipe in enumerate(_pipes(datapipe)) if id(pipe) not in inner or is_stock(pipe)]
    roots += [(-1 - number, hook) for number, hook in enumerate(hooks)]
    return {number: root for number, root in roots if not isinstance(root, Seekable) and _may_change(root)}


def may_carry(datapipe: Any) -> bool:
    return bool(_roots(datapipe, ()))


class Carry:
    """The variables of a graph and its hooks, compared with their values when this object was made."""

    def __init__(self, datapipe: Any, hooks: Iterable[Any] = ()) -> None:
        self._roots: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        seen: collections.Counter[str] = collections.Counter()
        for number, root in _roots(datapipe, hooks).items():
            seen[kind := _kind(root)] += 1
            name = self._names[number] = f"{kind} {seen[kind]}"
            self._roots[name] = root
        inner = _in_windows(datapipe)
        self._within_windows = {name for name, root in self._roots.items() if id(root) in inner}
        # For each large container: something to compare it with, and its encoded form.
        self._tables: dict[Path, tuple[Any, Encoded]] = {}
        self._first: dict[Path, Encoded] = {}
        self._first = self._read()

    def __bool__(self) -> bool:
        return bool(self._roots)

    def changes(self) -> Changes:
        if not self._roots:
            return {}
        now = self._read()
        # Objects made since the start, such as connections. A new process makes its own.
        made = {path for path, value in now.items() if value is None and self._first.get(path, b"") is not None}
        # A flag such as `is_open` beside such an object must stay unset, or the new process would not make it.
        set_up = {path[:-1] for path in made} | {path[:-1] for path in now if self._has_loaded(path, now[path])}
        changes: Changes = {}
        for path, value in now.items():
            first = self._first.get(path, _NONE)
            if value is None or value == first or any(path[:length] in made for length in range(2, len(path))):
                continue
            if isinstance(value, TooLarge):
                changes[path] = None
            elif not (path[:-1] in set_up and first in _UNSET):
                changes[path] = value
        return changes

    def _has_loaded(self, path: Path, value: Encoded) -> bool:
        return isinstance(value, TooLarge) and isinstance(self._first.get(path, _NONE), bytes)

    def has_run_ahead(self, before: Changes, after: Changes) -> bool:
        """Whether a variable has changed within windows, which read their samples long before the last output."""
        paths = (path for path in before | after if path[0] in self._within_windows)
        return any(before.get(path, b"") != after.get(path, b"") for path in paths)

    def differing(self, before: Changes, after: Changes) -> tuple[str, ...]:
        """The names of the variables that are not the same in both, but for random generators."""
        paths = (path for path in before | after if before.get(path, b"") != after.get(path, b""))
        return tuple(described(path) for path in paths if matters(path, after.get(path)))

    def restore(self, changes: Changes, may_lose: bool = False) -> None:
        """Give each variable its value from `changes`, or else its first one. Raises if one cannot be restored."""
        now = self._read()
        wanted: Changes = {path: value for path, value in self._first.items() if isinstance(value, bytes)}
        wanted |= {(self._names.get(path[0], path[0]), *path[1:]): value for path, value in changes.items()}
        for path, value in wanted.items():
            if value is not None and value == now.get(path):
                continue
            owner = functools.reduce(lambda owner, key: _parts(owner).get(key), path[1:-1], self._roots.get(path[0]))
            is_gone = owner is None or (path[-1] == DECLARED and not declares_state(owner))
            if value is None or is_gone:
                if not may_lose and matters(path, value) and (value is None or value != self._first.get(path)):
                    raise lost(path, is_saved=value is not None)
            elif path[-1] != DECLARED:
                _assign(owner, path[-1], values.decode(value, _parts(owner).get(path[-1])))
            elif value != _NONE:
                owner.load_state_dict(values.decode(value))  # type: ignore[union-attr]

    def _read(self) -> dict[Path, Encoded]:
        seen: set[int] = set()
        found = (entry for name, root in self._roots.items() for entry in self._variables(root, (name,), seen))
        return dict(itertools.islice(found, _MAX_VARIABLES))

    def _variables(self, owner: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Encoded]]:
        if id(owner) in seen or len(path) > _MAX_DEPTH:
            return
        seen.add(id(owner))
        if declares_state(owner):
            yield (*path, DECLARED), self._asked(owner)
            return
        for key, value in _parts(owner).items():
            if not is_pipe(value):
                pickled = self._encoded((*path, key), value)
                yield (*path, key), pickled
                if pickled is None:
                    yield from self._variables(value, (*path, key), seen)

    def _asked(self, owner: Any) -> Encoded:
        try:
            return values.encode_declared(owner.state_dict())
        except Exception:
            # Many have no state until they have run, and a job that never saves must not fail for it.
            return TooLarge(0) if self._first else _NONE

    def _encoded(self, path: Path, value: Any) -> Encoded:
        """A table of rows is pickled once. After that, it is compared with a copy until it changes."""
        if type(value) not in (list, tuple, dict, set) or len(value) <= _MAX_SEARCHED:
            return values.encode(value)
        if path in self._tables:
            copy, encoded = self._tables[path]
            try:
                if copy == _comparable(value, encoded):
                    return encoded
            except Exception:  # Arrays do not compare to a bool.
                pass
        encoded = values.encode(value)
        if isinstance(encoded, TooLarge):
            sample = _comparable(value, encoded)
            stored = values.encode(sample)
            copy = values.decode(stored) if isinstance(stored, bytes) else sample
            # The checksum of the start alone would miss a change further on.
            encoded = TooLarge(zlib.crc32(stored if isinstance(stored, bytes) else b"", encoded.checksum_of_start))
            self._tables[path] = copy, encoded
        elif encoded is not None:
            self._tables[path] = _comparable(values.decode(encoded), encoded), encoded
        return encoded


def _comparable(table: Any, encoded: Encoded) -> Any:
    """The table in a form that is equal only if its order is too; a sample of it, if it is too large."""
    entries = table.items() if type(table) is dict else table
    if not isinstance(encoded, TooLarge):
        return list(entries) if type(table) is dict else table
    is_indexed = type(table) in (list, tuple)
    return len(table), list(table[:: len(table) // _SAMPLE + 1] if is_indexed else itertools.islice(entries, _SAMPLE))


def lost(path: Path, is_saved: bool) -> ValueError:
    if is_saved:
        reason = "is no longer in the pipeline"
    elif path[-1] == DECLARED:
        reason = "was not saved: it raised, or holds more than numbers, text, containers, arrays and CPU tensors"
    else:
        reason = "was not saved: it is over 1 MiB, or holds text, which may be a credential"
    return ValueError(
        f"{described(path)} had changed, but {reason}. So the resumed run could differ from the saved one. To decide "
        f"what is saved, give its object `state_dict` and `load_state_dict`. {RESTART_HINT}"
    )


def _kind(root: Any) -> str:
    """A name for a pipe or hook that stays the same when other stages are added, and that gives away no code."""
    functions = traits_of(root).functions if is_pipe(root) else (root,)
    while any(isinstance(fn, functools.partial) for fn in functions):
        functions = tuple(getattr(fn, "func", fn) if isinstance(fn, functools.partial) else fn for fn in functions)
    names = "".join(getattr(fn, "__name__", type(fn).__name__) for fn in functions)
    return f"{pipe_name(root) if is_pipe(root) else 'hook'} {zlib.crc32(names.encode()):x}"


def _parts(owner: Any) -> dict[Any, Any]:
    """The values that `owner` holds, by name or index."""
    if isinstance(owner, (type, types.ModuleType, enum.Enum)):
        return {}
    if isinstance(owner, functools.partial):
        return {name: getattr(owner, name) for name in ("func", "args", "keywords")}
    if isinstance(owner, types.MethodType):
        return {"__self__": owner.__self__}
    if isinstance(owner, types.FunctionType):
        return dict(enumerate(owner.__closure__ or ()))
    if isinstance(owner, types.CellType):
        return {"cell_contents": owner.cell_contents} if owner != types.CellType() else {}
    parts: dict[Any, Any] = dict(getattr(owner, "__dict__", ()))
    if isinstance(owner, torch.nn.Module):
        # A closure may share the model with the training loop, which saves it.
        return {name: value for name, value in parts.items() if name not in ("_buffers", "_parameters")}
    if is_pipe(owner) and is_stock(owner):
        carried = getattr(type(owner), "_carried", ())
        return {
            name: value
            for name, value in parts.items()
            if name in carried or (not name.startswith("_") and name != "reset" and _is_users(value))
        }
    parts.update((slot.__name__, value) for slot, value in slots_of(owner))
    if is_pipe(owner):
        # What torch's pipes and ours keep while they run is none of a subclass's business.
        left_out = {*ITERATION_ATTRIBUTES, *getattr(owner, "_run_state", ())}
        if any(is_stock(cls) and "set_shuffle" in vars(cls) for cls in type(owner).__mro__):
            left_out |= {"_buffer", "_rng", "_seed", "reset"}
        return {name: value for name, value in parts.items() if name not in left_out}
    if isinstance(owner, (list, tuple, dict)):
        parts = {"__dict__": vars(owner)} if hasattr(owner, "__dict__") else {}
        entries = () if len(owner) > _MAX_SEARCHED else owner.items() if isinstance(owner, dict) else enumerate(owner)
        parts.update((key, value) for key, value in list(entries) if type(key) in (str, int))
    return parts


def _is_setting(value: Any) -> bool:
    """Ask this before `is_pipe`, which asks every subclass of an abstract class about each type that is new to it."""
    plain = (type(None), bool, int, float, str, bytes, list, tuple, dict)
    return type(value) in plain or isinstance(value, (type, types.ModuleType, enum.Enum))


def _is_users(value: Any) -> bool:
    if _is_setting(value):
        return False
    return (isinstance(value, types.FunctionType) or not is_pipe(value)) and _may_change(value)


def _may_change(value: Any) -> bool:
    """Whether this is a user's pipe, object or closure, or holds one. Containers that cannot be called are data."""
    if _is_setting(value):
        return False
    if isinstance(value, (list, tuple, dict)):
        return callable(value)
    if type(value) is functools.partial:
        constants = (type(None), int, float, str, bytes, pathlib.PurePath)
        arguments = (*value.args, *value.keywords.values())
        return _may_change(value.func) or not all(isinstance(each, constants) for each in arguments)
    if isinstance(value, types.FunctionType) or (is_pipe(value) and is_stock(value)):
        return bool(_parts(value))
    return hasattr(value, "__dict__") or (callable(value) and hasattr(type(value), "__slots__"))


def _assign(owner: Any, key: Any, value: Any) -> None:
    """Set a variable: in place where possible, since other objects may share it."""
    old: Any = _parts(owner).get(key)
    if value is old:
        return
    if type(old) is type(value) and isinstance(old, (list, dict, set, collections.deque)):
        old.clear()
        getattr(old, "update" if isinstance(old, (dict, set)) else "extend")(value)
    elif any(slot.__name__ == key for slot in slot_descriptors(owner)):
        object.__setattr__(owner, key, value)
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
