import collections
import datetime
import functools

import numpy as np
import pytest
import torch

from support.archives import Trickle, given, zip_bytes
from torchdata.datapipes.iter import IterableWrapper

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

Row = collections.namedtuple("Row", ["y", "x"])
NOON = datetime.datetime(2020, 1, 1, 12, microsecond=5)
TYPES = {"x": pa.int8(), "y": pa.string()}
TABLE = pa.table({"x": [1, 2, 300], "y": ["a", "b", "c"], "p": [{"u": 1, "v": 2}] * 3})


def frames(rows, **options):
    return list(IterableWrapper(rows).dataframe(**options))


@pytest.fixture
def path(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=2, write_page_checksum=True, compression="none")
    return tmp_path / "a.parquet"


def loaded(item, **options):
    return list(IterableWrapper([item], deepcopy=False).load_parquet_as_df(**options))


@pytest.mark.parametrize("row", [(1, "a"), [1, "a"], {"y": "a", "x": 1}, Row("a", 1), (torch.tensor(1), "a")])
@pytest.mark.parametrize(
    "options",
    [{"dtype": TYPES}, {"dtype": pa.struct(TYPES)}, {"dtype_generator": functools.partial(pa.schema, TYPES)}],
)
def test_rows_of_any_kind_take_the_dtype(row, options):
    assert frames([row], **options) == [pa.table({"x": [1], "y": ["a"]}, pa.schema(TYPES))]


def test_types_that_cannot_be_inferred():
    dtype = {"big": pa.uint64(), "map": pa.map_(pa.string(), pa.int8()), "pair": pa.struct(TYPES)}
    [table] = frames([(2**63, {"k": 1}, (1, "a"))], dtype=dtype)
    assert table.to_pylist() == [{"big": 2**63, "map": [("k", 1)], "pair": {"x": 1, "y": "a"}}]


def test_key_that_the_first_row_lacks_is_kept():
    assert frames([{"x": 1}, {"y": 2}])[0].to_pydict() == {"x": [1, None], "y": [None, 2]}


def test_tensors_and_arrays_become_lists():
    [table] = frames([{"t": torch.eye(2), "a": np.eye(2), "v": np.arange(2)}])
    assert table.to_pylist() == [{"t": [[1, 0], [0, 1]], "a": [[1, 0], [0, 1]], "v": [0, 1]}]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([(1, 2)], {}, "row 0.*`columns`"),
        ([(1,), (1, 2)], {"columns": ["x"]}, "2 values in row 1"),
        ([1, "a"], {"columns": ["x"]}, "'x' of rows 0 to 1"),
        ([300], {"dtype": {"x": pa.int8()}}, "'x' of rows 0 to 0 does not fit int8"),
        ([1.5], {"dtype": {"x": pa.int8()}}, "does not fit int8"),
        ([np.float32(1.5)], {"dtype": {"x": pa.int8()}}, "does not fit int8"),
        ([[[1.5]]], {"dtype": {"x": pa.list_(pa.int8())}}, "does not fit list"),
        ([{"x": {"k": 1.5}}], {"dtype": {"x": pa.map_(pa.string(), pa.int8())}}, "1.5"),
        ([{"x": [("k", 1.5)]}], {"dtype": {"x": pa.map_(pa.string(), pa.int8())}}, "1.5"),
        ([{"p": (1.5, "a")}], {"dtype": {"p": pa.struct(TYPES)}}, "1.5"),
        ([{"p": [{"x": 1, "z": 2}]}], {"dtype": {"p": pa.list_(pa.struct(TYPES))}}, "'z'"),
        ([2**63, 1.5], {"dtype": {"x": pa.uint64()}}, "1.5"),
        ([NOON], {"dtype": {"x": pa.timestamp("s")}}, "does not fit timestamp"),
        ([NOON], {"dtype": {"x": pa.date32()}}, "does not fit date"),
    ],
)
def test_rows_that_do_not_fit(rows, options, message):
    with pytest.raises(ValueError, match=message):
        frames(rows, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dataframe_size": 0},
        {"device": "cuda"},
        {"dtype": int},
        {"columns": "x"},
        {"columns": []},
        {"dtype": {}},
        {"dtype": TYPES, "dtype_generator": dict},
    ],
)
def test_bad_arguments_are_refused_when_built(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}`"):
        IterableWrapper([]).dataframe(**options)


def test_parquet_from_paths_and_streams(path):
    data, expected = path.read_bytes(), [TABLE.slice(0, 2), TABLE.slice(2)]
    for item in (path, str(path), ("a", Trickle(data, 99)), Trickle(data, 99)):
        assert loaded(item) == expected
    assert list(given("a.zip", zip_bytes({"a": data})).load_from_zip().load_parquet_as_df(use_threads=True)) == expected


def test_parquet_columns_and_dtype(path):
    assert loaded(path, columns=["y", "p.v"])[1].to_pylist() == [{"y": "c", "p": {"v": 2}}]
    assert loaded(path, dtype={"x": pa.int16()})[1] == pa.table({"x": pa.array([300], pa.int16())})
    with pytest.raises(ValueError, match=r"'x' of .*a\.parquet does not fit int8"):
        loaded(path, dtype=TYPES)
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'z'"):
        loaded(path, columns=["x", "z"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": {"p": pa.struct({"u": pa.int8()})}}, r"fields are \['u', 'v'\]"),
        ({"dtype": {"p": pa.struct(dict.fromkeys("uvw", pa.int8()))}}, r"fields are \['u', 'v'\]"),
        ({"dtype": {"l": pa.list_(pa.struct({"u": pa.int8()}))}}, r"fields are \['u', 'v'\]"),
        ({"dtype": {"p.u": pa.int8()}}, "no column 'p.u'"),
        ({"dtype": {"a.b": pa.bool_()}}, "would be cut"),
        ({"dtype": {"t": pa.date32()}}, "does not fit date"),
        ({"columns": ["a"]}, "no column 'a'"),
    ],
)
def test_parquet_loses_no_value_to_a_cast_or_a_name(path, options, message):
    point = {"u": 1, "v": 2}
    pq.write_table(pa.table({"p": [point], "l": [[point]], "a.b": [0.5], "t": [NOON]}), path)
    with pytest.raises(ValueError, match=message):
        loaded(path, **options)
    assert loaded(path, dtype={"p": pa.struct(dict.fromkeys("uv", pa.int8()))})[0].to_pylist() == [{"p": point}]


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowNotImplementedError("Nested data conversions not implemented for chunked array outputs"),
        pa.ArrowInvalid("offset overflow while concatenating arrays"),
    ],
)
def test_a_row_group_that_pyarrow_cannot_read_at_once(path, monkeypatch, error):
    """The real limit is 2 GiB in one nested column. Here it is five rows."""
    table, real = pa.table({"p": [{"u": number} for number in range(100)]}), pq.ParquetFile.iter_batches
    pq.write_table(table, path)

    def limited(file, size, *arguments):
        if size > 5:
            raise error
        return real(file, size, *arguments)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", limited)
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda file, *_, **__: limited(file, 100))
    assert loaded(path) == [table]


def test_damaged_parquet(path):
    data = path.read_bytes()
    changed = data.replace(b"\x01\0\0\0a\x01\0\0\0b", b"\x01\0\0\0a\x01\0\0\0B")
    for damaged in (b"", data[:-9], changed):
        path.write_bytes(damaged)
        with pytest.raises((ValueError, OSError), match=r"Cannot read .*a\.parquet"):
            loaded(path)
