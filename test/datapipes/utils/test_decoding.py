import bz2
import gzip
import io
import itertools
import lzma
import pickle
import re
import struct
import sys
import tarfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy
import pytest
import zstandard
from PIL import Image, PngImagePlugin

from support.archives import Trickle, given, opened, zip_bytes
from torchdata.datapipes.iter import IterableWrapper, TarSamples, basichandlers, imagehandler
from torchdata.datapipes.utils import StreamWrapper, decode_sample, encode_sample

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


def test_the_input_is_not_changed():
    sample = {".txt": stream(b"a"), ".bin": io.BytesIO(b"b"), "cls": io.StringIO("4"), ".json": [1]}
    for _ in range(2):
        assert decode_sample(sample) == {".txt": "a", ".bin": b"b", "cls": 4, ".json": [1]}


def captions(kind, folder):
    """A pipe of one sample, whose caption is a member of this kind."""
    if kind == "zip":
        files = given("a.zip", zip_bytes({"a.txt": b"a red kite"})).load_from_zip()
    elif kind in ("tar", "TarSamples"):
        shards = IterableWrapper([{".txt": "a red kite"}]).save_to_shards(folder / "{}.tar")
        if kind == "TarSamples":
            return TarSamples(list(shards)).map(lambda sample: {".txt": sample[".txt"]})
        files = shards.open_files("b").load_from_tar()
    else:
        files = opened(folder, {"a.txt": b"a red kite"}, kind)
    return files.map(lambda pair: {".txt": pair[1]})


@pytest.mark.parametrize("kind", ["tar", "TarSamples", "zip", "b", "t"])
@pytest.mark.parametrize(("take", "value"), [(decode_sample, "a red kite"), (encode_sample, b"a red kite")])
def test_a_member_is_taken_whole_whoever_has_read_or_shares_it(tmp_path, kind, take, value):
    for size in 2, -1:
        looked_at = captions(kind, tmp_path).filter(lambda sample, size=size: bool(sample[".txt"].read(size)))
        assert list(looked_at.repeat(3).map(take)) == [{".txt": value}] * 3


def test_threads_that_share_a_stream_each_get_all_of_it():
    class Slow(io.BufferedReader):
        def read(self):
            time.sleep(0.01)
            return super().read()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode_sample, [{".txt": Slow(io.BytesIO(b"a"))}] * 8)) == [{".txt": "a"}] * 8


def test_a_stream_that_cannot_go_back_is_never_taken_for_empty():
    sample = {".txt": Trickle(b"a red kite")}
    assert decode_sample(sample) == {".txt": "a red kite"}
    with pytest.raises(ValueError, match="closed"):
        decode_sample(sample)
    [(_, member)] = IterableWrapper([("a.gz", Trickle(gzip.compress(b"a red kite")))]).decompress()
    member.read(2)
    with pytest.raises(ValueError, match="cannot seek back"):
        decode_sample({".txt": member})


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
def test_a_bad_member_is_named(name, make):
    sample = {"__key__": "shard.tar/7", name: stream(make())}
    with pytest.raises(ValueError, match=f"'{name}' of sample 'shard.tar/7'"):
        decode_sample(sample)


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


def test_text_is_utf_8_with_or_without_a_mark():
    assert decoded(".txt", "a 猫".encode("utf-8-sig")) == basichandlers("txt", "a 猫".encode("utf-8-sig")) == "a 猫"
    assert decoded(".cls", "7\r\n".encode("utf-8-sig")) == 7
    with pytest.raises(ValueError, match="utf-8"):
        decoded(".txt", "a 猫".encode("utf-16"))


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
    ],
)
def test_a_failure_says_what_the_member_is(name, data, what):
    with pytest.raises(ValueError, match=rf"shard\.tar/7.*{what}"):
        decoded(name, data, extended=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 3), (8, 1), (2, 0), (4, 2), (5, 1), (7, 3)])
