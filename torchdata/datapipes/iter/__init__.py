"""Iterable pipes: torch's own and ours."""

# ruff: noqa: F401, F403
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import (
    Batcher,
    Collator,
    Concater,
    Demultiplexer,
    FileLister,
    FileOpener,
    Filter,
    Forker,
    Grouper,
    IterableWrapper,
    Mapper,
    Multiplexer,
    Sampler,
    ShardingFilter,
    Shuffler,
    StreamReader,
    UnBatcher,
    Zipper,
)

from torchdata.datapipes._base import publish
from torchdata.datapipes.iter.archives import *
from torchdata.datapipes.iter.cache import *
from torchdata.datapipes.iter.flow import *
from torchdata.datapipes.iter.items import *
from torchdata.datapipes.iter.records import *
from torchdata.datapipes.iter.storage import *
from torchdata.datapipes.iter.tar import *

publish(globals())
