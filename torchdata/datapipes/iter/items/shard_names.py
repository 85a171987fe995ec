"""Expands patterns for the names of shards, for `shard_expand` and `TarSamples`."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._traits import Traits

_TOKEN = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}|[{},]|[^{},]+")
# Expansion recurses once for each pair of braces.
_MAX_BRACES = 100
_MAX_DIGITS = 100
_MAX_CHARACTERS = 200_000
_SEPARATOR = re.compile(r"(?<=[/@])\[[0-9A-Fa-f:.]*\]|::")
# What stands before the `::` of one of fsspec's chained URLs, such as `simplecache::s3://bucket/a.tar`.
_CHAIN_LINK = re.compile(r"[A-Za-z][A-Za-z0-9_+-]{0,30}\Z|(?:zip|tar|libarchive)://")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")


class _Numbers(NamedTuple):
    low: int
    high: int
    width: int


class _Choice(NamedTuple):
    options: "list[list[_Part]]"


_Part = str | _Numbers | _Choice


def _numbers(low: str, high: str) -> _Numbers:
    if max(len(low), len(high)) > _MAX_DIGITS:
        raise ValueError(f"Cannot expand a range whose bounds have more than {_MAX_DIGITS} digits.")
    if len(low) > len(high):
        fault = "the low bound must be shorter than the high bound, or as long"
    elif len(low) < len(high) and low != "0" and low.startswith("0"):
        fault = "the low bound must not start with 0 unless both bounds have the same number of digits"
    elif int(low) > int(high):
        fault = "bad range, the low bound must not be above the high bound"
    else:
        return _Numbers(int(low), int(high), len(low))
    # Not the whole name: a URL's query or user part may hold credentials.
    raise ValueError(f"Cannot expand {{{low}..{high}}} in the name of a shard: {fault}.")


def _append(parts: list[_Part], more: Iterable[_Part]) -> None:
    for part in more:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)


def _parse(pattern: str) -> list[_Part]:
    if "{" not in pattern:
        return [pattern]
    if len(pattern) > _MAX_CHARACTERS:
        raise ValueError(f"Cannot expand a name of more than {_MAX_CHARACTERS:,} characters. Give a list of names.")
    if pattern.count("{") > _MAX_BRACES:
        raise ValueError(f"Cannot expand a name with more than {_MAX_BRACES} braces. Give a list of names instead.")
    # The options so far of each brace that is open, after those of the whole pattern.
    stack: list[list[list[_Part]]] = [[[]]]
    for token in _TOKEN.finditer(pattern):
        text, inside = token[0], len(stack) > 1
        if token[1]:
            stack[-1][-1].append(_numbers(token[1], token[2]))
        elif text == "{":
            stack.append([[]])
        elif text == "," and inside:
            stack[-1].append([])
        elif text == "}" and inside:
            options = stack.pop()
            _append(stack[-1][-1], [_Choice(options)] if len(options) > 1 else ["{", *options[0], "}"])
        else:
            _append(stack[-1][-1], [text])
    while len(stack) > 1:
        for number, option in enumerate(stack.pop()):
            _append(stack[-1][-1], ["," if number else "{", *option])
    return stack[0][0]


def _split(text: str) -> Iterator[str]:
    """The patterns that `::` joins, as in webdataset. An IPv6 address, a chained URL and a query keep theirs."""
    start = scanned = 0
    in_query = False
    for found in _SEPARATOR.finditer(text):
        in_query = in_query or (bool(_URL.match(text, start)) and "?" in text[scanned : found.start()])
        scanned = found.start()
        if found[0] != "::" or _CHAIN_LINK.match(text, start, found.start()):
            continue
        if start < found.start() and found.end() < len(text) and (not in_query or _URL.match(text, found.end())):
            yield text[start : found.start()]
            start, in_query = found.end(), False
    yield text[start:]


def _names(parts: list[_Part]) -> Iterator[str]:
    # Not with `itertools.product`, which would store each range.
    if not parts:
        yield ""
        return
    last = parts[-1]
    for start in _names(parts[:-1]):
        if isinstance(last, str):
            yield start + last
        elif isinstance(last, _Numbers):
            yield from (start + str(number).zfill(last.width) for number in range(last.low, last.high + 1))
        else:
            yield from (start + name for option in last.options for name in _names(option))


def _count(parts: list[_Part]) -> int:
    return math.prod(
        part.high - part.low + 1 if isinstance(part, _Numbers) else sum(map(_count, part.options))
        for part in parts
        if not isinstance(part, str)
    )


class Pattern:
    """The names that a text stands for. Raises ValueError for a bad range."""

    def __init__(self, text: str) -> None:
        self._alternatives = [_parse(pattern) for pattern in _split(text)]

    def count(self) -> int:
        return sum(map(_count, self._alternatives))

    def __iter__(self) -> Iterator[str]:
        for parts in self._alternatives:
            yield from _names(parts)


@functional_datapipe("shard_expand")
class ShardExpander(Stage[str], sized=False):
    """Expand each `{low..high}` and `{a,b}` in a name, keeping zero padding, and split it at each `::`.

    >>> list(IterableWrapper(["train-{08..10}.tar"]).shard_expand())
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    >>> list(IterableWrapper(["{cats,dogs}/0.tar::birds/0.tar"]).shard_expand())
    ['cats/0.tar', 'dogs/0.tar', 'birds/0.tar']

    Several braces multiply, with the last changing fastest, and they can be nested. Other braces stay as they are,
    and so does the `::` of an IPv6 address or of a chained fsspec URL such as `simplecache::s3://bucket/0.tar`.
    """

    def declare_traits(self) -> Traits:
        return Traits(lists=True, settings={})

    def process_items(self, items: Iterable[str]) -> Iterator[str]:
        for item in items:
            yield from Pattern(os.fspath(item))
