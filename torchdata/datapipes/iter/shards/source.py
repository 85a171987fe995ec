"""What the sharded sources share: their arguments, plans, subsets and lookup. A format does the rest."""

import copy
import itertools
import math
import operator
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np

from torchdata.datapipes._hashing import Integers
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.items.repetition import Cycler
from torchdata.datapipes.iter.seeking.mix import _Cycler
from torchdata.datapipes.iter.seeking.source import SKIPPED, Cursor, Pairs, Plan, SeekableSource, share_of
from torchdata.datapipes.iter.shards import first_order
from torchdata.datapipes.iter.shards.cache import BLOCK_BYTES
from torchdata.datapipes.iter.shards.counting import find_counts
from torchdata.datapipes.iter.shards.format import Format, Sample
from torchdata.datapipes.iter.shards.index import MAX_SAMPLES
from torchdata.datapipes.iter.shards.locations import Location, find_shards, patterns_in
from torchdata.datapipes.iter.shards.order import VERSION, Line, Stretch, choose_stretch, round_length, with_tiles
from torchdata.datapipes.iter.shards.plan import divided_anew, spans_of
from torchdata.datapipes.iter.shards.shard_set import _ShardSet
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.utils.arguments import as_integer, at_least

Self = TypeVar("Self", bound="ShardedSource")


