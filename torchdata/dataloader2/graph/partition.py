"""Finds which part of a graph runs in the workers, and which in the dispatching process."""

from torch.utils.data import IterDataPipe

from torchdata.dataloader2.graph.utils import has_method, replace_dp
from torchdata.datapipes.iter import ShardingRoundRobinDispatcher
from torchdata.datapipes.utils.topology import upstream_of
from torchdata.datapipes.utils.traverse import DataPipe, traverse_dps


def replicable_branch(datapipe: DataPipe) -> DataPipe:
    """The last pipe that each worker may run: all that comes before the pipes which must stay in the main process."""
    staying: dict[int, DataPipe] = {}
    branches: dict[int, DataPipe] = {}
    for pipe, inputs in upstream_of(datapipe):
        if any(id(source) in staying for source in inputs) or (
            has_method(pipe, "is_replicable") and not pipe.is_replicable()
        ):
            staying[id(pipe)] = pipe
            branches.update({id(source): source for source in inputs if id(source) not in staying})
    if not staying:
        return datapipe
    if len(branches) != 1 or not all(isinstance(branch, IterDataPipe) for branch in branches.values()):
        raise RuntimeError(
            f"{type(next(iter(staying.values()))).__name__} cannot be replicated, so it and the pipes after it run in "
            f"the main process. Exactly one iterable branch must feed them from the workers, but there are "
            f"{len(branches)}. Join the branches before that pipe, or use InProcessReadingService."
        )
    return next(iter(branches.values()))


def dispatched_branch(datapipe: DataPipe) -> DataPipe | None:
    """The first pipe through which all items of every dispatching point, and of the pipes before one, must pass."""
    nodes = upstream_of(datapipe)
    once: set[int] = set()
    for pipe, inputs in reversed(nodes):
        if id(pipe) in once or isinstance(pipe, ShardingRoundRobinDispatcher):
            once.update(map(id, [pipe, *inputs]))
    joins: dict[int, DataPipe] = {}
    for pipe, inputs in nodes:
        reached = {id(joins[id(source)]): joins[id(source)] for source in inputs if id(source) in joins}
        if id(pipe) in once or len(reached) > 1:
            joins[id(pipe)] = pipe
        elif reached:
            (joins[id(pipe)],) = reached.values()
    return joins.get(id(datapipe))


def substitute(datapipe: DataPipe, old: DataPipe, new: DataPipe) -> DataPipe:
    """The output of the graph, once `new` has taken the place of `old`."""
    ((output, _),) = replace_dp(traverse_dps(datapipe), old, new).values()
    return output
