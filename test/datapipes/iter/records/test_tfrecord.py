import gc
import gzip
import io
import struct
import tracemalloc
import zlib

import pytest
import torch
from hypothesis import given as for_all
from hypothesis import strategies as st

from support.archives import Trickle, given
from support.contract import plain
from support.records import checksum, example, tfrecord_bytes

pytest.importorskip("google.protobuf")
pytest.importorskip("google_crc32c")

VALUES = st.one_of(
    st.lists(values, max_size=4)
    for values in (st.binary(max_size=5), st.floats(width=32, allow_nan=False), st.integers(-(2**63), 2**63 - 1))
)
SAMPLE = example(
    {"f": [0.5, 1.5, 2.5, 3.5], "i": [7], "b": [b"x\0"], "none": []},
    {"fs": [[1.0, 2.0], [3.0, 4.0]], "bs": [[b"a"], [b"b"]], "ragged": [[1], [2, 3]]},
)


def load(data, **options):
    return list(given("a.tfrecord", data).load_from_tfrecord(**options))


@for_all(st.dictionaries(st.text("aé", max_size=2), VALUES), st.dictionaries(st.sampled_from("xy"), st.lists(VALUES)))
def test_reads_what_was_written(context, sequences):
    data = tfrecord_bytes(example(context), b"", example(context, sequences))
    assert plain(load(Trickle(data))) == [context, {}, {**context, **sequences}]


def test_types_without_a_spec():
    load(tfrecord_bytes(SAMPLE))
    gc.collect()
    [found] = load(tfrecord_bytes(SAMPLE))
    assert (found["f"].dtype, found["i"].dtype, type(found["b"])) == (torch.float32, torch.int64, list)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "expected"),
    [
        ("f", (-1, 2), torch.float64, [[0.5, 1.5], [2.5, 3.5]]),
        ("i", (), torch.int32, 7),
        ("i", (1, 1), None, [[7]]),
        ("i", None, torch.float32, [7]),
        ("b", (), None, b"x\0"),
        ("none", (-1,), torch.int8, []),
        ("fs", (-1,), torch.int16, [1, 2, 3, 4]),
        ("bs", (-1,), None, [b"a", b"b"]),
        ("bs", (1, 2), None, [[b"a", b"b"]]),
        ("ragged", None, None, [[1], [2, 3]]),
    ],
)
def test_spec(name, shape, dtype, expected):
    [found] = load(tfrecord_bytes(SAMPLE), spec={name: (shape, dtype)})
    assert plain(found) == {name: expected}
    assert dtype is None or found[name].dtype == dtype


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("z", None),
        ("f", ((3,), torch.int8)),
        ("b", ((), torch.int8)),
        ("bs", ((), None)),
        ("ragged", (None, torch.int8)),
    ],
)
def test_example_that_does_not_fit_the_spec(name, wanted):
    with pytest.raises(RuntimeError, match=rf"record 0 of a\.tfrecord.*'{name}'"):
        load(tfrecord_bytes(SAMPLE), spec={name: wanted})


@pytest.mark.parametrize("spec", [["x"], {"x": torch.int8}])
def test_malformed_spec_is_refused_when_built(spec):
    with pytest.raises(TypeError, match="`spec` must map"):
        given("a", b"").load_from_tfrecord(spec)


def test_every_changed_byte_and_truncation_names_its_record():
    record = tfrecord_bytes(example({"x": [1]}))
    for index in range(len(record)):
        changed = record[:index] + bytes([record[index] ^ 1]) + record[index + 1 :]
        for damaged in (changed, record[: index or 1]):
            with pytest.raises(RuntimeError, match=rf"record 1 of a\.tfrecord, at byte {len(record)}"):
                load(record + damaged)


@pytest.mark.parametrize(("length", "reason"), [(2**60, "the limit is"), (2**31 - 1, "ends inside")])
def test_false_length_with_a_true_checksum_takes_no_memory(tmp_path, length, reason):
    header = struct.pack("<Q", length)
    (tmp_path / "a").write_bytes(header + checksum(header) + bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(RuntimeError, match=reason), open(tmp_path / "a", "rb") as file:
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_writer_that_leaves_checksums_out():
    data = tfrecord_bytes(example({"x": [1]}), checksum=lambda _: bytes(4))
    with pytest.raises(RuntimeError, match="verify=False"):
        load(data)
    assert plain(load(data, verify=False)) == [{"x": [1]}]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("library", [gzip, zlib])
def test_compressed_files_are_named_and_can_be_read(library, verify):
    data = library.compress(tfrecord_bytes(example({"x": [1]})))
    with pytest.raises(RuntimeError, match=rf"{library.__name__}-compressed.*decompress\(\)"):
        load(data, verify=verify)
    assert plain(list(given("a.tfrecord", data).decompress().load_from_tfrecord())) == [{"x": [1]}]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"\xff\xff", "not a tf.train.Example"),
        (b"\x18\x01", "not a tf.train.Example"),
        (example({"x": [1]}, {"x": [[2]]}), "both a context feature and a sequence"),
    ],
)
def test_records_that_are_not_examples(record, reason):
    with pytest.raises(RuntimeError, match=reason):
        load(tfrecord_bytes(record))


def test_a_bare_stream_can_be_rewound_for_another_pass():
    stream = io.BytesIO(tfrecord_bytes(example({"x": [b"1"]})))
    pipe = given("a", stream).load_from_tfrecord()
    assert list(pipe) == [{"x": [b"1"]}]
    stream.seek(0)
    assert list(pipe) == [{"x": [b"1"]}]


@pytest.mark.parametrize(("value", "dtype"), [(1.5, torch.int64), (300, torch.uint8)])
def test_a_spec_cuts_no_value(value, dtype):
    with pytest.raises(RuntimeError, match=r"'x' does not fit .* fraction"):
        list(given("a", tfrecord_bytes(example({"x": [value]}))).load_from_tfrecord(spec={"x": (None, dtype)}))
