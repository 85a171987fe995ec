"""Lets stages that hold items resume at once, by running them afresh on each window of their source."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing, suppress
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes import _generators
from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._chain import Step
from torchdata.datapipes._hashing import derived_seed, digest
from torchdata.datapipes._torch_traits import pipe_name, reads_by_iterating, unhooked_iter
from torchdata.datapipes._traits import declares_state, traits_of
from torchdata.datapipes.iter.seeking.source import SKIPPED, Cursor, Pairs, Plan, Seekable, SeekableSource
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.lengths import no_length

# Swapping the global generators takes tens of microseconds, so a window makes this many outputs at a time.
_OUTPUTS_AT_A_TIME = 16
_PRIME = 2**61 - 1


@functional_datapipe("in_windows")
class Windows(Seekable[T_co]):
    """Runs the stages before it afresh on each `size` samples of their source, so that they resume at once.

    >>> _ = open("rows.jsonl", "w").write("".join(f'{{"n": {n}}}\\n' for n in range(5)))
    >>> [[row["n"] for row in batch] for batch in JsonlSamples("rows.jsonl").batch(2).in_windows(3)]
    [[0, 1], [2], [3, 4]]

    The source must be a sharded source or a `Mix`. The stages may shuffle, pack or bucket, but only within a window.
    To resume, on any number of ranks and workers, it runs each open window again and drops what was delivered. If the
    window then gives other items, that is an error.
    """

    # The window, counted in this worker; the outputs delivered from it; and a check value of those.
    first_cursor = (0, 0, 0)

    def __init__(self, source_datapipe: IterDataPipe[T_co], size: int) -> None:
        self.source_datapipe = source_datapipe
        self.size = at_least(1, "in_windows", "size", size)
        source, _ = self._parts()
        self.epoch_size = source.epoch_size

    def _parts(self) -> tuple[Seekable[Any], list[Step]]:
        """The source, and the stages after it."""
        pipe, steps = self.source_datapipe, list[Step]()
        while not (isinstance(pipe, Seekable) and pipe.cursor_is_count):
            # `pack_sequences` may have added windows of its own, in whose place these now stand.
            if not isinstance(pipe, Windows):
                steps.insert(0, _checked_step(pipe))
            pipe = getattr(pipe, _input_name(pipe))
        return pipe, steps

    def sources(self) -> list[SeekableSource[Any]]:
        return self._parts()[0].sources()

    def __len__(self) -> int:
        source, steps = self._parts()
        windows, rest = divmod(len(source), self.size)  # type: ignore[arg-type]
        whole = self.size
        for _, traits in steps:
            if traits.count is None:
                raise no_length(self)
            whole, rest = traits.count(whole), traits.count(rest)
        return windows * whole + rest

    # A plan has a list of layouts, the last of which is the current one. Each has the source's plan, and the size and
    # seed of its windows. The others are kept for the windows that were open under them, which are dealt out first:
    # each is a layout's number, a worker, a window, the outputs delivered and their check value.

    def plan(self, seed: int, workers: int, last: Plan | None) -> Plan:
        source = self._parts()[0].plan(seed, workers, last and last["layouts"][-1]["source"])
        return {"workers": workers, "layouts": [{"source": source, "size": self.size, "seed": seed}], "open": []}

    def seek(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        windows, counts = _progress(plan, dict(enumerate(cursors)))
        current, own = plan["layouts"][-1], self._parts()[0]
        is_resized = self.size != current["size"]
        source = (own.divide_rest if is_resized else own.seek)(current["source"], list(counts.values()), workers)
        if source == current["source"] and not is_resized:
            return plan
        return self._with_open(plan, windows, source, workers)

    def restart(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan | None:
        windows, counts = _progress(plan, dict(enumerate(cursors)))
        with suppress(ValueError):
            own = self._parts()[0]
            source = own.divide_rest(own._fitting(plan["layouts"][-1]["source"]), list(counts.values()), workers)
            return self._with_open(plan, [[*window[:3], 0, 0] for window in windows], source, workers)
        return None

    def _with_open(self, plan: Plan, windows: list[list[int]], source: Plan, workers: int) -> Plan:
        kept = sorted({window[0] for window in windows})
        current = {"source": source, "size": self.size, "seed": derived_seed(plan["layouts"][-1]["seed"])}
        return {
            "workers": workers,
            "layouts": [*(plan["layouts"][number] for number in kept), current],
            "open": [[kept.index(layout), *rest] for layout, *rest in windows],
        }

    def describe(self, plan: Plan, cursors: dict[int, Cursor]) -> dict[str, Any]:
        return self._parts()[0].describe(plan["layouts"][-1]["source"], _progress(plan, cursors)[1])

    def read(self, plan: Plan, worker: int, cursor: Cursor) -> Pairs:
        (source, steps), inherited = self._parts(), plan["open"][worker :: plan["workers"]]
        first, done = cursor[0], cursor[1:]
        for number in range(first, len(inherited)):
            layout_number, old_worker, window, *old_done = inherited[number]
            layout = plan["layouts"][layout_number]
            with closing(source.read(layout["source"], old_worker, (window * layout["size"],))) as pairs:
                seed = derived_seed(layout["seed"], old_worker, window)
                samples: Iterator[Any] = itertools.islice(pairs, layout["size"])
                yield from self._window(steps, samples, seed, number, *(done if done[0] else old_done))
            done = (0, 0)
        layout, start = plan["layouts"][-1], max(first - len(inherited), 0)
        with closing(source.read(layout["source"], worker, (start * layout["size"],))) as pairs:
            for window, head in enumerate(pairs, start):
                samples = itertools.chain([head], itertools.islice(pairs, layout["size"] - 1))
                seed = derived_seed(layout["seed"], worker, window)
                yield from self._window(steps, samples, seed, len(inherited) + window, *done)
                # A stage such as `header` leaves some unread.
                deque(samples, maxlen=0)
                done = (0, 0)

    def _window(
        self, steps: list[Step], samples: Iterator[Any], seed: int, number: int, delivered: int, expected: int
    ) -> Iterator[tuple[Cursor, Any]]:
        """The outputs of one window after the first `delivered`, which must have the check value `expected`."""
        check, seeds = _Check(steps), (derived_seed(seed, turn) for turn in itertools.count(1))
        items = check.source(samples)
        for pipe, traits in steps:
            if hasattr(type(pipe), "set_seed"):
                pipe.set_seed(next(seeds))
            if traits.on_resume is not None:
                traits.on_resume()
            measure = _length if traits.looks else None
            items = check.watch(items, getattr(pipe, "len_fn", measure)) if traits.holds else items
            items = self.run_stage(pipe, traits.body or partial(_fed, pipe), items)
            items = check.watch(items, measure) if traits.holds else items
        outputs = _seeded(((check.value, item) for item in check.watch(items, None)), seed)
        if delivered and next(itertools.islice(outputs, delivered - 1, None), (None,))[0] != expected:
            raise ValueError(
                "A window that was open when the state was saved now gives other items, so going on would lose and "
                "repeat samples. A stage in it has been edited or is not repeatable, or a source has been removed "
                "from the Mix, where a weight of 0 would do. Undo that, or call `load_state_dict(state, "
                "restart_epoch=True)`, which repeats only the open windows."
            )
        for count, (value, item) in enumerate(outputs, delivered + 1):
            yield (number, count, value), item


def _progress(plan: Plan, cursors: dict[int, Cursor]) -> tuple[list[list[int]], dict[int, Cursor]]:
    """The windows that are open, and each worker's cursor in the source after its own."""
    windows, counts = [], dict[int, Cursor]()
    for worker, (number, delivered, check) in cursors.items():
        inherited = plan["open"][worker :: plan["workers"]]
        own, counts[worker] = number - len(inherited), (0,)
        if own < 0:
            current, *later = inherited[number:]
            windows += [[*current[:3], delivered, check] if delivered else current, *later]
        elif delivered:
            windows.append([len(plan["layouts"]) - 1, worker, own, delivered, check])
            counts[worker] = ((own + 1) * plan["layouts"][-1]["size"],)
    return windows, counts


