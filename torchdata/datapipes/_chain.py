"""A pipeline seen as a source and a line of stages that can run as plain generators."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torchdata.datapipes._traits import Traits, traits_of

Body = Callable[[Iterable[Any]], Iterable[Any]]


class Step(NamedTuple):
    pipe: Any
    traits: Traits


class Chain(NamedTuple):
    """The last pipe that must run by itself, and the stages after it."""

    source: Step
    steps: list[Step]

    @classmethod
    def of(cls, datapipe: Any) -> "Chain":
        steps = []
        while (traits := traits_of(datapipe)).input is not None and traits.body is not None:
            steps.append(Step(datapipe, traits))
            datapipe = getattr(datapipe, traits.input)
        return cls(Step(datapipe, traits), steps[::-1])

    def take_relays(self) -> list[Step]:
        """Remove and return the stages at the end that only pass items on through a thread, such as `prefetch`."""
        relays: list[Step] = []
        while self.steps and self.steps[-1].traits.is_relay:
            relays.insert(0, self.steps.pop())
        return relays

    @property
    def is_stateless(self) -> bool:
        """Whether the stages can start at any item of the source."""
        return all(traits.is_stateless for _, traits in self.steps)


def run_stage(pipe: Any, body: Body, items: Iterable[Any]) -> Iterator[Any]:
    """One pass of a stage over `items`."""
    pipe.reset()
    return iter(body(items))
