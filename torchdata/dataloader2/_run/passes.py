"""One pass over a graph, from its first item to the release of all that it holds."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._run import chain
from torchdata.dataloader2._run.messages import name_sample
from torchdata.dataloader2._run.profile import Profile, Row
from torchdata.dataloader2.graph.utils import as_iterable, pipes_of
from torchdata.datapipes.iter import BatchAsyncMapper, InMemoryCacheHolder, Mapper, Shuffler, ThreadPoolMapper
from torchdata.datapipes.iter.flow.relay import Relay
from torchdata.datapipes.iter.flow.shared_branches import guard_branch_points

_THREADED = (Relay, ThreadPoolMapper, BatchAsyncMapper)


class Pass:
    """Splits the graph into a source, known stages and the relays at its end, such as `prefetch` and `fullsync`.

    Call `open`, then `finish`. In between, `body` can be advanced with no thread running ahead of it.
    """

    def __init__(self, datapipe: Any, profile_as: int | None = None) -> None:
        datapipe = as_iterable(datapipe)
        self.pipes: list[Any] = pipes_of(datapipe)
        # A traceback may keep the last pass's iterators alive, and drop them in the middle of this one.
        guard_branch_points(self.pipes)
        self.source, self.stages = chain.linear_chain(datapipe)
        self.relays: list[Any] = []
        while self.stages and isinstance(self.stages[-1], Relay):
            self.relays.insert(0, self.stages.pop())
        self.caches = [pipe for pipe in self.pipes if type(pipe) is InMemoryCacheHolder]
        self._profile = None if profile_as is None else Profile(datapipe, profile_as)
        # While set, the maps given to `open` pass their items on untouched.
        self.bypassing = False
        self.body: Iterator[Any] = iter(())
        self.items = self.body

    def open(self, bypassable: Iterable[Mapper[Any]] = ()) -> None:
        bypassed = set(map(id, bypassable))
        if self._profile is None and not bypassed:
            if self.stages and chain.wants_hook():
                self.body = iter(self.stages[-1])
            else:
                self.body = chain.run_stages(self.stages, chain.run_source(self.source))
            return
        if self._profile is not None:
            self._profile.attach(self.source)
        first = next((index for index, stage in enumerate(self.stages) if id(stage) in bypassed), len(self.stages))
        self.body = self._run(self.stages[:first], self._timed(self.source, chain.run_source(self.source)))
        for stage in self.stages[first:]:
            self.body = self._bypassable(stage, self.body) if id(stage) in bypassed else self._run([stage], self.body)

    def finish(self, wrap: Callable[[Iterator[Any]], Iterator[Any]] | None = None) -> Iterator[Any]:
        """The graph's output. `wrap` sees the body's items as they are made, before any relay holds them."""
        items = self.body if wrap is None else wrap(self.body)
        self.items = self._run(self.relays, items) if self.relays else items
        return self.items

    def _timed(self, pipe: Any, items: Iterable[Any]) -> Iterator[Any]:
        return iter(items) if self._profile is None else self._profile.timed(pipe, items)

    def _run(self, stages: list[Any], items: Iterator[Any]) -> Iterator[Any]:
        if self._profile is None:
            return chain.run_stages(stages, items)
        for stage in stages:
            items = self._timed(stage, chain.run_stage(stage, items))
        return items

    def _bypassable(self, mapper: Any, items: Iterator[Any]) -> Iterator[Any]:
        # A map keeps no state, so it can be fed one item at a time.
        slot: list[Any] = []
        mapped = self._run([mapper], (slot.pop() for _ in iter(int, 1)))
        for item in items:
            if self.bypassing:
                yield item
            else:
                slot.append(item)
                yield next(mapped)

    @property
    def is_profiled(self) -> bool:
        return self._profile is not None

    @property
    def reads_ahead(self) -> bool:
        """Whether a thread inside the body makes items before they are asked for."""
        return any(isinstance(pipe, _THREADED) for pipe in self.pipes[len(self.relays) :])

    def loaded_caches(self) -> int:
        return sum(cache._is_loaded() for cache in self.caches)

    def fill_caches(self, count: int, tick: Callable[[], None] = lambda: None) -> None:
        """Read until `count` memory caches are loaded."""
        while self.loaded_caches() < count and next(self.body, self) is not self:
            tick()

    def news(self) -> list[Row]:
        return [] if self._profile is None else self._profile.news()

    def failed(self, error: BaseException) -> None:
        """Make the error ready for the user, and end the pass."""
        if isinstance(error, Exception):
            name_sample(error)
        self.close()

    def close(self) -> None:
        """Drop the iterators. Never waits long."""
        iterators, self.items, self.body = (self.items, self.body), iter(()), iter(())
        for iterator in iterators:
            if inspect.isgenerator(iterator):
                with suppress(ValueError):  # Another thread is inside it.
                    iterator.close()

    def settle(self) -> None:
        """Close, and wait until the graph is fit for another pass."""
        self.close()
        for pipe in self.pipes:
            if Relay in type(pipe).__mro__:
                pipe.reset()
            elif Shuffler in type(pipe).__mro__:
                # Its own `reset` may come only after other buffers have filled.
                pipe._buffer = []
        if self._profile is not None:
            self._profile.detach()


def call_each(pipes: Iterable[Any], method: str) -> None:
    """Call `pause`, `resume` or `shutdown` on the pipes that have it."""
    for pipe in pipes:
        if callable(getattr(type(pipe), method, None)):
            getattr(pipe, method)()
