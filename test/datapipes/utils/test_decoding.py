import bz2
import gzip
import io
import lzma
import pickle
import struct
import sys
import tarfile
import zlib

import numpy
import pytest
import zstandard
from PIL import Image

from torchdata.datapipes.iter import IterableWrapper, basichandlers, imagehandler
from torchdata.datapipes.utils import StreamWrapper, decode_sample

PIXELS = numpy.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=numpy.uint8)


def picture(format, pixels=PIXELS, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def saved(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return file.getvalue()


def stream(data):
    return StreamWrapper(io.BytesIO(data))


def test_a_sample_from_a_shard(tmp_path):
    members = {
        "JPG": picture("JPEG"),
        "jpeg": picture("PNG"),
        "seg.png": picture("PNG", PIXELS[..., 0]),
        "json": '\ufeff{"é": [1]}'.encode(),
        "txt": "\ufeffé\r\n".encode(),
        "cls": b"-3\n",
        "npy": saved(PIXELS),
        "pkl": pickle.dumps(1),
    }
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for extension, data in members.items():
            header = tarfile.TarInfo(f"a.{extension}")
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    pipe = IterableWrapper([str(tmp_path / "shard.tar")]).open_files("b").load_from_tar().webdataset()
    (sample,) = pickle.loads(pickle.dumps(pipe.map(decode_sample)))
    sample = pickle.loads(pickle.dumps({name.lower(): value for name, value in sample.items()}))
    assert sample.pop(".jpg").size == (48, 32)
    assert numpy.array_equal(sample.pop(".jpeg"), PIXELS)
    assert numpy.array_equal(sample.pop(".seg.png"), PIXELS[..., 0])
    assert numpy.array_equal(sample.pop(".npy"), PIXELS)
    key = str(tmp_path / "shard.tar" / "a")
    assert sample == {"__key__": key, ".json": {"é": [1]}, ".txt": "é\r\n", ".cls": -3, ".pkl": members["pkl"]}


def test_streams_are_closed_and_the_input_is_not_changed():
    sample = {".txt": stream(b"a"), ".bin": io.BytesIO(b"b"), "cls": io.StringIO("4"), ".json": [1]}
    assert decode_sample(sample) == {".txt": "a", ".bin": b"b", "cls": 4, ".json": [1]}
    assert all(sample[name].closed for name in (".txt", ".bin", "cls"))


def test_handlers_add_replace_and_switch_off():
    sample = {".a.TXT": b"ab", ".b.txt": b"ab", ".cls": b"1", ".json": b"1", ".wav": b"abc", ".xwav": b"abc"}
    decoded = decode_sample(sample, {".A.txt": bytes.upper, "cls": None, ".wav": len})
    assert decoded == {".a.TXT": b"AB", ".b.txt": "ab", ".cls": b"1", ".json": 1, ".wav": 3, ".xwav": b"abc"}
    assert decode_sample({".cls": b"1"}) == {".cls": 1}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        (".jpg", lambda: picture("JPEG")[:-200]),
        (".png", lambda: picture("PNG")[:-200]),
        (".png", lambda: picture("PCX")),
        (".json", lambda: b""),
        (".txt", lambda: b"\xff"),
        (".cls", lambda: b"cat"),
        (".npy", lambda: saved(PIXELS)[:-1]),
        (".npy", lambda: saved(numpy.array([{}]))),
        (".npy", lambda: pickle.dumps(PIXELS)),
    ],
)
def test_a_bad_member_is_named_and_all_streams_are_closed(name, make):
    sample = {"__key__": "shard.tar/7", name: stream(make()), ".later": stream(b"")}
    with pytest.raises(ValueError, match=f"'{name}' of sample 'shard.tar/7'"):
        decode_sample(sample)
    assert sample[name].closed and sample[".later"].closed


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"webdataset\(\)"):
        decode_sample(("a.txt", b""))
    with pytest.raises(TypeError, match="`handlers`"):
        decode_sample({}, [len])


def test_only_images_need_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert decode_sample({".cls": b"1"}) == {".cls": 1}
    with pytest.raises(ModuleNotFoundError, match="'images' extra"):
        decode_sample({".jpg": b""})


def decoded(name, data, **options):
    return decode_sample({"__key__": "shard.tar/7", name: data}, **options)[name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "format"), [(".webp", "WEBP"), (".tif", "TIFF"), (".TIFF", "TIFF"), (".bmp", "BMP"), (".ppm", "PPM")]
)
def test_further_images_are_decoded_on_request(name, format):
    data = picture(format, lossless=True)
    assert decoded(name, data) == data
    assert numpy.array_equal(decoded(name, data, extended=True), PIXELS)


@pytest.mark.filterwarnings("error")
def test_gif_and_avif():
    grey = PIXELS[..., 0]
    assert numpy.array_equal(decoded(".gif", picture("GIF", grey), extended=True).convert("L"), grey)
    data = picture("AVIF", numpy.full_like(PIXELS, 99))
    for image in (decoded(".avif", data, extended=True), decoded(".jpg", data)):
        assert numpy.allclose(image, 99, atol=2)


@pytest.mark.parametrize(
    ("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", zstandard), (".GZ", gzip)]
)
def test_compressed_members(suffix, library):
    data = library.compress(b"[1]\n")
    assert decoded(".json" + suffix, data) == data
    for name, value in [(".json", [1]), (".jsonl", [[1]]), (".txt", "[1]\n"), (".bin", b"[1]\n")]:
        assert decoded(name + suffix, data, extended=True) == value
    assert decoded(".json" + suffix, data, handlers={"json": len}, extended=True) == 4
    assert decoded(".json" + suffix, data, handlers={suffix: None}, extended=True) == data
    with pytest.raises(ValueError, match="ends early"):
        decoded(".json" + suffix, data[:-2], extended=True)


