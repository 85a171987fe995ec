"""Blends sharded sources by weight."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._chain import Chain, Step
from torchdata.datapipes._hashing import derived_seed, digest
from torchdata.datapipes._torch_traits import pipe_name, same_count
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.seeking.source import SKIPPED, Cursor, Pairs, Plan, Seekable, SeekableSource, share_of
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.lengths import no_length

# A plan holds the weights as whole numbers that add up to about this, so that its arithmetic is exact.
_WHOLE = 1 << 40
# For each level of halving, an irrational number in 64 bits. Their multiples spread evenly, and independently.
_STRIDES = [math.isqrt(prime << 128) for prime in (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)]


class _Schedule:
    """Which source each draw of one worker goes to. Positions in checkpoints depend on it.

    The sources are halved again and again. Of its first n draws, each half gets its part of n, rounded. Each worker
    and each plan rounds at other thresholds, so that the weights hold over all of them even if each draws only once.
    """

    def __init__(self, plan: Plan, worker: int) -> None:
        self._names = sorted(name for name, weight in plan["weights"].items() if weight)
        self._sums = [0, *itertools.accumulate(plan["weights"][name] for name in self._names)]
        self._thresholds = [((plan["turn"] + worker) * stride + (1 << 63)) % (1 << 64) for stride in _STRIDES]

    def _in_first_half(self, draws: int, low: int, high: int, level: int) -> int:
        sums, threshold = self._sums, self._thresholds[level % len(_STRIDES)]
        whole = sums[high] - sums[low]
        return (draws * (sums[(low + high) // 2] - sums[low]) + (whole * threshold >> 64)) // whole

    def source_of(self, draw: int) -> str:
        low, high, level = 0, len(self._names), 0
        while high - low > 1:
            before = self._in_first_half(draw, low, high, level)
            if self._in_first_half(draw + 1, low, high, level) > before:
                draw, high = before, (low + high) // 2
            else:
                draw, low = draw - before, (low + high) // 2
            level += 1
        return self._names[low]

    def counts(self, draws: int, low: int = 0, high: int = 0, level: int = 0) -> dict[str, int]:
        """How many of the first `draws` draws go to each source."""
        high = high or len(self._names)
        if high - low == 1:
            return {self._names[low]: draws}
        first, middle = self._in_first_half(draws, low, high, level), (low + high) // 2
        return self.counts(first, low, middle, level + 1) | self.counts(draws - first, middle, high, level + 1)


def _limit(plan: Plan, worker: int) -> float:
    return math.inf if plan["size"] is None else len(share_of(plan["size"], plan["workers"], worker))


def _counts(plan: Plan, worker: int, cursor: Cursor) -> dict[str, int]:
    return _Schedule(plan, worker).counts(int(min(cursor[0], _limit(plan, worker))))


class Mix(Seekable[T_co]):
    """An endless blend of sharded sources, which resumes at once with other weights, sources, ranks and workers.

    >>> for name in "ab":
    ...     _ = open(f"{name}.jsonl", "w").write(f'{{"text": "{name}"}}\\n' * 3)
    >>> mix = Mix({"web": (JsonlSamples("a.jsonl"), 3), "books": (JsonlSamples("b.jsonl"), 1)})
    >>> "".join(row["text"] for row in mix.header(8))
    'abaaabaa'

    A source is nearly used up before a sample of it repeats. A checkpoint knows the sources by name.

    Args:
        sources: by name, a source and its weight. Stages that take one sample at a time, such as `map` and `filter`,
            may follow the source. The weights count samples that are read, also those that a filter then drops. A
            weight of 0 pauses a source.
        epoch_size: the samples in an epoch, over all ranks. Each epoch goes on where the last one ended.
    """

    cursor_is_count = True
    _run_state = (*Seekable._run_state, "_on_pass")
    _on_pass: Callable[[], None] | None = None

    def __init__(
        self, sources: Mapping[str, tuple[IterDataPipe[T_co], float]], *, epoch_size: int | None = None
    ) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError("Mix takes a dict such as {'web': (source, 0.7), 'books': (other_source, 0.3)}.")
        for name, entry in sources.items():
            _check_entry(name, entry)
        if not any(weight for _, weight in sources.values()):
            raise ValueError(f"Mix needs a source with a weight above 0, but all of {list(sources)} have none.")
        self.pipes = {name: sources[name][0] for name in sorted(sources)}
        self.weights = {name: float(sources[name][1]) for name in self.pipes}
        self.epoch_size = None if epoch_size is None else at_least(1, "Mix", "epoch_size", epoch_size)
        for name, source in self._sources().items():
            if source.epoch_size and type(self) is Mix:
                raise ValueError(f"The source {name!r} has an `epoch_size`, which Mix cannot keep. Give it to the Mix.")
            if self.weights[name] and not source.total:
                raise ValueError(f"The source {name!r} of this Mix has no samples. Remove it, or give it weight 0.")

    def _sources(self) -> dict[str, Any]:
        return {name: Chain.of(pipe).source.pipe for name, pipe in self.pipes.items()}

    def sources(self) -> list[SeekableSource[Any]]:
        return list(self._sources().values())

    def declare_traits(self) -> Traits:
        passes = 1 if self.epoch_size else math.inf
        return replace(super().declare_traits(), passes=passes, after_pass=self._after_pass)

    def _after_pass(self, check: Callable[[], None] | None) -> None:
        self._on_pass = check

    def __len__(self) -> int:
        steps = [step for pipe in self.pipes.values() for step in Chain.of(pipe).steps]
        if self.epoch_size is None or not all(traits.is_one_for_one for _, traits in steps):
            raise no_length(self)
        return len(share_of(self.epoch_size, *self.share))

    def _whole_weights(self) -> dict[str, int]:
        total = sum(self.weights.values())
        return {name: max(round(weight / total * _WHOLE), 1) if weight else 0 for name, weight in self.weights.items()}

    def plan(self, seed: int, workers: int, last: Plan | None) -> Plan:
        if not last or last["size"] is None:
            return self._planned({"seed": seed, "turn": 0, "workers": 0}, workers, {}, self.epoch_size)
        # Between epochs the data may change.
        lines = _lines(self._fitting(last), [(last["size"],)] * last["workers"])
        return self._planned(last, workers, lines, self.epoch_size)

    def _fitting(self, plan: Plan) -> Plan:
        sources, lines = self._sources(), plan["lines"].items()
        return {**plan, "lines": {n: line for n, line in lines if n not in sources or sources[n].fits(line["plan"])}}

    def _planned(self, last: Plan, workers: int, lines: dict[str, Any], size: int | None) -> Plan:
        """A source's line holds its own plan, and how many samples all earlier plans have drawn from it.

        The line of a source that has been removed also keeps its cursors, for the day on which it comes back.
        """
        weights, lines, seed, turn = self._whole_weights(), dict(lines), last["seed"], last["turn"] + last["workers"]
        for name, source in self._sources().items():
            line, part = lines.get(name), _part(weights[name])
            if line is None:
                own = source.plan_endless(derived_seed(seed, digest(name)), workers, part)
            else:
                own = _named(name, source.seek_endless, line["plan"], line["cursors"], workers, part)
            lines[name] = {"plan": own, "cursors": [], "drawn": line["drawn"] if line else 0}
        return {"seed": seed, "workers": workers, "weights": weights, "lines": lines, "size": size, "turn": turn}

    def seek(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        saved = plan["workers"], plan["weights"], plan["size"] is None
        if saved == (workers, self._whole_weights(), self.epoch_size is None):
            sources = self._sources().items()
            if all(_named(name, source.keeps, plan["lines"][name]["plan"]) for name, source in sources):
                return plan
        return self.divide_rest(plan, cursors, workers)

    def divide_rest(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        size = plan["size"]
        if size is not None and self.epoch_size:
            size -= sum(int(min(count, _limit(plan, worker))) for worker, (count,) in enumerate(cursors))
        else:
            size = self.epoch_size
        return self._planned(plan, workers, _lines(plan, cursors), size)

    def read(self, plan: Plan, worker: int, cursor: Cursor) -> Pairs:
        schedule, limit = _Schedule(plan, worker), _limit(plan, worker)
        streams, fitting = dict[str, Iterator[Any]](), self._fitting(plan)["lines"]
        one_pass = max(sum(source.total for source in self._sources().values()) // plan["workers"], 1)
        with ExitStack() as stack:
            for name, count in schedule.counts(cursor[0]).items():
                # A window that was open in a saved run may name a source that has been removed or changed since.
                streams[name] = itertools.repeat(SKIPPED)
                if name in self.pipes and name in fitting:
                    source, steps = Chain.of(self.pipes[name])
                    samples = source.pipe.read(plan["lines"][name]["plan"], worker, (count,))
                    streams[name] = self._each_through(steps, stack.enter_context(closing(samples)))
            for draw in itertools.count(cursor[0]):
                if draw >= limit:
                    return
                if self._on_pass is not None and draw % one_pass == one_pass - 1:
                    self._on_pass()
                yield (draw + 1,), next(streams[schedule.source_of(draw)])

    def _each_through(self, steps: list[Step], samples: Pairs) -> Iterator[Any]:
        """One output for each sample. The stages get one at a time, so that a filter cannot read past the cursor."""
        for _, sample in samples:
            items: Iterable[Any] = () if sample is SKIPPED else (sample,)
            for pipe, traits in steps:
                if traits.on_resume is not None:
                    traits.on_resume()
                items = self.run_stage(pipe, traits.body, items)
            (item,) = list(items) or (SKIPPED,)
            yield item

    def describe(self, plan: Plan, cursors: dict[int, Cursor]) -> dict[str, Any]:
        counts = [_counts(plan, worker, cursor) for worker, cursor in cursors.items()]
        found = {}
        for name, source in self._sources().items():
            samples = plan["lines"][name]["drawn"] + sum(each.get(name, 0) for each in counts)
            found[name] = {"samples": samples, "passes": samples / max(source.total, 1)}
        return {"sources": found}


def _part(weight: int) -> float:
    """The part of its usual memory that a source of this weight gets. All together get about twice that of one."""
    return min(max(2 * weight / _WHOLE, 1 / 64), 1.0)


def _lines(plan: Plan, cursors: Sequence[Cursor]) -> dict[str, Any]:
    """The plan's lines, with the cursor of each worker in each."""
    counts, lines = [_counts(plan, worker, cursor) for worker, cursor in enumerate(cursors)], dict(plan["lines"])
    for name in (name for name in plan["weights"] if name in lines):
        own = [each.get(name, 0) for each in counts]
        lines[name] = {"plan": lines[name]["plan"], "cursors": own, "drawn": lines[name]["drawn"] + sum(own)}
    return lines