def test_upright_rgb_turns_images(format, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    image = decoded(".png", picture(format, exif=exif, lossless=True), upright_rgb=True)
    assert numpy.array_equal(image, numpy.rot90(PIXELS if orientation in (1, 3, 6, 8) else PIXELS[:, ::-1], turns))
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
    assert numpy.array(decoded(".png", data, upright_rgb=True))[0, :, 0].tolist() == [0, 1, 128, 255]
    assert imagehandler("l8")("png", data).tolist() == [[0, 1, 128, 255]]


def test_floats_are_kept_and_never_clipped():
    values = numpy.array([[-1.5, 0.25, 1e6]], dtype=numpy.float32)
    assert numpy.array_equal(decoded(".tif", picture("TIFF", values), extended=True), values)
    with pytest.raises(ValueError, match="no range to scale"):
        decoded(".tif", picture("TIFF", values), extended=True, upright_rgb=True)


def png(bits, colour_type, row):
    parts = {b"IHDR": struct.pack(">IIBBBBB", 1, 1, bits, colour_type, 0, 0, 0), b"IDAT": zlib.compress(b"\0" + row)}
    chunks = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in (parts | {b"IEND": b""}).items()
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def film(format):
    return picture(format, save_all=True, append_images=[Image.fromarray(~PIXELS)], lossless=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "loss", "first_pixel"),
    [
        (lambda: png(16, 2, b"\x12\x34" * 3), "16 bits", [0x12] * 3),
        (lambda: png(2, 0, b"\x40"), "0 to 3", [85] * 3),
        (lambda: b"P6 1 1 1023 " + b"\x03\xff" * 3, "10 bits", [255] * 3),
        (lambda: b"P5 1 1 1023 \x03\xff", "0 to 1023", [255] * 3),
        (lambda: b"P2 1 1 15 1 ", "0 to 15", [17] * 3),
        *[(partial(film, format), "several frames", PIXELS[0, 0].tolist()) for format in ("TIFF", "PNG", "WEBP")],
    ],
)
def test_values_that_pillow_would_lose_are_refused_unless_a_picture_is_asked_for(make, loss, first_pixel):
    with pytest.raises(ValueError, match=rf"shard\.tar/7.*{loss}.*upright_rgb.*handler"):
        decoded(".png", make())
    image = decoded(".png", make(), upright_rgb=True)
    assert list(image.getpixel((0, 0))) == first_pixel and getattr(image, "n_frames", 1) == 1


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_a_tiff_has_all_its_values_or_is_refused(dtype):
    tifffile, kept = pytest.importorskip("tifffile"), 0
    kinds = [("minisblack", 1), ("miniswhite", 1), ("minisblack", 2), ("minisblack", 5), ("rgb", 3), ("rgb", 4)]
    choices = kinds, ["contig", "separate"], "<>", [None, "zlib"], ["unspecified", "unassalpha", "assocalpha"]
    for (colours, bands), planar, order, compression, extra in itertools.product(*choices):
        pixels = numpy.random.default_rng(0).integers(-(2**40), 2**40, (5, 7, bands)).astype(dtype).squeeze()
        options = {"photometric": colours, "byteorder": order, "compression": compression}
        if bands > 1:
            options |= {"planarconfig": planar, "extrasamples": [extra] * (bands - (3 if colours == "rgb" else 1))}
        stored = pixels.transpose(2, 0, 1) if bands > 1 and planar == "separate" else pixels
        tifffile.imwrite(file := io.BytesIO(), stored, **options)
        try:
            image = decoded(".tif", file.getvalue(), extended=True)
        except ValueError as error:
            assert re.search(r"(TIFF|bands|bits|values|alpha).*handler", str(error))
        else:
            assert numpy.array_equal(image, pixels), options
            kept += 1
    assert kept or dtype in ("i1", "u4", "f8")


def test_arrays_in_a_row_are_refused_and_a_wide_table_is_not():
    with pytest.raises(ValueError, match=r"more data.*`handlers`"):
        decoded(".npy", saved(PIXELS) * 2)
    table = numpy.ones(2, [(f"column {number}", "f4") for number in range(1000)])
    assert numpy.array_equal(decoded(".npy", saved(table)), table)


def test_a_png_keeps_large_metadata_and_pillow_keeps_its_limits():
    (text := PngImagePlugin.PngInfo()).add_itxt("history", "edit" * 500_000, zip=True)
    before = PngImagePlugin.MAX_TEXT_CHUNK
    image = decoded(".png", picture("PNG", pnginfo=text, icc_profile=bytes(2_000_000)))
    assert numpy.array_equal(image, PIXELS)
    assert len(image.info["history"]) == len(image.info["icc_profile"]) == 2_000_000
    assert before == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_limit_on_pixels_is_above_a_phones_largest_photograph(monkeypatch):
    photograph = b"P4 16320 12240 " + bytes(2040 * 12240)
    assert decoded(".png", photograph).size == (16320, 12240)
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        decoded(".png", b"P4 20000 20000 ")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        decoded(".png", picture("PNG"))


def test_upright_rgb_takes_odd_exif_data():
    # Turned by a quarter, with the horizontal resolution stored as text.
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    image = decoded(".jpg", picture("JPEG", exif=exif), upright_rgb=True)
    assert image.size == (32, 48) and 274 not in image.getexif()
    for format in "PNG", "WEBP":
        assert decoded(".jpg", picture(format, exif=b"Exif\0\0no TIFF header"), upright_rgb=True).size == (48, 32)