def test_npz_and_the_limit_on_unpacking():
    numpy.savez_compressed(file := io.BytesIO(), a=PIXELS, b=numpy.zeros(100_000))
    arrays = decoded(".npz", file.getvalue(), extended=True)
    assert list(arrays) == ["a", "b"] and numpy.array_equal(arrays["a"], PIXELS)
    for name, data in [(".npz", file.getvalue()), (".txt.gz", gzip.compress(bytes(800_000)))]:
        with pytest.raises(ValueError, match=r"limit of 100000 bytes.*`max_unpacked_bytes`"):
            decoded(name, data, extended=True, max_unpacked_bytes=100_000)
    numpy.savez(file := io.BytesIO(), a=numpy.array([{}]))
    with pytest.raises(ValueError, match="pickle"):
        decoded(".npz", file.getvalue(), extended=True)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig"])
def test_text_with_a_byte_order_mark(encoding):
    assert decoded(".txt", "a 猫".encode(encoding)) == basichandlers("txt", "a 猫".encode(encoding)) == "a 猫"
    assert decoded(".cls", "7\r\n".encode(encoding)) == basichandlers("cls", "7\r\n".encode(encoding)) == 7


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        (".jpg", b"", "empty"),
        (".cls", b"", "empty"),
        (".jpg", b"<!DOCTYPE html><html>", "HTML"),
        (".json", b"<html><body>", "HTML"),
        (".json", gzip.compress(b"1", mtime=0), "gzip"),
        (".npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (".json.gz", gzip.compress(b"", mtime=0), "empty"),
        (".jpg", b"\0\0\0\x18ftypheic" + bytes(20), "HEIF"),
        (".txt", "a cat".encode("utf-16-le"), "utf-16-le"),
    ],
)
def test_a_failure_says_what_the_member_is(name, data, what):
    with pytest.raises(ValueError, match=rf"shard\.tar/7.*{what}"):
        decoded(name, data, extended=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 3), (8, 1)])
def test_upright_rgb_turns_images(format, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    image = decoded(".png", picture(format, exif=exif, lossless=True), upright_rgb=True)
    assert numpy.array_equal(image, numpy.rot90(PIXELS, turns))
    assert image.getexif().get(274, 1) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("L", 9, {}, (9, 9, 9)),
        ("1", 1, {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), {"format": "TIFF"}, (0, 255, 255)),
        ("RGBA", (1, 2, 3, 0), {}, (255, 255, 255)),
        ("LA", (9, 255), {}, (9, 9, 9)),
        ("P", (1, 2, 3), {}, (1, 2, 3)),
        ("P", (1, 2, 3), {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_upright_rgb_converts_every_mode(mode, colour, options, expected):
    Image.new(mode, (2, 2), colour).save(file := io.BytesIO(), **{"format": "PNG", **options})
    assert decoded(".png", file.getvalue()).mode == mode
    assert decoded(".png", file.getvalue(), upright_rgb=True).getpixel((0, 0)) == expected


DEEP = numpy.array([[0, 257, 32896, 65535]], dtype=numpy.uint16)


@pytest.mark.parametrize(
    "data", [picture("PNG", DEEP), b"P5 4 1 65535 " + DEEP.astype(">u2").tobytes()], ids=["png", "pgm"]
)
def test_16_bits_are_kept_or_scaled_and_never_clipped(data):
    assert numpy.array_equal(decoded(".png", data), DEEP)
    assert numpy.allclose(imagehandler("rgb")("png", data)[..., 2] * 65535, DEEP)
    assert numpy.allclose(imagehandler("torchl")("png", data)[0] * 65535, DEEP)
    with pytest.warns(UserWarning, match=r"'\.png' member of shard\.tar has more than 8 bits"):
        assert numpy.array(decoded(".png", data, upright_rgb=True))[0, :, 0].tolist() == [0, 1, 128, 255]
    with pytest.warns(UserWarning, match="more than 8 bits"):
        assert imagehandler("l8")("png", data).tolist() == [[0, 1, 128, 255]]


def test_floats_are_kept_and_never_clipped():
    values = numpy.array([[-1.5, 0.25, 1e6]], dtype=numpy.float32)
    assert numpy.array_equal(decoded(".tif", picture("TIFF", values), extended=True), values)
    with pytest.raises(ValueError, match="no range to scale"):
        decoded(".tif", picture("TIFF", values), extended=True, upright_rgb=True)


def colour_png_of_16_bits():
    parts = [
        (b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(bytes(7))),
        (b"IEND", b""),
    ]
    chunks = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in parts
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("name", "make", "loss"),
    [
        (".png", colour_png_of_16_bits, "16 bits"),
        (".ppm", lambda: b"P6 1 1 1023 " + bytes(6), "10 bits"),
        (".gif", lambda: picture("GIF", save_all=True, append_images=[Image.fromarray(~PIXELS)]), "several frames"),
        (".tif", lambda: picture("TIFF", save_all=True, append_images=[Image.fromarray(~PIXELS)]), "several frames"),
        (".npy", lambda: saved(PIXELS) * 2, "more data"),
    ],
)
def test_what_a_decoder_leaves_out_is_pointed_out(name, make, loss):
    with pytest.warns(UserWarning, match=rf"of shard\.tar has {loss}"):
        decoded(name, make(), extended=True)
