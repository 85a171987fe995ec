"""One pass over a graph, from its first item to the release of all that it holds."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from torchdata.dataloader2._run.counting import StallCheck
from torchdata.dataloader2._run.messages import name_sample, name_stage
from torchdata.dataloader2._run.profile import Profile, Row
from torchdata.dataloader2.graph.references import replace_input
from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.dataloader2.graph.utils import as_iterable, is_pipe
from torchdata.datapipes import _generators
from torchdata.datapipes._base import Pipe
from torchdata.datapipes._chain import Chain, Step, run_stage
from torchdata.datapipes._collation import mend_collation
from torchdata.datapipes._torch_traits import drop_buffer, reads_by_iterating, unhooked_iter
from torchdata.datapipes._traits import is_stock, traits_of
from torchdata.datapipes.iter.flow.shared_branches import guard_branch_points
from torchdata.datapipes.iter.items.grouping import mend_group_keys
from torchdata.datapipes.utils.topology import shares_of, upstream_of


class Pass:
    """Runs the parts of a graph for whoever puts them together, and cleans up after them.

    The `relays` are left out of `chain`, so that it can be brought to a position before any thread runs ahead.
    """

    def __init__(self, datapipe: Any, profile_as: int | None = None) -> None:
        datapipe = as_iterable(datapipe)
        nodes = upstream_of(datapipe) if is_pipe(datapipe) else []
        # Each pipe comes after its inputs.
        self.pipes: list[Any] = [pipe for pipe, _ in nodes]
        self.inputs = {id(pipe): inputs for pipe, inputs in nodes}
        self.chain = Chain.of(datapipe)
        known = {id(pipe): traits for pipe, traits in (self.chain.source, *self.chain.steps)}
        self.traits = {id(pipe): known.get(id(pipe)) or traits_of(pipe) for pipe in self.pipes}
        self.relays = self.chain.take_relays()
        # A traceback may keep the last pass's iterators alive, and drop them in the middle of this one.
        guard_branch_points(self.pipes)
        mend_group_keys(self.pipes)
        mend_collation(self.pipes)
        self._profile = None if profile_as is None else Profile(self.pipes or [datapipe], profile_as)
        self._is_traced = bool(torch.autograd._profiler_enabled())
        self._edges: list[tuple[Any, _Edge]] = []
        self._iterators: list[Iterator[Any]] = []
        # An error's traceback keeps the stages before the one that raised alive, with their files and downloads.
        self._stages: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()
        # By id: the pipes that another, such as `Mix`, runs by itself.
        self.contained: set[int] = set()
        for pipe in reversed(self.pipes):
            if self.traits[id(pipe)].seeks or id(pipe) in self.contained:
                self.contained.update(map(id, self.inputs[id(pipe)]))
        # For each sharding point whose input has global generators of its own: a seed for each pass, and its readers.
        self._shared_seeds: dict[int, Iterator[int]] = {}
        self._unrouted: list[tuple[Any, Any]] = []
        self.writes = any(traits.writes for traits in self.traits.values())
        self.stalls = StallCheck(any(traits.passes > 1 for traits in self.traits.values()))
        self._tell_pipes(self.stalls or None, self.run if self.is_timed else run_stage)

    def _tell_pipes(self, check: StallCheck | None, run: Callable[..., Iterator[Any]]) -> None:
        for pipe in self.pipes:
            if (after_pass := self.traits[id(pipe)].after_pass) is not None:
                after_pass(check)
            if self.traits[id(pipe)].seeks:
                pipe.run_stage = run

    def share_generators(self, seed: int) -> None:
        """Give the user's code before a sharding point the same random numbers in all workers and ranks.

        If it shuffles or drops items at random, they would otherwise lose and repeat samples.
        """
        in_chain = {id(pipe) for pipe, _ in (*self.chain.steps, *self.relays)}
        for point in (pipe for pipe in self.pipes if shares_of(pipe) > 1 and self.inputs[id(pipe)]):
            above = self.upstream(*self.inputs[id(point)])
            if any((traits.functions or not is_stock(pipe)) and not traits.is_one_for_one for pipe, traits in above):
                self._shared_seeds[id(point)] = itertools.count(seed << 32)
                for reader in (pipe for pipe in self.pipes if id(pipe) not in in_chain):
                    if any(source is point for source in self.inputs[id(reader)]):
                        self._unrouted.append((reader, point))

    def upstream(self, *pipes: Any) -> list[Step]:
        """These pipes and all that feed them."""
        found, stack = {}, list(pipes)
        while stack:
            if id(pipe := stack.pop()) not in found and id(pipe) in self.inputs:
                found[id(pipe)] = Step(pipe, self.traits[id(pipe)])
                stack += self.inputs[id(pipe)]
        return list(found.values())

    @property
    def is_timed(self) -> bool:
        """Whether each stage is timed, by `profile=True` or by torch's profiler, and so must run by itself."""
        return self._profile is not None or self._is_traced

    def read(self, source: Step) -> Iterator[Any]:
        """The items of a chain's source."""
        pipe, traits = source
        if isinstance(pipe, Dealt):
            return self._timed(pipe, unhooked_iter(pipe))
        return self._timed(pipe, pipe) if traits.body is None else self.run(pipe, traits.body, ())

    def stage(self, step: Step, is_watched: bool = True) -> Callable[[Iterator[Any]], Iterator[Any]]:
        """A function from the input of one of the chain's stages to its output."""
        layer = partial(self.run, step.pipe, step.traits.body)  # type: ignore[arg-type]
        return self.stalls.watch(step, layer) if is_watched else layer

    def run(self, pipe: Any, body: Callable[[Any], Iterable[Any]], items: Iterable[Any]) -> Iterator[Any]:
        """What a stage makes of `items`."""
        return self._timed(pipe, self.run_untimed(pipe, body, items))

    def run_untimed(self, pipe: Any, body: Callable[[Any], Iterable[Any]], items: Iterable[Any]) -> Iterator[Any]:
        self._stages.add(stage := _started(pipe, body, items))
        return stage

    def _timed(self, pipe: Any, items: Iterable[Any]) -> Iterator[Any]:
        if id(pipe) in self._shared_seeds:
            items = _generators.under_seed(items, next(self._shared_seeds[id(pipe)]))
        iterator = _traced(pipe, iter(items)) if self._is_traced else iter(items)
        return iterator if self._profile is None else self._profile.timed(pipe, iterator)

    def route(self, reader: Any, source: Any, items: Callable[[], Iterator[Any]]) -> None:
        """Until the pass has settled, `reader` gets `items()` whenever it iterates over its input `source`."""
        self._edges.append((reader, edge := _Edge(source, items)))
        replace_input(reader, source, edge)

    def route_other_pipes(self) -> None:
        """Seed and time the pipes that are not run through `read` or `run`. To be called after the last `route`."""
        for reader, point in self._unrouted:
            self.route(reader, point, partial(self._timed, point, point))
        profile = self._profile
        if profile is None or not self.pipes:
            return
        for pipe, inputs in upstream_of(self.chain.source.pipe):
            for source in inputs if reads_by_iterating(pipe) and id(pipe) in self.inputs else ():
                if isinstance(source, IterDataPipe) and id(source) in self.inputs and id(source) not in self.contained:
                    # Not a generator: `iter` on a branch of a fork restarts it at once, and readers count on that.
                    self.route(pipe, source, lambda source=source: profile.timed(source, iter(source)))  # type: ignore[misc]

    def own(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Have `close` close this iterator."""
        self._iterators.append(iterator)
        return iterator

    def news(self) -> list[Row] | None:
        """What has been measured since the last call, if the pass is profiled."""
        return None if self._profile is None else self._profile.news()

    def failed(self, error: BaseException) -> None:
        """Make the error ready for the user, and end the pass."""
        if isinstance(error, Exception):
            name_sample(error)
        self.close()
        self._iterators = list(self._stages)
        self.close()

    def close(self) -> None:
        """Drop the iterators. Never waits long."""
        iterators, self._iterators = self._iterators, []
        for iterator in reversed(iterators):
            if inspect.isgenerator(iterator):
                with suppress(ValueError):  # Another thread is inside it.
                    iterator.close()

    def settle(self) -> None:
        """Close, and wait until the graph is fit for another pass."""
        self.close()
        self._tell_pipes(None, run_stage)
        for pipe in reversed(self.pipes):
            traits = self.traits[id(pipe)]
            if traits.reads_ahead or traits.syncs:
                pipe.reset()
            drop_buffer(pipe)
        while self._edges:
            reader, edge = self._edges.pop()
            replace_input(reader, edge, edge.source_datapipe)


def _started(pipe: Any, body: Callable[[Any], Iterable[Any]], items: Iterable[Any]) -> Iterator[Any]:
    pipe.reset()
    try:
        yield from body(items)
    except Exception as error:
        name_stage(error, pipe)
        raise


def _traced(pipe: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Show the stage to torch's profiler, under the name that torch's iterator hook would give it."""
    name = f"enumerate(DataPipe)#{type(pipe).__qualname__}"
    while True:
        with torch.profiler.record_function(name):
            item = next(items, name)
        if item is name:
            return
        yield item


class _Edge(Pipe[Any]):
    """Stands between a pipe and its input."""

    def __init__(self, source_datapipe: Any, items: Callable[[], Iterator[Any]]) -> None:
        self.source_datapipe = source_datapipe
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items()

    def __len__(self) -> int:
        return len(self.source_datapipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return unwrapped, (self.source_datapipe,)

    def __getattr__(self, name: str) -> Any:
        # A user's pipe may read its input's attributes.
        if "source_datapipe" not in vars(self) or name in IterDataPipe.functions or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.source_datapipe, name)


def unwrapped(pipe: Any) -> Any:
    """Lets a running graph be pickled without its edges."""
    return pipe


def call_each(pipes: Iterable[Any], method: str) -> None:
    """Call `pause`, `resume` or `shutdown` on the pipes that have it."""
    for pipe in pipes:
        if callable(getattr(type(pipe), method, None)):
            getattr(pipe, method)()
