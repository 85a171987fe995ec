"""Tells a graph's sharding points which share of the items is theirs."""

import inspect
from typing import Any

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2.graph.utils import has_method
from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes.utils.topology import upstream_of
from torchdata.datapipes.utils.traverse import DataPipe


class Dealt(Pipe[T_co]):
    """Stands for a branch whose items are already dealt out among the workers."""

    is_dealt = True


def is_sharding_point(pipe: object) -> bool:
    return has_method(pipe, "apply_sharding")


def sharding_points(datapipe: DataPipe, group: SHARDING_PRIORITIES) -> list[Any]:
    """The pipes that divide the items for `group`. Raises if an item would pass two of them."""
    points = []
    # For each pipe: the point or the dealt branch that its items have passed.
    divided_by: dict[int, Any] = {}
    for pipe, inputs in upstream_of(datapipe):
        earlier = [divided_by[id(source)] for source in inputs if id(source) in divided_by]
        if earlier:
            divided_by[id(pipe)] = next((point for point in earlier if isinstance(point, Dealt)), earlier[0])
        elif isinstance(pipe, Dealt):
            divided_by[id(pipe)] = pipe
        if not is_sharding_point(pipe) or vars(pipe).get("sharding_group_filter") not in (None, group):
            continue
        first = divided_by.setdefault(id(pipe), pipe)
        if first is pipe:
            points.append(pipe)
        elif not isinstance(first, Dealt):
            raise RuntimeError(
                f"Sharding twice on a single pipeline would lose items: {type(first).__name__} and, after it, "
                f"{type(pipe).__name__} both divide them for {group.name}. Remove one, or give each a group of its "
                f"own, as in `sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)`."
            )
    return points


def give_share(points: list[Any], count: int, index: int, group: SHARDING_PRIORITIES) -> None:
    for point in points:
        if len(inspect.signature(point.apply_sharding).parameters) < 3:
            point.apply_sharding(count, index)
        else:
            point.apply_sharding(count, index, sharding_group=group)


def apply_sharding(datapipe: DataPipe, count: int, index: int, group: SHARDING_PRIORITIES) -> None:
    """Make the graph yield share number `index` of `count`."""
    give_share(sharding_points(datapipe, group), count, index, group)