class ShardedSource(SeekableSource[Sample]):
    """Samples that lie in shards with known counts. A subclass supplies `_format`."""

    cursor_is_count = True
    _run_state = (*SeekableSource._run_state, "_skipped")
    # `shuffle` is the name of a method of every pipe, too.
    _unlisted = ("shuffle",)
    # The search for a pipe's inputs, which each epoch starts with, can pass over these attributes.
    _pipeless = ("_sets",)
    _format: Format
    # The source's own shards, and then those that have been joined to it, with the field that holds each one's keys.
    _sets: tuple[_ShardSet, ...]
    _key_fields: tuple[str, ...] = ()
    # Over all passes.
    _skipped = 0

    def __init__(
        self,
        shards: Location | Iterable[Location],
        *,
        shuffle: bool = False,
        buffer_size: int | None = None,
        counts: Mapping[str, int] | Location | None = None,
        epoch_size: int | None = None,
        cache: Location | None = None,
        cache_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "warn"] = "raise",
    ) -> None:
        name = self._format.pipe
        if shuffle not in (True, False):
            raise TypeError(f"{name}' `shuffle` must be True or False, but got {shuffle!r}. See `buffer_size`.")
        if on_error not in ("raise", "warn"):
            raise ValueError(f"{name}' `on_error` must be 'raise' or 'warn', but got {on_error!r}.")
        if not (storage_options is None or isinstance(storage_options, Mapping)):
            raise TypeError(f"{name}' `storage_options` must be a mapping, but got a {type(storage_options).__name__}.")
        self._shuffle = bool(shuffle)
        self.buffer_size = None if buffer_size is None else at_least(1, name, "buffer_size", buffer_size)
        self.epoch_size = None if epoch_size is None else at_least(1, name, "epoch_size", epoch_size)
        if (self.epoch_size or 0) > MAX_SAMPLES:
            raise ValueError(f"{name}' `epoch_size` must be at most {MAX_SAMPLES:,}. For no end, use `cycle()`.")
        own_cache, options, tolerant = _cache(name, cache, cache_bytes), dict(storage_options or {}), on_error == "warn"
        patterns = patterns_in(shards, name)
        locations = find_shards(patterns, options, self._format.suffixes, name)
        found, summary = find_counts(
            self._format, locations, patterns, counts, storage_options=options, tolerant=tolerant
        )
        table = _ShardTable(locations, found)
        self._sets = (_ShardSet(self._format, table, _Subset(), options, own_cache, summary, tolerant),)

    def declare_traits(self) -> Traits:
        drops = any(each.tolerant for each in self._sets)
        return replace(super().declare_traits(), drops=drops, skipped=lambda: self._skipped)

    def set_shuffle(self: Self, shuffle: bool = True) -> Self:
        """Turn shuffling on or off, and return the pipe."""
        self._shuffle = bool(shuffle)
        return self

    @property
    def is_random(self) -> bool:
        return self._shuffle

    @property
    def total(self) -> int:
        """The number of samples in one pass, over all ranks and workers."""
        return len(self._sets[0])

    def __len__(self) -> int:
        return len(share_of(self.total and (self.epoch_size or self.total), *self.share))

    def cycle(self, count: int | None = None) -> Any:
        """Repeat the source. Without `count` it never ends, and still resumes at once on any ranks and workers."""
        return _Cycler(self) if count in (None, math.inf) and self.total else Cycler(self, count)

    def split(self: Self, *parts: float, seed: int = 0) -> list[Self]:
        """Disjoint sources with these parts of the samples, each spread evenly over the data.

        The parts are fractions that add up to 1, or numbers of samples that add up to `total`. Which samples they get
        depends only on the parts, `total` and `seed`.
        """
        name, total = type(self).__name__, self.total
        is_valid = parts and all(isinstance(part, Real) and 0 <= float(part) < math.inf for part in parts)
        if not (is_valid and (math.isclose(sum(parts), 1) or sum(parts) == total > 0)):
            raise ValueError(
                f"{name}.split takes fractions that add up to 1, as in `split(0.9, 0.1)`, or numbers of samples that "
                f"add up to {total:,}, but got {parts}."
            )
        sums = list(itertools.accumulate(Fraction(float(part)) for part in parts))
        sizes = [b - a for a, b in itertools.pairwise([0, *(round(each / sums[-1] * total) for each in sums)])]
        subsets = [each.subset.split(sizes, total, as_integer(name, "seed", seed)) for each in self._sets]
        return [self._narrowed(own) for own in zip(*subsets, strict=True)]

    def select(self: Self, numbers: Iterable[int]) -> Self:
        """A source of the samples with these numbers, in stored order. It also takes one bool for each sample."""
        name, total = type(self).__name__, self.total
        chosen = np.asarray(numbers if hasattr(numbers, "__array__") else list(numbers))
        if chosen.dtype == bool and chosen.shape == (total,):
            chosen = np.flatnonzero(chosen)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise TypeError(f"{name}.select takes a list of whole numbers, or one bool for each of {total:,} samples.")
        chosen = np.sort(chosen).astype(np.int64)
        if chosen.size and not 0 <= chosen[0] <= chosen[-1] < total:
            raise IndexError(f"{name}.select takes numbers from 0 to {total - 1:,}, not {chosen[0]} to {chosen[-1]}.")
        if (twice := chosen[1:][np.diff(chosen) == 0]).size:
            raise ValueError(f"{name}.select got the number {twice[0]} twice. To repeat samples, use a `Mix`.")
        return self._narrowed([each.subset.select(chosen) for each in self._sets])

    def _narrowed(self: Self, subsets: Sequence[_Subset]) -> Self:
        source = copy.copy(self)
        source._sets = tuple(each.narrowed(subset) for each, subset in zip(self._sets, subsets, strict=True))
        # An epoch of the whole's size would repeat the samples of a small part, such as one for validation.
        if source.total < (self.epoch_size or 0) <= self.total:
            source.epoch_size = None
        return source

    def join(self: Self, other: "ShardedSource", *, on: str = "__key__") -> Self:
        """A source whose samples also have the fields of `other`'s, which replace fields of the same name.

        Both must have the same keys in the same stored order, however they are cut into shards. The key of a tar sample
        is its name without the shard's. A row of Parquet or JSON Lines has its key in the field `on`.
        """
        name = type(self).__name__
        if not isinstance(other, ShardedSource):
            raise TypeError(f"{name}.join takes another sharded source, but got a {type(other).__name__}.")
        if other.total != self.total:
            raise ValueError(
                f"{name}.join needs the same keys in both, but has {self.total} and {other.total} samples."
            )
        source = copy.copy(self)
        source._sets = (*self._sets, *other._sets)
        source._key_fields = (*(self._key_fields or [on]), *(other._key_fields or [on]))
        return source

    def keys(self) -> Iterator[str]:
        """The key of each sample, in stored order."""
        return self._sets[0].keys()

    def __getitem__(self, which: int | str) -> Sample:
        """One sample, by its number in stored order or by its key."""
        number = self._sets[0].number_of(which) if isinstance(which, str) else operator.index(which)
        if not -self.total <= number < self.total:
            raise IndexError(f"This {type(self).__name__} has {self.total:,} samples, and so none numbered {number}.")
        number %= self.total
        if (sample := self._joined(number, [each.sample(number) for each in self._sets])) is None:
            raise LookupError(f"Sample {number} of this {type(self).__name__} is damaged.")
        return sample

    def _joined(self, number: int, parts: Sequence[Sample | None]) -> Sample | None:
        if len(parts) == 1 or any(part is None for part in parts):
            return parts[0] if len(parts) == 1 else None
        joined, keys = Sample(), []
        for part, shards, field in zip(parts, self._sets, self._key_fields, strict=True):
            assert part is not None
            if (key := part.get("__key__", part.get(field))) is None:
                raise ValueError(
                    f"join finds no field {field!r} in the row. Name the one with its key, as in `on='id'`."
                )
            keys.append(shards.short_key(str(key), shards.place_of(number)[0]))
            if keys[-1] != keys[0]:
                raise ValueError(
                    f"join finds the key {shown_key(keys[0])!r} in one source and {shown_key(keys[-1])!r} in the "
                    f"other, at sample {number}. Both need the same keys in the same order."
                )
            joined |= {name: value for name, value in part.items() if name != "__key__" or name not in joined}
        return joined

    @property
    def _ordered(self) -> _ShardSet:
        """The shards that the order is made for. Those that can only be read forwards must have their way."""
        return min(self._sets, key=lambda each: (each.table.units.all(), (each.table.units == 1).all()))

    def fingerprint(self) -> dict[str, Any]:
        """Digests of the data, without its location."""
        return {**self._ordered.table.fingerprint(), "subsets": self._ordered.subset.checksum}

    def _difference(self, plan: Plan) -> str | None:
        own = self.fingerprint()
        return next((what for what, value in plan["data"].items() if own.get(what, value) != value), None)

    def fits(self, plan: Plan) -> bool:
        """Whether the plan was made for this data."""
        return self._difference(plan) is None

    def _check_data(self, plan: Plan) -> None:
        name = type(self).__name__
        if plan["order"] > VERSION:
            raise ValueError(f"A newer release has saved this position in {name}. Upgrade to resume it.")
        if what := self._difference(plan):
            raise ValueError(
                f"{name} has other shards than when the state was saved: their {what} differ. It had "
                f"{plan['total']:,} samples, and has {self.total:,}."
            )

    def _stretch(self, start: int, length: int, workers: int, seed: int, part: float = 1) -> Stretch:
        sizes = [each.table.sample_bytes for each in self._sets]
        longest = round_length(None if None in sizes else sum(sizes), self.buffer_size, part)  # type: ignore[arg-type]
        shards, own_seed = self._ordered, seed if self._shuffle else None
        return choose_stretch(shards.table, shards.subset, Stretch(start, length, workers, own_seed, longest), part)

    def _plan_of(self, stretch: Stretch, **entries: Any) -> Plan:
        known = {"order": VERSION, "data": self.fingerprint(), "total": self.total, "workers": stretch.workers}
        return {**known, "stretches": [list(stretch)], **entries}

    def plan(self, seed: int, workers: int, last: Plan | None) -> Plan:
        stretch = self._stretch(0, self.total and (self.epoch_size or self.total), workers, seed)
        before = Stretch(*last["stretches"][-1]) if self.epoch_size and last and self.fits(last) else None
        if before and self.total and (before.seed is None) == (stretch.seed is None):
            stretch = stretch._replace(start=before.start + before.length)
            if stretch.start % self.total:
                # The pass is unfinished, so its order stays, whatever the seed and the layout are now.
                stretch = stretch._replace(seed=before.seed, block=before.block, group=before.group, units=before.units)
                stretch = with_tiles(self._ordered.table, self._ordered.subset, stretch)
        return self._plan_of(stretch, left=[stretch.start, stretch.start + stretch.length], next_pass=None)

    def _later_pass(self, last: Plan) -> Plan:
        return super()._later_pass(last) if last["order"] == VERSION else first_order.later_pass(last)

    def seek(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        self._check_data(plan)
        return plan if workers == plan["workers"] else self.divide_rest(plan, cursors, workers)

    def divide_rest(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        self._check_data(plan)
        return divided_anew(plan, [count for (count,) in cursors], workers)

    # `Mix` reads a source by the next three methods. `part` is the part of the usual memory that the source gets.

    def plan_endless(self, seed: int, workers: int, part: float) -> Plan:
        stretch = self._stretch(0, self.total, workers, seed, part)
        return self._plan_of(stretch, left=[], next_pass=0, seed=seed, settings=self._settings())

    def keeps(self, plan: Plan) -> bool:
        """Whether an endless plan can go on as it is."""
        self._check_data(plan)
        return plan["settings"] == self._settings()

    def seek_endless(self, plan: Plan, counts: Sequence[int], workers: int, part: float) -> Plan:
        self._check_data(plan)
        plan = divided_anew(plan, counts, workers)
        start = plan["next_pass"] * self.total
        # The passes that have begun keep their order. Later ones get the present settings.
        kept = [each for each in plan["stretches"] if each[0] < start]
        kept = kept[bisect_right([each[0] for each in kept], min(plan["left"])) - 1 :] if plan["left"] else []
        stretch = self._stretch(start, self.total, workers, plan["seed"], part)
        return {**plan, "stretches": [*kept, list(stretch)], "settings": self._settings()}

    def _settings(self) -> list[Any]:
        return [self._shuffle, self.buffer_size]

    def rounds(self, plan: Plan, worker: int, consumed: int) -> Iterator[Integers]:
        """The numbers of the samples that a worker reads after its first `consumed`, a round at a time."""
        table, subset = self._ordered.table, self._ordered.subset
        stretches, lines = [Stretch(*each) for each in plan["stretches"]], dict[int, Any]()
        borders = [*(each.start for each in stretches), math.inf]
        for start, stop in spans_of(plan, worker, consumed):
            while start < stop:
                number = bisect_right(borders, start) - 1
                if number not in lines:
                    own = stretches[number]
                    lines[number] = (
                        Line(table, subset, own) if plan["order"] == VERSION else first_order.Line(table, own)
                    )
                yield from lines[number].rounds(start, start := int(min(stop, borders[number + 1])))

    def read(self, plan: Plan, worker: int, cursor: Cursor) -> Pairs:
        longest = max(Stretch(*each).round for each in plan["stretches"])
        rounds = self.rounds(plan, worker, cursor[0])
        with ExitStack() as stack:
            copies = itertools.tee(rounds, len(self._sets) + 1) if self._key_fields else (rounds,)
            parts = [
                stack.enter_context(each.samples(own, longest)) for each, own in zip(self._sets, copies, strict=False)
            ]
            samples: Iterator[Sample | None] = parts[0]
            if self._key_fields:
                samples = map(self._joined, itertools.chain.from_iterable(copies[-1]), zip(*parts, strict=True))
            if any(each.tolerant for each in self._sets):
                samples = map(self._or_skipped, samples)
            yield from zip(zip(itertools.count(cursor[0] + 1)), samples, strict=False)

    def _or_skipped(self, sample: Sample | None) -> Any:
        self._skipped += sample is None
        return SKIPPED if sample is None else sample


def _cache(name: str, folder: Any, most_bytes: Any) -> tuple[str, int] | None:
    if (folder is None) != (most_bytes is None):
        raise ValueError(f"{name} needs `cache` and `cache_bytes` together: a folder, and the most it may hold.")
    if folder is None:
        return None
    if not isinstance(folder, (str, os.PathLike)) or "://" in (path := os.fsdecode(folder)) or not path:
        raise TypeError(f"{name}' `cache` must be the path of a local folder.")
    return os.path.abspath(os.path.expanduser(path)), at_least(2 * BLOCK_BYTES, name, "cache_bytes", most_bytes)
