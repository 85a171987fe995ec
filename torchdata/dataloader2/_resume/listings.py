"""Tells whether a list of files is the one that a state was saved with, from nothing but a count and a checksum."""

import itertools
import os
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy

from torchdata.dataloader2._resume import RESTART_HINT
from torchdata.dataloader2._resume.records import Listings
from torchdata.dataloader2._run.passes import Pass
from torchdata.datapipes._chain import Step
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import traits_of

# A longer list is counted only so far.
MOST_LISTED = 2_000_000
# Of a longer list, only about this many entries go into the checksum.
_MOST_NAMED = 20_000
# At most so many folders count as part of a file's name.
_DEEPEST = 8


def lists_in(nodes: list[tuple[Any, list[Any]]]) -> tuple[set[int], set[int]]:
    """By id: the pipes that only list data, such as file names; and those of them that feed no other such pipe."""
    listing: set[int] = set()
    for pipe, inputs in nodes:
        if listing.issuperset(map(id, inputs)) and traits_of(pipe).lists:
            listing.add(id(pipe))
    return listing, listing - {id(source) for pipe, inputs in nodes if id(pipe) in listing for source in inputs}


class Listers:
    """Lists the files as a pass starts, and gives the pass those very lists, so that no store is listed twice."""

    def __init__(self, run: Pass) -> None:
        self._run, last = run, lists_in([(pipe, run.inputs[id(pipe)]) for pipe in run.pipes])[1]
        self._unread: dict[int, Iterator[Any]] = {}
        pipes = [pipe for pipe in run.pipes if id(pipe) in last and run.inputs[id(pipe)]]
        self.found: Listings = tuple(map(self._list, pipes))

    def _list(self, pipe: Any) -> tuple[str, int, int]:
        names: list[Any] = []
        try:
            rest = self._run.read(Step(pipe, self._run.traits[id(pipe)]))
            names.extend(itertools.islice(rest, MOST_LISTED))
        except Exception as error:
            rest = _raising(error)
        self._unread[id(pipe)] = itertools.chain(names, rest)
        return pipe_name(pipe), len(names), names_checksum(names)

    def read(self, source: Step) -> Iterator[Any]:
        """The items of any source."""
        return self._unread.pop(id(source.pipe), None) or self._run.read(source)

    def route(self, bypassed: set[int]) -> None:
        """Serve the pipes that iterate over a list by themselves. Those with an id in `bypassed` do not."""
        run = self._run
        for reader in (pipe for pipe in run.pipes if id(pipe) not in bypassed):
            for source in (pipe for pipe in run.inputs[id(reader)] if id(pipe) in self._unread):
                run.route(reader, source, partial(self.read, Step(source, run.traits[id(source)])))

    def check(self, saved: Listings) -> None:
        for (name, *then), (_, *now) in zip(saved, self.found, strict=False):
            if then != now:
                raise ValueError(f"The state does not fit: {difference(name, then[0], now[0])}. {RESTART_HINT}")


def difference(name: str, then: int | None, now: int | None) -> str:
    how = "has other names" if then == now else f"had {then} entries, and has {now}"
    return f"the list of files from {name} {how}"


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def names_checksum(rows: Any) -> int:
    fields = [field for row in rows[:: len(rows) // _MOST_NAMED + 1] for field in _fields(row)]
    names = iter(_file_names([field for field in fields if isinstance(field, str)]))
    text = "\n".join(next(names) if isinstance(field, str) else str(field) for field in fields)
    return zlib.crc32(text.encode(errors="backslashreplace"))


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
