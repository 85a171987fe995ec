import gzip
import io

import numpy
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from torchdata.datapipes.utils import decode_sample, encode_sample

pytestmark = pytest.mark.filterwarnings("error")
PIXELS = numpy.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=numpy.uint8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def round_trip(name, value):
    return decode_sample(encode_sample({name: value}), extended=True)[name]


@example("a\0,\0b\0\n\0", 0, None, "")
@given(st.text() | st.text("\ufeffa\0\n"), st.integers(), JSON, st.sampled_from(["", ".gz", ".bz2", ".zst"]))
def test_text_labels_and_json_come_back(text, label, value, suffix):
    fields = {".txt": text, ".cls": label, ".json": value, ".jsonl": [value, value], ".bin": b"raw"}
    sample = {"__key__": "a", **{name + suffix: value for name, value in fields.items()}}
    assert decode_sample(encode_sample(sample), extended=True) == sample


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        *[(name, PIXELS) for name in (".png", ".webp", ".tif", ".bmp", ".ppm", ".npy", ".npy.xz")],
        (".webp", numpy.dstack([PIXELS, PIXELS[..., 0] // 128 * 255])),
        (".png", PIXELS[..., 0] * numpy.uint16(257)),
        (".tif", PIXELS[..., 0] / numpy.float32(7)),
    ],
)
def test_pixels_come_back(name, pixels):
    assert numpy.array_equal(round_trip(name, pixels), pixels)


def test_tensors_and_numpy_values():
    assert numpy.array_equal(round_trip(".png", torch.from_numpy(PIXELS).permute(2, 0, 1)), PIXELS)
    assert round_trip(".cls", torch.tensor(3)) == round_trip(".cls", numpy.int64(3)) == 3
    assert round_trip(".json", {"box": numpy.arange(2), "p": torch.tensor(0.5)}) == {"box": [0, 1], "p": 0.5}
    arrays = round_trip(".npz", {"file": torch.ones(2, requires_grad=True)})
    assert {name: array.tolist() for name, array in arrays.items()} == {"file": [1, 1]}


def test_a_jpeg_is_encoded_again_only_if_it_has_changed():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG", quality=40)
    sample = decode_sample({".jpg": file.getvalue()})
    assert encode_sample(sample) == {".jpg": file.getvalue()}
    assert encode_sample({".png": sample[".jpg"]})[".png"].startswith(b"\x89PNG")
    sample[".jpg"].paste((9, 9, 9), (0, 0, 12, 8))
    assert numpy.allclose(round_trip(".jpg", sample[".jpg"]), 9, atol=1)


def test_bytes_and_streams_are_stored_as_they_are():
    packed, stream = gzip.compress(b"[1]"), io.BytesIO(b"whole")
    stream.read(2)
    sample = {"__url__": "u", ".json.gz": packed, ".jpg": bytearray(b"junk"), ".txt": stream, ".tags": "a b"}
    assert encode_sample(sample) == {**sample, ".txt": b"whole", ".tags": b"a b"}
    assert stream.closed


def test_handlers():
    encoded = encode_sample({".a.txt": ["x", "y"], ".txt": "z", ".raw.a.txt": b"1"}, {"a.txt": " ".join})
    assert encoded == {".a.txt": b"x y", ".txt": b"z", ".raw.a.txt": b"1"}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        (".cls", 1.5, "integer"),
        (".txt", None, "str or bytes"),
        (".json", {1}, "cannot hold a set"),
        (".npy", [{}], "pickle"),
        (".npy", numpy.ma.masked_equal([1, 2], 1), "mask"),
        ("label", 3, "`handlers`"),
        (".png", PIXELS / 255, "uint8"),
        (".png", PIXELS[..., 0].astype(numpy.int32), "cannot hold"),
        (".jpg", Image.new("RGBA", (1, 1)), "cannot hold"),
        (".gif", PIXELS, "cannot hold"),
    ],
)
def test_a_value_that_does_not_fit_is_named(name, value, reason):
    with pytest.raises(ValueError, match=f"'{name}' of sample 'k'.*{reason}"):
        encode_sample({"__key__": "k", name: value})
