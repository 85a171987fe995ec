"""What fixes a pipeline's order, in a form that holds no code, path or credential, and how two pipelines differ."""

import functools
import itertools
import numbers
import os
import types
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy
import torch

from torchdata.dataloader2._resume import RESTART_HINT
from torchdata.dataloader2._resume.shortcuts import seeks
from torchdata.dataloader2._resume.track import is_skipping_map
from torchdata.dataloader2._resume.values import is_generator
from torchdata.dataloader2._run.passes import Chain, Step
from torchdata.dataloader2._run.profile import stage_name
from torchdata.dataloader2.graph.references import slots_of
from torchdata.dataloader2.graph.settings import seeding_order
from torchdata.dataloader2.graph.utils import has_method, is_pipe
from torchdata.datapipes._torch import ITERATION_ATTRIBUTES
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import is_stock, traits_of
from torchdata.datapipes.utils.topology import upstream_of

# A list of files or rows; a source that seeks; a pipe that has declared its settings; and one that has not.
_LIST, SEEKS, _DECLARED, _UNKNOWN = "list", "seeks", "declared", "unknown"
# For each pipe that has a say in the order: its kind, its name and its settings.
Entry = tuple[str, str, dict[str, Any]]
Outline = tuple[Entry, ...]

# A longer list is counted only so far.
_MOST_LISTED = 2_000_000
# Of a longer list, only about this many entries go into the checksum.
_MOST_NAMED = 20_000
# At most so many folders count as part of a file's name.
_DEEPEST = 8


class Outliner:
    """Outlines one graph, epoch after epoch. Only what may change in between is looked at again."""

    def __init__(self, datapipe: Any) -> None:
        # An entry, or a pipe whose entry is made anew each time.
        self._parts: list[Any] = []
        if not is_pipe(datapipe):
            return
        if seeks(datapipe):
            source = Chain.of(datapipe).source.pipe
            self._parts.append((SEEKS, pipe_name(source), dict(source.fingerprint())))
            return
        nodes, listing = upstream_of(datapipe), set[int]()
        for pipe, inputs in nodes:
            if traits_of(pipe).lists and listing.issuperset(map(id, inputs)):
                listing.add(id(pipe))
        inner = {id(source) for pipe, inputs in nodes if id(pipe) in listing for source in inputs}
        in_main: set[int] = set()
        for pipe, inputs in nodes:
            if (has_method(pipe, "is_replicable") and not pipe.is_replicable()) or in_main.intersection(
                map(id, inputs)
            ):
                in_main.add(id(pipe))
            if id(pipe) not in listing and not inputs:
                self._parts.append(pipe)
            elif id(pipe) not in listing:
                if entry := _entry(pipe, is_source=False):
                    # A batch in each worker is another than a batch of all workers' items.
                    entry[2]["place"] = "the main process" if id(pipe) in in_main else "the workers"
                    self._parts.append(entry)
            elif id(pipe) not in inner:
                self._parts.append(_Listing(pipe) if inputs else _listed(pipe, getattr(pipe, "iterable", pipe)))
        if any(len(inputs) > 1 for _, inputs in nodes):
            # Seeds are dealt by distance from the output, so a map on one branch can give a shuffle another's seed.
            seeded = list(map(id, seeding_order(datapipe)))
            order = [seeded.index(id(pipe)) for pipe, _ in nodes if id(pipe) in seeded]
            self._parts.append((_DECLARED, "the number of stages after each shuffle", {"the order of seeding": order}))

    def outline(self, lists_files: bool = True) -> Outline:
        return tuple(filter(None, (_current(part, lists_files) for part in self._parts)))


class _Listing:
    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe


def _current(part: Any, lists_files: bool) -> Entry | None:
    if type(part) is tuple:
        return part
    if isinstance(part, _Listing):
        return _listed(part.pipe, part.pipe) if lists_files else (_LIST, pipe_name(part.pipe), {})
    return _entry(part, is_source=True)


