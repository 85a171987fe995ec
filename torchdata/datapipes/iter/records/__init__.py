"""Lines, CSV, JSON, TFRecord, Parquet and decoding."""

from torchdata.datapipes.iter.records.csv_parsers import CSVDictParser, CSVParser
from torchdata.datapipes.iter.records.dataframe import DataFrameMaker
from torchdata.datapipes.iter.records.handlers import _decode_image, basichandlers, extension_extract_fn, imagehandler
from torchdata.datapipes.iter.records.json_parser import JsonParser
from torchdata.datapipes.iter.records.lines import LineReader, ParagraphAggregator, _join_lines
from torchdata.datapipes.iter.records.parquet import ParquetDataFrameLoader
from torchdata.datapipes.iter.records.routed_decoder import RoutedDecoder, _RoutedDecoder
from torchdata.datapipes.iter.records.tfrecord import TFRecordLoader
from torchdata.datapipes.iter.records.tfrecord_example import TFRecordExample, TFRecordExampleSpec

__all__ = [
    "CSVDictParser",
    "CSVParser",
    "DataFrameMaker",
    "JsonParser",
    "LineReader",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "RoutedDecoder",
    "TFRecordExample",
    "TFRecordExampleSpec",
    "TFRecordLoader",
    "_RoutedDecoder",
    "_decode_image",
    "_join_lines",
    "basichandlers",
    "extension_extract_fn",
    "imagehandler",
]
