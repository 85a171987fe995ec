"""What is read is what was written, for generated values of every type that has an exact format."""

import gzip
import io
import tempfile

import numpy
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper, TarSamples
from torchdata.datapipes.utils import decode_sample, encode_sample

webdataset, soundfile = pytest.importorskip("webdataset"), pytest.importorskip("soundfile")

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)
SIDES = st.tuples(st.integers(1, 5), st.integers(1, 5))
ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
TENSORS = st.builds(
    lambda values, dtype: torch.from_numpy(values).to(dtype),
    arrays.arrays("f4", SIDES),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool]),
)
PIXELS = st.one_of(
    arrays.arrays(st.sampled_from(["?", "u1", "u2", "i4", "f4"]), SIDES),
    arrays.arrays("u1", st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(2, 4))),
)
SOUNDS = st.tuples(
    arrays.arrays("i2", st.tuples(st.integers(1, 2), st.integers(0, 40))), st.sampled_from([8000, 44100])
)
VALUES = {
    "txt": st.text() | st.text("\ufeffa\0\r\n"),
    "cls": st.integers(),
    "json": JSON.filter(lambda value: not isinstance(value, str)),
    "jsonl": st.lists(JSON, max_size=2),
    "bin": st.binary(),
    "npy": ARRAYS | TENSORS,
    "npz": st.dictionaries(st.sampled_from(["a", "file", "é"]), ARRAYS | TENSORS, max_size=2),
    **dict.fromkeys(["png", "tif", "webp", "bmp", "gif", "ppm"], PIXELS | PIXELS.map(Image.fromarray)),
    **dict.fromkeys(["wav", "flac"], SOUNDS),
}
# Each example has values of every kind, because starting the workers costs more than the rest.
FIELDS = st.tuples(
    *[st.tuples(st.just(kind), st.sampled_from(["", ".gz"]), values) for kind, values in VALUES.items()] * 2
)


def assert_equal(found, put, kind):
    if kind == "npz":
        assert found.keys() == put.keys()
        for name in put:
            assert_equal(found[name], put[name], "npy")
    elif kind in ("wav", "flac"):
        assert found[1] == put[1] and numpy.array_equal(numpy.asarray(found[0]) * 2**15, put[0])
    elif isinstance(put, torch.Tensor):
        numpy.testing.assert_array_equal(found, (put.double() if put.is_floating_point() else put).numpy())
    elif isinstance(put, (numpy.ndarray, Image.Image)):
        assert numpy.shape(found) == numpy.shape(put)
        numpy.testing.assert_array_equal(numpy.asarray(found), numpy.asarray(put))
        # NumPy's pickles change the byte order.
        assert kind != "npy" or found.dtype.str[1:] == put.dtype.str[1:]
    else:
        assert found == put and type(found) is type(put)


def decoded_by_others(kind, data):
    """Through webdataset's decoders where it has them, and else the format's own library."""
    if kind in ("wav", "flac"):
        frames, rate = soundfile.read(io.BytesIO(data), always_2d=True)
        return frames.T, rate
    if kind == "jsonl":
        return [decoded_by_others("json", line) for line in data.splitlines()]
    if kind in ("txt", "cls", "json", "npy", "npz"):
        return webdataset.autodecode.basichandlers(f".{kind}", data)
    return data if kind == "bin" else Image.open(io.BytesIO(data))


def is_writable(field):
    kind, suffix, value = field
    try:
        encode_sample({kind + suffix: value})
    except ValueError:
        # Only these formats lack room for some of the generated values.
        assert (
            kind in ("png", "tif", "webp", "bmp", "gif", "ppm")
            or (kind, numpy.size(value[0])) == ("flac", 0)
            or value[0] == "\ufeff"
        )
        return False
    return True


def decode(sample):
    return decode_sample(sample, extended=True)


@settings(max_examples=25, phases=[Phase.generate])
@given(FIELDS, st.sampled_from([".tar", ".tar.gz"]))
def test_generated_samples_come_back_through_workers_and_through_webdataset(fields, ending):
    fields = list(filter(is_writable, fields))
    samples = [{"__key__": str(number), kind + suffix: value} for number, (kind, suffix, value) in enumerate(fields)]
    with tempfile.TemporaryDirectory() as folder:
        shards = list(IterableWrapper(samples).save_to_shards(folder + "/{}" + ending, max_samples=8))
        service = MultiProcessingReadingService(2, "fork")
        with DataLoader2(TarSamples(shards).map(decode), reading_service=service) as loader:
            ours = sorted(loader, key=lambda sample: int(sample["__key__"].rpartition("/")[2]))
        theirs = list(webdataset.WebDataset(shards, shardshuffle=False))
    for (kind, suffix, value), our, their in zip(fields, ours, theirs, strict=True):
        assert_equal(our[f".{kind}{suffix}"], value, kind)
        data = their[kind + suffix]
        assert_equal(decoded_by_others(kind, gzip.decompress(data) if suffix else data), value, kind)
