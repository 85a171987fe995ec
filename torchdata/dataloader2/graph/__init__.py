"""Reading, editing and seeding a graph of pipes."""

from torchdata.dataloader2.graph.settings import set_datapipes_seed, set_graph_random_seed
from torchdata.dataloader2.graph.utils import find_dps, list_dps, remove_dp, replace_dp
from torchdata.datapipes.utils.traverse import DataPipe, DataPipeGraph, traverse_dps

__all__ = [
    "DataPipe",
    "DataPipeGraph",
    "find_dps",
    "list_dps",
    "remove_dp",
    "replace_dp",
    "set_datapipes_seed",
    "set_graph_random_seed",
    "traverse_dps",
]
