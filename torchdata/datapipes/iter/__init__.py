"""Iterable pipes: torch's own and ours."""

# Names outside `__all__` are here because pickles refer to them, or because programs for torchdata 0.9 import them.
# ruff: noqa: F401
from typing import TYPE_CHECKING

from torchdata.datapipes._base import publish
from torchdata.datapipes.iter.archives.decompressor import CompressionType, Decompressor, Extractor
from torchdata.datapipes.iter.archives.rar_loader import RarArchiveLoader
from torchdata.datapipes.iter.archives.single_files import Bz2FileLoader, XzFileLoader
from torchdata.datapipes.iter.archives.zip_loader import ZipArchiveLoader
from torchdata.datapipes.iter.cache.disk import EndOnDiskCacheHolder, OnDiskCacheHolder
from torchdata.datapipes.iter.cache.memory import InMemoryCacheHolder
from torchdata.datapipes.iter.flow.dispatch import ShardingRoundRobinDispatcher
from torchdata.datapipes.iter.flow.fullsync import FullSync
from torchdata.datapipes.iter.flow.prefetch import PinMemory, Prefetcher
from torchdata.datapipes.iter.items.batching import InBatchShuffler, Rows2Columnar
from torchdata.datapipes.iter.items.branching import RoundRobinDemultiplexer, UnZipper, _Column, _Dealer, _Hand
from torchdata.datapipes.iter.items.bucketing import BucketBatcher, MaxTokenBucketizer, _BucketSorter
from torchdata.datapipes.iter.items.coroutines import BatchAsyncMapper
from torchdata.datapipes.iter.items.fields import Dropper, Flattener, Slicer
from torchdata.datapipes.iter.items.flatmap import BatchMapper, FlatMapper, ShuffledFlatMapper
from torchdata.datapipes.iter.items.from_map import MapToIterConverter
from torchdata.datapipes.iter.items.grouping import Grouper
from torchdata.datapipes.iter.items.length import Header, LengthSetter
from torchdata.datapipes.iter.items.memory_cell import _MemoryCell
from torchdata.datapipes.iter.items.mixing import MultiplexerLongest, SampleMultiplexer
from torchdata.datapipes.iter.items.numbering import Enumerator, IndexAdder
from torchdata.datapipes.iter.items.packing import _LengthBatcher, _Packer
from torchdata.datapipes.iter.items.random_split import RandomSplitter, _RandomSplit, _SplitPlan
from torchdata.datapipes.iter.items.repetition import Cycler, Repeater
from torchdata.datapipes.iter.items.shard_names import ShardExpander
from torchdata.datapipes.iter.items.skipping import MapOrSkip
from torchdata.datapipes.iter.items.threads import ThreadPoolMapper
from torchdata.datapipes.iter.items.zipping import IterKeyZipper, MapKeyZipper, ZipperLongest
from torchdata.datapipes.iter.records.csv_parsers import CSVDictParser, CSVParser
from torchdata.datapipes.iter.records.dataframe import DataFrameMaker
from torchdata.datapipes.iter.records.handlers import _decode_image, basichandlers, extension_extract_fn, imagehandler
from torchdata.datapipes.iter.records.json_parser import JsonParser
from torchdata.datapipes.iter.records.lines import LineReader, ParagraphAggregator, _join_lines
from torchdata.datapipes.iter.records.parquet import ParquetDataFrameLoader
from torchdata.datapipes.iter.records.routed_decoder import RoutedDecoder, _Decoder, _RoutedDecoder
from torchdata.datapipes.iter.records.tfrecord import TFRecordLoader
from torchdata.datapipes.iter.records.tfrecord_example import TFRecordExample, TFRecordExampleSpec
from torchdata.datapipes.iter.seeking.mix import Mix, _Cycler
from torchdata.datapipes.iter.seeking.packing import LengthBatcher, SequencePacker
from torchdata.datapipes.iter.seeking.windows import Windows
from torchdata.datapipes.iter.shards.jsonl_format import JsonlFormat
from torchdata.datapipes.iter.shards.parquet_format import ParquetFormat
from torchdata.datapipes.iter.shards.pipe import JsonlSamples, ParquetSamples, TarSamples
from torchdata.datapipes.iter.shards.shard_set import _ShardSet
from torchdata.datapipes.iter.shards.subsets import _Listed, _Strata, _Subset
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.iter.shards.tar_format import TarFormat
from torchdata.datapipes.iter.shards.writer import ShardSaver
from torchdata.datapipes.iter.storage.ais import AISFileLister, AISFileLoader
from torchdata.datapipes.iter.storage.by_fsspec import FSSpecFileLister, FSSpecFileOpener, FSSpecSaver
from torchdata.datapipes.iter.storage.by_iopath import IoPathFileLister, IoPathFileOpener, IoPathSaver
from torchdata.datapipes.iter.storage.hashing import HashChecker
from torchdata.datapipes.iter.storage.huggingface import HuggingFaceHubReader
from torchdata.datapipes.iter.storage.online import GDriveReader, HttpReader, OnlineReader
from torchdata.datapipes.iter.storage.s3 import S3FileLister, S3FileLoader
from torchdata.datapipes.iter.storage.saver import Saver
from torchdata.datapipes.iter.tar import TarArchiveLoader, WebDataset, _TarBytes, _TarMember, _TarShard, _TarSparseFile

