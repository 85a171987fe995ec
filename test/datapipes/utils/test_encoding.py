import gzip
import io
import json
import pickle

import numpy
import pytest
import torch
from PIL import Image

from torchdata.datapipes.utils import decode_sample, encode_sample

pytestmark = pytest.mark.filterwarnings("error")
PIXELS = numpy.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=numpy.uint8)


def round_trip(name, value):
    return decode_sample(encode_sample({name: value}), extended=True)[name]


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


def test_a_jpeg_keeps_its_bytes_when_opened_by_pillow_or_sent_from_a_worker(tmp_path):
    Image.fromarray(PIXELS).resize((96, 64)).save(path := tmp_path / "a.jpg", quality=40)
    data = path.read_bytes()
    with Image.open(path) as closed:
        closed.load()
    sent = pickle.loads(pickle.dumps(decode_sample({".jpg": data}, upright_rgb=True)[".jpg"]))
    for image in Image.open(io.BytesIO(data)), closed, sent:
        assert encode_sample({".jpg": image}) == {".jpg": data}
    assert data not in pickle.dumps(sent.crop((0, 0, 8, 8)))
    (loaded := Image.open(io.BytesIO(data))).load()
    assert len(encode_sample({".jpg": loaded})[".jpg"]) < 1.1 * len(data)


def test_metadata_that_has_been_removed_stays_out():
    (exif := Image.Exif())[315] = "a private name"
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG", exif=exif)
    sample = decode_sample({".jpg": file.getvalue()})
    del sample[".jpg"].info["exif"]
    assert b"private" not in encode_sample(sample)[".jpg"]


def test_a_changed_avif_from_a_worker():
    image = pickle.loads(pickle.dumps(round_trip(".avif", PIXELS)))
    image.paste((9, 9, 9), (0, 0, 12, 8))
    assert numpy.allclose(round_trip(".avif", image), 9, atol=2)


def test_an_animation_is_not_taken_for_its_first_frame():
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "GIF", save_all=True, append_images=[Image.new("L", (1, 1), 9)])
    with pytest.raises(ValueError, match="several frames"):
        encode_sample({".png": Image.open(file)})


def test_json_text_is_stored_as_it_is():
    text = json.dumps({"caption": "猫"}, ensure_ascii=False, indent=1)
    assert encode_sample({"json": text, ".jsonl": "1\n\n[2]\n"}) == {"json": text.encode(), ".jsonl": b"1\n\n[2]\n"}
    assert round_trip(".json.gz", text) == {"caption": "猫"}


def test_bfloat16_keeps_its_values():
    latent = torch.tensor([1e30, -0.1]).bfloat16()
    assert round_trip(".npy", latent).tolist() == round_trip(".npz", {"a": latent})["a"].tolist() == latent.tolist()


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_raw_bytes_are_compressed_whatever_they_resemble(suffix):
    for raw in numpy.eye(10, dtype="<i4")[1].tobytes(), b"\x1f\x8b\x08 only by chance", b"\x28\xb5\x2f\xfd too", b"":
        assert round_trip(".bin" + suffix, raw) == raw


def test_bytes_and_streams_are_stored_as_they_are():
    packed, stream = gzip.compress(b"[1]"), io.BytesIO(b"whole")
    stream.read(2)
    sample = {"__url__": "u", ".json.gz": packed, ".jpg": bytearray(b"junk"), ".txt": stream, ".tags": "a b"}
    assert encode_sample(sample) == {**sample, ".txt": b"whole", ".tags": b"a b"}


def test_handlers():
    encoded = encode_sample({".a.txt": ["x", "y"], ".txt": "z", ".raw.a.txt": b"1"}, {"a.txt": " ".join})
    assert encoded == {".a.txt": b"x y", ".txt": b"z", ".raw.a.txt": b"1"}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        (".cls", 1.5, "integer"),
        (".txt", None, "str or bytes"),
        (".txt", "\ufeffa", "byte-order mark"),
        (".json", "a cat", "json.dumps"),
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
