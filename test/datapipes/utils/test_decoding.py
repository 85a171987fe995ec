import io
import pickle
import sys
import tarfile

import numpy
import pytest

from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import StreamWrapper, decode_sample

PIXELS = numpy.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=numpy.uint8)


def picture(format, pixels=PIXELS):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(pixels).save(file, format)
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
        (".png", lambda: picture("PPM")),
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
