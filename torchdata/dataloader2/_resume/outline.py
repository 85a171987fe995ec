"""What fixes a replayed pipeline's order, in a form that holds no code, path or credential."""

import itertools
import numbers
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT
from torchdata.dataloader2._resume.listings import MOST_LISTED, difference, lists_in, names_checksum
from torchdata.dataloader2._resume.records import Outline
from torchdata.dataloader2.graph.settings import seeding_order
from torchdata.dataloader2.graph.utils import has_method, is_pipe
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import is_stock, traits_of
from torchdata.datapipes.utils.topology import upstream_of

# A list of files or rows; a pipe that has declared its settings; and one that has not.
LIST, _DECLARED, _UNKNOWN = "list", "declared", "unknown"
Entry = tuple[str, str, dict[str, Any]]


class Outliner:
    """Outlines one graph, epoch after epoch. Only what may change in between is looked at again."""

    def __init__(self, datapipe: Any) -> None:
        # An entry, or a pipe whose entry is made anew each time.
        self._parts: list[Any] = []
        nodes = upstream_of(datapipe) if is_pipe(datapipe) else []
        (listing, last_lists), in_main = lists_in(nodes), set[int]()
        for pipe, inputs in nodes:
            stays = has_method(pipe, "is_replicable") and not pipe.is_replicable()
            if stays or in_main.intersection(map(id, inputs)):
                in_main.add(id(pipe))
            if id(pipe) in last_lists:
                self._parts.append(pipe if inputs else _listed(pipe, getattr(pipe, "iterable", pipe)))
            elif id(pipe) not in listing and not inputs:
                self._parts.append(pipe)
            elif id(pipe) not in listing and (entry := _entry(pipe, is_source=False)):
                # A batch in each worker is another than a batch of all workers' items.
                entry[2]["place"] = "the main process" if id(pipe) in in_main else "the workers"
                self._parts.append(entry)
        if any(len(inputs) > 1 for _, inputs in nodes):
            # Seeds are dealt by distance from the output, so a map on one branch can give a shuffle another's seed.
            seeded = list(map(id, seeding_order(datapipe)))
            order = [seeded.index(id(pipe)) for pipe, _ in nodes if id(pipe) in seeded]
            self._parts.append((_DECLARED, "the number of stages after each shuffle", {"the order of seeding": order}))

    def outline(self, lists_files: bool = False) -> Outline:
        """Files are listed only if asked for, since a position has the lists that its epoch has read."""
        return tuple(filter(None, (_current(part, lists_files) for part in self._parts)))


def _current(part: Any, lists_files: bool) -> Entry | None:
    if type(part) is tuple:
        return part
    if traits_of(part).lists:
        return _listed(part, part) if lists_files else (LIST, pipe_name(part), {})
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
        # Its plan has the rest.
        return _DECLARED, name.lstrip("_"), {}
    if (traits.is_one_for_one and not traits.settings) or traits.opens or traits.syncs or traits.is_skipping_map:
        return None
    own = {key: value for key, value in vars(pipe).items() if key[0] != "_" and isinstance(value, numbers.Real)}
    settings = {key: _number(value) for key, value in (own if traits.settings is None else traits.settings).items()}
    if is_source:
        # A source that fails here fails in the epoch too, with a better message.
        with suppress(Exception):
            settings["size"] = len(pipe)
    return _UNKNOWN if traits.settings is None and not is_stock(pipe) else _DECLARED, name, settings


def _listed(pipe: Any, items: Any) -> Entry:
    settings: dict[str, Any] = {}
    with suppress(Exception):
        items = list(itertools.islice(pipe, MOST_LISTED)) if items is pipe else items
        settings["size"] = len(items)
        settings["names"] = names_checksum(list(items) if isinstance(items, dict) else items)
    return LIST, pipe_name(pipe), settings


def size_of(pipe: Any, is_listing: bool) -> int | None:
    entry = _listed(pipe, pipe) if is_listing else _entry(pipe, is_source=True)
    return None if entry is None else entry[2].get("size")


def check_order(saved: Outline, own: Outline, is_own_rank: bool = True) -> None:
    """Raise unless a position in one pipeline means the same in the other."""
    for problem in _differences(saved, own, is_own_rank):
        raise ValueError(f"The state does not fit this pipeline: {problem}. Undo that change. {RESTART_HINT}")


def _differences(saved: Outline, own: Outline, is_own_rank: bool) -> Iterator[str]:
    missing: Entry = "", "", {}
    for (kind, name, then), (new_kind, new_name, now) in itertools.zip_longest(saved, own, fillvalue=missing):
        if name != new_name and not kind == new_kind == LIST:
            if len(own) == len(saved):
                yield f"{new_name} is where {name} was"
            else:
                yield f"{new_name} has been added" if len(own) > len(saved) else f"{name} has been removed"
        for key in (key for key in then if now.get(key, then[key]) != then[key]):
            change = f"{name}'s {key} was {then[key]}, and is {now[key]}"
            if kind == LIST:
                yield difference(new_name, then.get("size"), now.get("size"))
            elif kind != _UNKNOWN or key == "size":
                yield change
            elif is_own_rank:
                # On another rank, a pipe of the user's may well hold that rank's number.
                yield f"{change} (if that has no say in the order, declare the pipe's `settings` without it)"
