"""Checks a graph for common mistakes."""

from torchdata.dataloader2.graph import DataPipe
from torchdata.datapipes.iter import ShardingFilter, Shuffler
from torchdata.datapipes.utils.topology import upstream_of


def _check_shuffle_before_sharding(datapipe: DataPipe) -> bool:
    """Whether every way into every `sharding_filter` has a `shuffle`, so that each epoch makes new shards."""
    shuffled: set[int] = set()
    for pipe, inputs in upstream_of(datapipe):
        if isinstance(pipe, Shuffler) or (inputs and shuffled.issuperset(map(id, inputs))):
            shuffled.add(id(pipe))
        elif isinstance(pipe, ShardingFilter):
            return False
    return True
