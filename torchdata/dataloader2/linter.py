"""Checks a graph for common mistakes."""

import warnings
from typing import Any

from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import has_method
from torchdata.dataloader2.random.later_passes import is_shuffle
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.utils.topology import upstream_of


def _is_shuffle(pipe: Any) -> bool:
    return has_method(pipe, "set_seed") and has_method(pipe, "set_shuffle")


def _check_shuffle_before_sharding(datapipe: DataPipe) -> bool:
    """Whether every way into every `sharding_filter` has a `shuffle`, so that each epoch makes new shards."""
    shuffled: set[int] = set()
    for pipe, inputs in upstream_of(datapipe):
        if _is_shuffle(pipe) or (inputs and shuffled.issuperset(map(id, inputs))):
            shuffled.add(id(pipe))
        elif is_sharding_point(pipe) and inputs:
            return False
    return True


def _warn_of_reshuffled_shards(datapipe: DataPipe) -> None:
    """A seed lasts one pass, so in later cycles each worker shuffles in its own way before it takes its share."""
    # For each pipe, the shufflers that its items have passed.
    passed: dict[int, set[int]] = {}
    sharded: set[int] = set()
    cycled: set[int] = set()
    for pipe, inputs in upstream_of(datapipe):
        shufflers = passed[id(pipe)] = set().union(*(passed.get(id(source), ()) for source in inputs))
        if is_shuffle(pipe):
            shufflers.add(id(pipe))
        elif is_sharding_point(pipe):
            sharded |= shufflers
        elif traits_of(pipe).passes > 1:
            cycled |= shufflers
    if sharded & cycled:
        warnings.warn(
            "`cycle` repeats a `shuffle` that comes before a sharding point, so from the second cycle on the shares "
            "may overlap and miss items. Write `cycle().shuffle().sharding_filter()` or "
            "`sharding_filter().shuffle().cycle()`.",
            stacklevel=1,
        )
