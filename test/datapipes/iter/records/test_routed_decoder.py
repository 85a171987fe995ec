import io
import json
import pickle

import numpy as np
import pytest
import torch

from support.archives import given, zip_bytes
from support.contract import plain
from torchdata.datapipes.iter import IterableWrapper, RoutedDecoder, imagehandler

PIXELS = np.arange(0, 240, 10, dtype=np.uint8).reshape(2, 3, 4)


def png():
    out = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(PIXELS).save(out, "png")
    return out.getvalue()


def test_default_handlers_on_archive_members():
    files = {
        "0.txt": ("é".encode(), "é"),
        "1.txt": (b"", ""),
        "README": (b"text", "text"),
        "0.cls": (b"0\n", 0),
        "1.cls": (b"cat", b"cat"),
        "0.json": (b'{"a": 1}', {"a": 1}),
        "0.pyd": (pickle.dumps({1}), pickle.dumps({1})),
        "0.bin": (b"\xff", b"\xff"),
        "0.png": (png(), (torch.from_numpy(PIXELS[..., :3]).permute(2, 0, 1) / 255).tolist()),
    }
    members = given("a.zip", zip_bytes({name: data for name, (data, _) in files.items()})).load_from_zip()
    assert plain(list(members.routed_decode())) == [[f"a.zip/{name}", value] for name, (_, value) in files.items()]


def test_handlers_are_tried_in_order_with_added_ones_first():
    items = IterableWrapper([("a", b"1"), ("b", b"2"), ("c", b""), ("__key__", b"k")])
    pipe = RoutedDecoder(items, lambda key, data: (key, data), key_fn=str.upper)
    pipe.add_handler(lambda key, data: 0 if key == "B" else None)
    assert list(pipe) == [("a", ("A", b"1")), ("b", 0), ("c", b""), ("__key__", "k")]
    assert len(pipe) == 4


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older releases cannot load safely")
def test_it_loads_saved_tensors():
    saved = io.BytesIO()
    torch.save(torch.arange(2), saved)
    assert plain(list(RoutedDecoder([("a.pt", saved.getvalue())]))) == [["a.pt", [0, 1]]]


def test_it_takes_text_streams_marks_and_capitals():
    stream = io.StringIO("[1]")
    items = [("a.json", stream), ("a.TXT", b"\xef\xbb\xbfone"), ("a.cls", b"\xef\xbb\xbf1\r\n"), ("a", b"\xff")]
    assert [value for _, value in RoutedDecoder(items)] == [[1], "one", 1, b"\xff"]


@pytest.mark.parametrize(("name", "error"), [("a.json", json.JSONDecodeError), ("a.txt", UnicodeDecodeError)])
def test_errors_keep_their_type_and_name_the_file(name, error):
    with pytest.raises(error, match=f"while decoding {name}"):
        list(RoutedDecoder(given(name, b"\xff" if name == "a.txt" else b"")))


@pytest.mark.parametrize("spec", "l8 rgb8 rgba8 l rgb rgba torch torchrgb8 torchrgba pil pill pilrgba".split())  # noqa: SIM905
def test_images_equal_those_of_torch(spec):
    theirs = pytest.importorskip("torch.utils.data.datapipes.utils.decoder").imagehandler(spec)("png", png())
    ours = imagehandler(spec)("png", png())
    assert type(ours) is type(theirs)
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def test_image_is_found_by_content_among_raster_formats():
    pillow, postscript = pytest.importorskip("PIL.Image"), io.BytesIO()
    assert imagehandler("pil")("jpg", png()).size == (3, 2)
    pillow.new("L", (1, 1)).save(postscript, "eps")
    with pytest.raises(pillow.UnidentifiedImageError):
        imagehandler("pil")("jpg", postscript.getvalue())


def test_grey_tensor_has_one_channel():
    assert imagehandler("torchl8")("PNG", png()).shape == (1, 2, 3)


@pytest.mark.parametrize("spec", ["", "8", "bgr"])
def test_unknown_image_spec(spec):
    with pytest.raises(ValueError, match="imagespec"):
        imagehandler(spec)


def test_default_handlers_keep_16_bits_and_refuse_to_drop_frames():
    pillow, depths = pytest.importorskip("PIL.Image"), np.array([[0, 1000, 20000, 65535]], dtype=np.uint16)
    pillow.fromarray(depths).save(deep := io.BytesIO(), "png")
    [(_, image)] = IterableWrapper([("a.png", deep)]).routed_decode()
    assert np.allclose(image[0] * 65535, depths)
    frames = [pillow.new("L", (1, 1), value) for value in (9, 99)]
    frames[0].save(film := io.BytesIO(), "png", save_all=True, append_images=frames[1:])
    with pytest.raises(ValueError, match=r"several frames.*torchrgb8.*a\.png"):
        list(IterableWrapper([("a.png", film)]).routed_decode())
    assert imagehandler("torchrgb8")("png", film.getvalue()).flatten().tolist() == [9, 9, 9]


def test_a_member_that_has_been_read_is_decoded_whole():
    files = given("a.zip", zip_bytes({"a.txt": b"a cat"})).load_from_zip()
    assert list(files.filter(lambda pair: bool(pair[1].read())).routed_decode()) == [("a.zip/a.txt", "a cat")]


def test_the_decoder_attribute_can_be_used_alone_and_changed():
    pipe = RoutedDecoder(IterableWrapper([("a.cls", b"1")]))
    assert pipe.decoder(("a.cls", b"1")) == {"a.cls": 1}
    assert pipe.decoder.decode([("a.json", b"[]"), ("__key__", b"a")]) == {"a.json": [], "__key__": "a"}
    assert pipe.decoder.decode1(pipe.decoder.key_fn("a.txt"), io.BytesIO(b"one")) == "one"
    pipe.decoder.handlers.clear()
    assert list(pipe) == [("a.cls", b"1")]