class _Check:
    """A hash of the way that items take through a window. It ignores their values, so that a map may be edited."""

    def __init__(self, steps: list[Step]) -> None:
        self.value = digest([repr(traits.settings) for _, traits in steps if traits.settings]) % _PRIME
        self._samples = 0

    def source(self, pairs: Iterator[Any]) -> Iterator[Any]:
        for self._samples, (_, sample) in enumerate(pairs):
            if sample is not SKIPPED:
                yield sample

    def watch(self, items: Iterator[Any], measure: Callable[[Any], Any] | None) -> Iterator[Any]:
        """Adds to the hash how far the source had been read at each item. A packer depends on the lengths too."""
        for item in items:
            length = 0 if measure is None else hash(float(measure(item)))
            self.value = ((self.value * 1_000_003 + self._samples + 1) * 8191 + length) % _PRIME
            yield item


def _length(item: Any) -> int:
    return len(item) if isinstance(item, Sized) and getattr(item, "ndim", 1) > 0 else 0


def _seeded(outputs: Iterator[Any], seed: int) -> Iterator[Any]:
    """`outputs`, made under global generators that depend only on `seed`. The caller's generators stay as they are."""
    for turn in itertools.count():
        callers, made = _generators.capture(), list[Any]()
        try:
            try:
                _generators.seed_cpu(seed + (turn << 64))
                made.extend(itertools.islice(outputs, _OUTPUTS_AT_A_TIME))
            finally:
                _generators.restore(callers)
        except Exception:
            yield from made
            raise
        if not made:
            return
        yield from made


class _Feed(Pipe[Any]):
    """Stands for the input of a pipe that has no `body`."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        yield from self._items


def _fed(pipe: Any, items: Iterable[Any]) -> Iterable[Any]:
    copy = object.__new__(type(pipe))
    vars(copy).update(vars(pipe), **{_input_name(pipe): _Feed(items)})
    return unhooked_iter(copy)


def _input_name(pipe: Any) -> str:
    names = [name for name, value in getattr(pipe, "__dict__", {}).items() if isinstance(value, IterDataPipe)]
    name = traits_of(pipe).input or (names[0] if len(names) == 1 and reads_by_iterating(pipe) else None)
    if name is None:
        raise TypeError(
            f"in_windows needs a line of stages that begins with a sharded source, such as TarSamples, or with a Mix. "
            f"This one begins with {pipe_name(pipe)}."
        )
    return name


def can_run_afresh(step: Step) -> bool:
    pipe, traits = step
    has_state = any(map(declares_state, (pipe, *traits.functions)))
    return not (traits.is_relay or traits.cache or traits.passes > 1 or has_state)


def _checked_step(pipe: Any) -> Step:
    if not can_run_afresh(step := Step(pipe, traits_of(pipe))):
        raise TypeError(
            f"in_windows cannot run {pipe_name(pipe)} afresh for each window, since that stage reads ahead, repeats "
            "its input or declares a state. Move it after `in_windows`."
        )
    if getattr(pipe, "drop_last", False):
        raise ValueError(
            f"In windows, {pipe_name(pipe)} would drop samples at the end of each. Remove its `drop_last`, or move it "
            "after `in_windows`."
        )
    return step
