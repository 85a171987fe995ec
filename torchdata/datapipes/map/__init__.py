"""Map-style pipes: torch's own and ours."""

from typing import TYPE_CHECKING

from torchdata.datapipes._base import publish
from torchdata.datapipes.map.cache import InMemoryCacheHolder
from torchdata.datapipes.map.from_iter import IterToMapConverter
from torchdata.datapipes.map.unzip import UnZipper, _Column  # noqa: F401 (pickled under this module's name)

if TYPE_CHECKING:
    from torchdata.datapipes._forms import MapBatcher as Batcher
    from torchdata.datapipes._forms import MapConcater as Concater
    from torchdata.datapipes._forms import MapDataPipe
    from torchdata.datapipes._forms import MapMapper as Mapper
    from torchdata.datapipes._forms import MapSequenceWrapper as SequenceWrapper
    from torchdata.datapipes._forms import MapShuffler as Shuffler
    from torchdata.datapipes._forms import MapZipper as Zipper
else:
    from torch.utils.data import MapDataPipe
    from torch.utils.data.datapipes.map import Batcher, Concater, Mapper, SequenceWrapper, Shuffler, Zipper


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
