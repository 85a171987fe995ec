"""Pipes that transform, batch, combine and split items."""

from torchdata.datapipes.iter.items.batching import InBatchShuffler, Rows2Columnar
from torchdata.datapipes.iter.items.branching import RoundRobinDemultiplexer, UnZipper, _Column, _Dealer, _Hand
from torchdata.datapipes.iter.items.bucketing import BucketBatcher, MaxTokenBucketizer, _BucketSorter
from torchdata.datapipes.iter.items.coroutines import BatchAsyncMapper
from torchdata.datapipes.iter.items.fields import Dropper, Flattener, Slicer
from torchdata.datapipes.iter.items.flatmap import BatchMapper, FlatMapper, ShuffledFlatMapper
from torchdata.datapipes.iter.items.from_map import MapToIterConverter
from torchdata.datapipes.iter.items.length import Header, LengthSetter
from torchdata.datapipes.iter.items.mixing import MultiplexerLongest, SampleMultiplexer
from torchdata.datapipes.iter.items.numbering import Enumerator, IndexAdder
from torchdata.datapipes.iter.items.random_split import RandomSplitter, _RandomSplit, _SplitPlan
from torchdata.datapipes.iter.items.repetition import Cycler, Repeater
from torchdata.datapipes.iter.items.shard_names import ShardExpander
from torchdata.datapipes.iter.items.skipping import MapOrSkip
from torchdata.datapipes.iter.items.threads import ThreadPoolMapper
from torchdata.datapipes.iter.items.zipping import IterKeyZipper, MapKeyZipper, ZipperLongest

__all__ = [
    "BatchAsyncMapper",
    "BatchMapper",
    "BucketBatcher",
    "Cycler",
    "Dropper",
    "Enumerator",
    "FlatMapper",
    "Flattener",
    "Header",
    "InBatchShuffler",
    "IndexAdder",
    "IterKeyZipper",
    "LengthSetter",
    "MapKeyZipper",
    "MapOrSkip",
    "MapToIterConverter",
    "MaxTokenBucketizer",
    "MultiplexerLongest",
    "RandomSplitter",
    "Repeater",
    "RoundRobinDemultiplexer",
    "Rows2Columnar",
    "SampleMultiplexer",
    "ShardExpander",
    "ShuffledFlatMapper",
    "Slicer",
    "ThreadPoolMapper",
    "UnZipper",
    "ZipperLongest",
    "_BucketSorter",
    "_Column",
    "_Dealer",
    "_Hand",
    "_RandomSplit",
    "_SplitPlan",
]
