import pytest

from support.archives import opened
from support.contract import Case
from support.records import example, tfrecord_bytes
from torchdata.datapipes.iter import IterableWrapper, RoutedDecoder


def files(request, content, mode="b"):
    return opened(request.getfixturevalue("tmp_path"), {"a": content, "b": content}, mode)


def tfrecords(request):
    pytest.importorskip("google.protobuf")
    pytest.importorskip("google_crc32c")
    return files(request, tfrecord_bytes(example({"x": [1, 2]}), example({"x": [b"3"]}))).load_from_tfrecord()


def dataframes(request):
    pa = pytest.importorskip("pyarrow")
    return IterableWrapper(range(5)).dataframe(2, dtype=pa.schema({"x": pa.int8()}))


def parquet(request):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = request.getfixturevalue("tmp_path") / "a.parquet"
    pq.write_table(pa.table({"x": range(5)}), path, row_group_size=2)
    return IterableWrapper([str(path)]).load_parquet_as_df()


def decoded(request):
    return RoutedDecoder(opened(request.getfixturevalue("tmp_path"), {"a.cls": b"1", "a.txt": b"one"}))


def saved(request):
    pattern = request.getfixturevalue("tmp_path") / "{}.tar"
    return IterableWrapper([{".cls": label} for label in range(5)]).save_to_shards(pattern, max_samples=2)


CASES = [
    Case("iter.ShardSaver", saved),
    Case("iter.TFRecordLoader", tfrecords),
    Case("iter.DataFrameMaker", dataframes, length=3),
    Case("iter.ParquetDataFrameLoader", parquet),
    Case("iter.RoutedDecoder", decoded),
    Case("iter.LineReader", lambda request: files(request, b"1\n2\n").readlines()),
    Case("iter.ParagraphAggregator", lambda request: files(request, b"1\n2\n\n3").readlines().lines_to_paragraphs()),
    Case("iter.CSVParser", lambda request: files(request, b"x,y\n1,2\n", "t").parse_csv()),
    Case("iter.CSVDictParser", lambda request: files(request, b"x,y\n1,2\n3,4\n").parse_csv_as_dict()),
    Case("iter.JsonParser", lambda request: files(request, b"[1, 2]").parse_json_files()),
]
