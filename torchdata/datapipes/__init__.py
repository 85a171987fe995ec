"""Composable stages of a data pipeline: `iter` for streams, `map` for indexed data, `utils` for their helpers."""

# First, because the modules below may be overwritten by an old torchdata's.
from torchdata.datapipes import _upstream_check  # noqa: F401

# isort: split
from torch.utils.data import DataChunk, functional_datapipe

from torchdata.datapipes import iter, map, utils
from torchdata.datapipes._base import Stage
from torchdata.datapipes._traits import Traits, same_count, traits_of
from torchdata.datapipes.iter.seeking.source import SeekableSource

__all__ = [
    "DataChunk",
    "SeekableSource",
    "Stage",
    "Traits",
    "functional_datapipe",
    "iter",
    "map",
    "same_count",
    "traits_of",
    "utils",
]