if TYPE_CHECKING:
    from torchdata.datapipes._forms import (
        Batcher,
        Collator,
        Concater,
        Demultiplexer,
        FileLister,
        FileOpener,
        Filter,
        Forker,
        IterableWrapper,
        IterDataPipe,
        Mapper,
        Multiplexer,
        Sampler,
        ShardingFilter,
        Shuffler,
        StreamReader,
        UnBatcher,
        Zipper,
    )
else:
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


__all__ = [
    "AISFileLister",
    "AISFileLoader",
    "BatchAsyncMapper",
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Concater",
    "Cycler",
    "DataFrameMaker",
    "Decompressor",
    "Demultiplexer",
    "Dropper",
    "EndOnDiskCacheHolder",
    "Enumerator",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Flattener",
    "Forker",
    "FullSync",
    "GDriveReader",
    "Grouper",
    "HashChecker",
    "Header",
    "HttpReader",
    "HuggingFaceHubReader",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IoPathFileLister",
    "IoPathFileOpener",
    "IoPathSaver",
    "IterDataPipe",
    "IterKeyZipper",
    "IterableWrapper",
    "JsonParser",
    "JsonlSamples",
    "LengthBatcher",
    "LengthSetter",
    "LineReader",
    "MapKeyZipper",
    "MapOrSkip",
    "MapToIterConverter",
    "Mapper",
    "MaxTokenBucketizer",
    "Mix",
    "Multiplexer",
    "MultiplexerLongest",
    "OnDiskCacheHolder",
    "OnlineReader",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "ParquetSamples",
    "PinMemory",
    "Prefetcher",
    "RandomSplitter",
    "RarArchiveLoader",
    "Repeater",
    "RoundRobinDemultiplexer",
    "RoutedDecoder",
    "Rows2Columnar",
    "S3FileLister",
    "S3FileLoader",
    "SampleMultiplexer",
    "Sampler",
    "Saver",
    "SequencePacker",
    "ShardExpander",
    "ShardSaver",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "ShuffledFlatMapper",
    "Shuffler",
    "Slicer",
    "StreamReader",
    "TFRecordLoader",
    "TarArchiveLoader",
    "TarSamples",
    "ThreadPoolMapper",
    "UnBatcher",
    "UnZipper",
    "WebDataset",
    "Windows",
    "XzFileLoader",
    "ZipArchiveLoader",
    "Zipper",
    "ZipperLongest",
    "basichandlers",
    "imagehandler",
]

publish(globals())