def _number(value: Any) -> Any:
    """A setting as it is stored. Text may be a path or a secret, so only its checksum is."""
    if isinstance(value, (list, tuple)):
        return list(map(_number, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if value is None or isinstance(value, bool) else f"#{zlib.crc32(repr(value).encode()):08x}"


def _entry(pipe: Any, is_source: bool) -> Entry | None:
    traits, name = traits_of(pipe), pipe_name(pipe)
    if traits.seeks:
        return _DECLARED, name, dict(pipe.fingerprint())
    if (
        (traits.is_one_for_one and not traits.settings)
        or traits.opens
        or traits.syncs
        or is_skipping_map(Step(pipe, traits))
    ):
        return None
    own = {key: value for key, value in vars(pipe).items() if key[0] != "_" and isinstance(value, numbers.Real)}
    settings = {key: _number(value) for key, value in (own if traits.settings is None else traits.settings).items()}
    if is_source:
        # A source that fails here fails in the epoch too, with a better message.
        with suppress(Exception):
            settings["size"] = len(pipe)
    return _UNKNOWN if traits.settings is None and not is_stock(pipe) else _DECLARED, name, settings


def _listed(pipe: Any, items: Iterable[Any]) -> Entry:
    settings: dict[str, Any] = {}
    with suppress(Exception):
        items = list(itertools.islice(pipe, _MOST_LISTED)) if items is pipe else items
        settings["size"] = len(items)  # type: ignore[arg-type]
        items = list(items) if isinstance(items, dict) else items
        sample = items[:: settings["size"] // _MOST_NAMED + 1]  # type: ignore[index]
        fields = [field for row in sample for field in _fields(row)]
        names = iter(_file_names([field for field in fields if isinstance(field, str)]))
        settings["names"] = _checksum(next(names) if isinstance(field, str) else str(field) for field in fields)
    return _LIST, pipe_name(pipe), settings


def _fields(row: Any) -> Iterator[Any]:
    """The text and whole numbers that tell a row from the others. Of a long row, the first few."""
    values = row.values() if isinstance(row, dict) else row if isinstance(row, (list, tuple)) else [row]
    for value in itertools.islice(values, 8):
        if isinstance(value, (str, os.PathLike)):
            yield os.fsdecode(value)
        elif isinstance(value, (int, numpy.integer)):
            yield int(value)


def _file_names(paths: list[str]) -> list[str]:
    """The shortest endings that tell the files apart, so that the data may move and its URLs be signed anew."""
    bare = [path.partition("?")[0] if "://" in path else path for path in paths]
    distinct = len(set(paths))
    parts = [path.replace("\\", "/").rsplit("/", _DEEPEST) for path in (bare if len(set(bare)) == distinct else paths)]
    for depth in range(1, _DEEPEST + 1):
        if len(set(names := ["/".join(each[-depth:]) for each in parts])) == distinct:
            return names
    return paths


def _checksum(names: Iterable[str]) -> int:
    return zlib.crc32("\n".join(names).encode(errors="backslashreplace"))


def unread_lists(outline: Outline) -> list[str]:
    """The names of the pipes whose list of files or rows is not known."""
    return [name for kind, name, settings in outline if kind == _LIST and "names" not in settings]


def check_data(saved: Outline, own: Outline) -> None:
    """For a graph that came with the state: only its data can have changed."""
    for (_, name, then), (_, _, now) in zip(saved, own, strict=False):
        check_size(name, then.get("size"), now.get("size"))
        if then.get("size") == now.get("size") and then.get("names") != now.get("names"):
            warnings.warn(
                f"{name} lists other files than when the state was saved, so the rest of this epoch may miss or "
                f"repeat items.",
                stacklevel=1,
            )


def check_size(name: str, then: int | None, now: int | None) -> None:
    if then is not None and now is not None and then != now:
        difference = f"{name} had {then} items when the state was saved, and now has {now}"
        if now < then:
            raise ValueError(f"The data has become shorter: {difference}. {RESTART_HINT}")
        warnings.warn(f"{difference}, so the rest of this epoch may miss or repeat items.", stacklevel=1)


def size_of(pipe: Any, is_listing: bool) -> int | None:
    entry = _listed(pipe, pipe) if is_listing else _entry(pipe, is_source=True)
    return None if entry is None else entry[2].get("size")


def check_order(saved: Outline, own: Outline) -> None:
    """Raise unless a position in one pipeline means the same in the other."""
    for problem in _differences(saved, own):
        raise ValueError(f"The state does not fit this pipeline: {problem}. Undo that change. {RESTART_HINT}")


def _differences(saved: Outline, own: Outline) -> Iterator[str]:
    missing: Entry = "", "", {}
    for (kind, name, then), (new_kind, new_name, now) in itertools.zip_longest(saved, own, fillvalue=missing):
        if kind == SEEKS != new_kind and name == new_name:
            yield f"{name} is now followed by a stage that holds or numbers items"
        elif kind != new_kind or (name != new_name and kind != _LIST):
            if len(own) == len(saved):
                yield f"{new_name} is where {name} was"
            else:
                yield f"{new_name} has been added" if len(own) > len(saved) else f"{name} has been removed"
        for key in then.keys() & now.keys():
            if then[key] == now[key]:
                continue
            if kind == _LIST:
                sizes = then.get("size"), now.get("size")
                how = "has other names" if sizes[0] == sizes[1] else "had {} entries, and has {}".format(*sizes)
                yield f"the list of files from {new_name} {how}"
            elif kind != _UNKNOWN or key == "size":
                yield f"{name}'s {key} was {then[key]}, and is {now[key]}"
            else:
                warnings.warn(
                    f"{name}.{key} was {then[key]} when the state was saved, and is {now[key]}. If that changes the "
                    f"order or the number of items, the rest of this epoch misses or repeats some.",
                    stacklevel=1,
                )


def first_difference(saved: Any, own: Any) -> str | None:
    """Where two graphs first differ, in anything. It shows no value but a number."""
    graphs = (upstream_of(each) if is_pipe(each) else [] for each in (saved, own))
    for (then, _), (now, _) in itertools.zip_longest(*graphs, fillvalue=(None, None)):
        if then is None or now is None or stage_name(then) != stage_name(now):
            names = ["nothing" if pipe is None else stage_name(pipe) for pipe in (then, now)]
            return f"it has {names[0]} where the loader's has {names[1]}"
        for key, value in vars(now).items():
            before = vars(then).get(key, getattr(type(then), key, value))
            if key not in ITERATION_ATTRIBUTES and not _is_same(before, value, set()):
                values = (
                    f" ({before}, not {value})" if all(isinstance(v, numbers.Real) for v in (before, value)) else ""
                )
                return f"{stage_name(now)} has another `{key}`{values}"
    return None


def _is_same(first: Any, second: Any, seen: set[tuple[int, int]]) -> bool:
    if first is second or is_pipe(first) or is_generator(first) or (id(first), id(second)) in seen:
        return True
    if type(first).__qualname__ != type(second).__qualname__:
        return False
    if isinstance(first, (numpy.ndarray, torch.Tensor)):
        with suppress(Exception):
            return first.shape == second.shape and bool(((first == second) | (first != first)).all())
    with suppress(Exception):
        if (first == second) is True:
            return True
    ours, theirs = _contents(first), _contents(second)
    if ours is None or theirs is None:
        # NaN, and objects such as locks, are never equal to their copies.
        return first != first or type(first).__eq__ is object.__eq__
    seen.add((id(first), id(second)))
    return len(ours) == len(theirs) and all(_is_same(*pair, seen) for pair in zip(ours, theirs, strict=True))


def _contents(value: Any) -> list[Any] | None:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return [value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.CellType):
        return [value.cell_contents] if value != types.CellType() else []
    if isinstance(value, (type, types.ModuleType)):
        return [value.__name__]
    attributes = {**getattr(value, "__dict__", {}), **{slot.__name__: each for slot, each in slots_of(value)}}
    return [attributes] if attributes else None
