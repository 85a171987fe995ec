"""Checks a graph for common mistakes."""

from typing import Any

from torchdata.dataloader2.graph import DataPipe
from torchdata.dataloader2.graph.sharding import is_sharding_point
from torchdata.dataloader2.graph.utils import has_method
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