def _named(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except ValueError as error:
        raise ValueError(f"The source {name!r}: {error} Under a new name in the Mix, it starts again.") from None


def _check_entry(name: Any, entry: Any) -> None:
    if not (isinstance(name, str) and isinstance(entry, (tuple, list)) and len(entry) == 2):
        raise TypeError(
            f"Mix takes a name, a source and a weight, as in {{'web': (source, 0.7)}}, but {name!r} is not so."
        )
    pipe, weight = entry
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"The weight of the source {name!r} must be a number that is 0 or more, but got {weight!r}.")
    source, steps = Chain.of(pipe)
    if isinstance(source.pipe, _Cycler):
        raise TypeError(f"Mix repeats its sources by itself. Remove the `cycle()` after the source {name!r}.")
    if not hasattr(type(source.pipe), "plan_endless"):
        raise TypeError(
            f"The source {name!r} cannot seek, because of its {pipe_name(source.pipe)}. Mix takes TarSamples, "
            "ParquetSamples and JsonlSamples, with maps and filters after them. For other pipes, use SampleMultiplexer."
        )
    for stage, traits in steps:
        if not traits.is_stateless or traits.reads_ahead or traits.count not in (None, same_count):
            raise TypeError(
                f"The source {name!r} cannot seek, because its {pipe_name(stage)} does not take one sample at a time. "
                "Move that stage after the Mix."
            )


class _Cycler(Mix[T_co]):
    """What `cycle()` makes of a sharded source: a blend of that source alone."""

    def __init__(self, source: IterDataPipe[T_co]) -> None:
        super().__init__({"cycle": (source, 1)})

    def _items(self, no_input: Iterable[Any] = ()) -> Iterator[T_co]:
        (source,) = self.sources()
        if source._begun is None:
            yield from super()._items()
            return
        # A stored state holds a plan for the source itself, and counts items over its passes.
        while len(source):
            yield from source._items()
