"""Seeds the random pipes of a graph. The order in which they draw is part of what a seed means."""

import copy
import functools
import types
from collections.abc import Callable

from torch.utils.data.datapipes.iter import IterableWrapper

from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import breadth_first, depth_first, has_method
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes._traits import is_stock
from torchdata.datapipes.utils.topology import graph_of
from torchdata.datapipes.utils.traverse import DataPipe

__all__ = ["set_datapipes_seed", "set_graph_random_seed"]

_Turns = list[tuple[DataPipe, Callable[[], int]]]


def set_datapipes_seed(datapipes: list[DataPipe], seed_generator: SeedGenerator, distributed_shared: bool) -> None:
    """Seed each pipe that has a `set_seed` method, in order, from the shared stream or from the worker's own."""
    draw = seed_generator.generate_shared_seed if distributed_shared else seed_generator.generate_seed
    _seed([(pipe, draw) for pipe in datapipes])


def set_graph_random_seed(datapipe: DataPipe, seed_generator: SeedGenerator) -> DataPipe:
    """Seed the pipes before a sharding point alike in all workers and ranks, and the others differently in each."""
    turns = _turns(datapipe, seed_generator)
    _seed(turns)
    shared = [pipe for pipe, draw in turns if draw == seed_generator.generate_shared_seed]
    # A pipe that only a stage's function reads is not in the graph, but all workers must get the same items from it.
    kinds = (types.FunctionType, functools.partial)
    functions = [value for pipe in shared for value in vars(pipe).values() if isinstance(value, kinds)]
    if functions:
        # A copy, so that the seeds of later epochs do not depend on what the functions refer to.
        draw = copy.deepcopy(seed_generator).generate_shared_seed
        hidden = breadth_first(graph_of(IterableWrapper(functions, deepcopy=False)), {id(pipe) for pipe, _ in turns})
        _seed([(pipe, draw) for pipe in hidden])
    return datapipe


def fill_in_seeds(datapipe: DataPipe, seed_generator: SeedGenerator) -> None:
    """Seed only the stock pipes that would otherwise seed themselves at random."""
    turns = _turns(datapipe, seed_generator)
    _seed([(pipe, draw) for pipe, draw in turns if is_stock(pipe) and vars(pipe).get("_seed") is None])


def seeding_order(datapipe: DataPipe) -> list[DataPipe]:
    """The pipes that get a seed, in the order in which they do."""
    pipes = (pipe for pipe, _ in _turns(datapipe, SeedGenerator(0)))
    return [pipe for pipe in pipes if has_method(pipe, "set_seed") or has_method(pipe, "_offer_seed")]


def _turns(datapipe: DataPipe, seed_generator: SeedGenerator) -> _Turns:
    graph = graph_of(datapipe)
    seen: set[int] = set()
    turns: _Turns = []
    for point, inputs in depth_first(graph):
        if is_sharding_point(point):
            shared = breadth_first({id(point): (point, inputs)}, seen)
            turns += [(pipe, seed_generator.generate_shared_seed) for pipe in shared]
    return turns + [(pipe, seed_generator.generate_seed) for pipe in breadth_first(graph, seen)]


def _seed(turns: _Turns) -> None:
    for pipe, draw in turns:
        if has_method(pipe, "set_seed"):
            pipe.set_seed(draw())
    # Last, so that the pipes above get the seeds that they get in torchdata 0.9.0.
    for pipe, draw in turns:
        if has_method(pipe, "_offer_seed"):
            pipe._offer_seed(draw)
