"""Pipes that transform, batch, combine and split items."""

from torchdata.datapipes.iter.items.flatmap import FlatMapper
from torchdata.datapipes.iter.items.from_map import MapToIterConverter
from torchdata.datapipes.iter.items.length import Header, LengthSetter
from torchdata.datapipes.iter.items.mixing import SampleMultiplexer
from torchdata.datapipes.iter.items.repetition import Cycler, Repeater

__all__ = [
    "Cycler",
    "FlatMapper",
    "Header",
    "LengthSetter",
    "MapToIterConverter",
    "Repeater",
    "SampleMultiplexer",
]
