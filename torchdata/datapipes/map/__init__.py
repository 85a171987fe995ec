"""Map-style pipes: torch's own and ours."""

from torch.utils.data import MapDataPipe
from torch.utils.data.datapipes.map import Batcher, Concater, Mapper, SequenceWrapper, Shuffler, Zipper

from torchdata.datapipes._base import publish
from torchdata.datapipes.map.cache import InMemoryCacheHolder
from torchdata.datapipes.map.from_iter import IterToMapConverter
from torchdata.datapipes.map.unzip import UnZipper, _Column  # noqa: F401 (pickled under this module's name)

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]

publish(globals())
