import doctest
import io
import json
import pickle

import numpy as np
import pytest
import torch
import torch.utils.data.datapipes.iter as torch_pipes

from support.archives import given, zip_bytes
from support.contract import plain
from support.programs import python
from torchdata.datapipes.iter import IterableWrapper, RoutedDecoder, _RoutedDecoder, imagehandler

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
both = pytest.mark.parametrize("decoder", [_RoutedDecoder, RoutedDecoder], ids=["ours", "exported"])
PIXELS = np.arange(0, 240, 10, dtype=np.uint8).reshape(2, 3, 4)


def png():
    out = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(PIXELS).save(out, "png")
    return out.getvalue()


@both
def test_default_handlers_on_archive_members(decoder):
    files = {
        "0.txt": ("é".encode(), "é"),
        "1.txt": (b"", ""),
        "README": (b"text", "text"),
        "0.cls": (b"0\n", 0),
        "1.cls": (b"cat", b"cat"),
        "0.json": (b'{"a": 1}', {"a": 1}),
        "0.pyd": (pickle.dumps({1}), {1}),
        "0.bin": (b"\xff", b"\xff"),
        "0.png": (png(), (torch.from_numpy(PIXELS[..., :3]).permute(2, 0, 1) / 255).tolist()),
    }
    members = given("a.zip", zip_bytes({name: data for name, (data, _) in files.items()})).load_from_zip()
    assert plain(list(decoder(members))) == [[f"a.zip/{name}", value] for name, (_, value) in files.items()]


@both
def test_handlers_are_tried_in_order_with_added_ones_first(decoder):
    items = IterableWrapper([("a", b"1"), ("b", b"2"), ("c", b""), ("__key__", b"k")])
    pipe = decoder(items, lambda key, data: (key, data), key_fn=str.upper)
    pipe.add_handler(lambda key, data: 0 if key == "B" else None)
    assert list(pipe) == [("a", ("A", b"1")), ("b", 0), ("c", b""), ("__key__", "k")]
    assert len(pipe) == 4


def test_ours_loads_saved_tensors():
    saved = io.BytesIO()
    torch.save(torch.arange(2), saved)
    assert plain(list(_RoutedDecoder([("a.pt", saved.getvalue())]))) == [["a.pt", [0, 1]]]


def test_ours_takes_text_streams_marks_and_capitals_and_closes_streams():
    stream = io.StringIO("[1]")
    items = [("a.json", stream), ("a.TXT", b"\xef\xbb\xbfone"), ("a.cls", b"\xef\xbb\xbf1\r\n"), ("a", b"\xff")]
    assert [value for _, value in _RoutedDecoder(items)] == [[1], "one", 1, b"\xff"]
    assert stream.closed


@pytest.mark.parametrize(
    ("name", "error"), [("a.json", json.JSONDecodeError), ("a.txt", UnicodeDecodeError), ("a.pyd", EOFError)]
)
def test_errors_keep_their_type_and_name_the_file(name, error):
    with pytest.raises(error, match=f"while decoding {name}"):
        list(_RoutedDecoder(given(name, b"\xff" if name == "a.txt" else b"")))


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


def test_docstring_of_ours():
    scope = {"IterableWrapper": IterableWrapper, "RoutedDecoder": _RoutedDecoder}
    example = doctest.DocTestParser().get_doctest(_RoutedDecoder.__doc__, scope, "RoutedDecoder", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_torch_keeps_the_name_where_it_has_one():
    assert type(IterableWrapper([]).routed_decode()) is getattr(torch_pipes, "RoutedDecoder", _RoutedDecoder)


def test_ours_takes_the_name_on_a_torch_without_one():
    script = """
import sys, torch.utils.data.datapipes.iter as pipes
vars(pipes).pop("RoutedDecoder", None)
from torch.utils.data import IterDataPipe
IterDataPipe.functions.pop("routed_decode", None)
sys.modules["torch.utils.data.datapipes.utils.decoder"] = None
from torchdata.datapipes.iter import IterableWrapper, RoutedDecoder
pipe = IterableWrapper([("a.cls", b"1")]).routed_decode()
print(type(pipe) is RoutedDecoder, RoutedDecoder.__module__, list(pipe))
"""
    assert python("-c", script).stdout == "True torchdata.datapipes.iter [('a.cls', 1)]\n"


@both
def test_the_decoder_attribute_can_be_used_alone_and_changed(decoder):
    pipe = decoder(IterableWrapper([("a.cls", b"1")]))
    assert pipe.decoder(("a.cls", b"1")) == {"a.cls": 1}
    assert pipe.decoder.decode([("a.json", b"[]"), ("__key__", b"a")]) == {"a.json": [], "__key__": "a"}
    assert pipe.decoder.decode1(pipe.decoder.key_fn("a.txt"), io.BytesIO(b"one")) == "one"
    pipe.decoder.handlers.clear()
    assert list(pipe) == [("a.cls", b"1")]
