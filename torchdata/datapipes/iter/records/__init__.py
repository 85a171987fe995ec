"""Lines, CSV, JSON, TFRecord, Parquet and decoding."""

from torchdata.datapipes.iter.records.csv_parsers import CSVDictParser, CSVParser
from torchdata.datapipes.iter.records.json_parser import JsonParser
from torchdata.datapipes.iter.records.lines import LineReader, ParagraphAggregator, _join_lines

__all__ = ["CSVDictParser", "CSVParser", "JsonParser", "LineReader", "ParagraphAggregator", "_join_lines"]
