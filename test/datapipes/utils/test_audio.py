import io
import pickle
import sys

import numpy
import pytest
import torch

from torchdata.datapipes.utils import decode_sample, encode_sample

soundfile = pytest.importorskip("soundfile")
RATE = 48_000
# Longer than one block. It fades, so that an MP3's first frames are larger than its last.
NOISE = (numpy.random.default_rng(0).random((70_000, 2)) - 0.5) * numpy.linspace(1, 0, 70_000)[:, None] ** 8
TONE = numpy.sin(numpy.arange(70_000) / 20)[None].astype(numpy.float32) / 2
KINDS = {".wav": ("WAV",), ".flac": ("FLAC",), ".ogg": ("OGG",), ".opus": ("OGG", "OPUS"), ".mp3": ("MP3",)}


def recording(format, subtype=None, frames=NOISE):
    soundfile.write(file := io.BytesIO(), frames, RATE, subtype, format=format)
    return file.getvalue()


def decoded(name, data, **options):
    return decode_sample({"__key__": "k", name: data}, extended=True, **options)[name]


@pytest.mark.parametrize("name", KINDS)
def test_each_format_is_decoded_on_request_and_written_back_without_further_loss(name):
    data = recording(*KINDS[name])
    assert decode_sample({name: data}) == {name: data}
    samples, rate = sound = decoded(name, data)
    assert (samples.shape, samples.dtype, rate) == ((2, 70_000), torch.float32, RATE)
    assert numpy.allclose(samples.T, soundfile.read(io.BytesIO(data))[0], atol=1e-4)
    assert encode_sample({name: pickle.loads(pickle.dumps(sound))}) == {name: data}
    samples.zero_()
    assert decoded(name, encode_sample({name: sound})[name]).samples.abs().max() < 1e-3


@pytest.mark.parametrize("name", KINDS)
def test_a_new_sound_is_written(name):
    samples, rate = decoded(name, encode_sample({name: (torch.from_numpy(TONE[0]), RATE)})[name])
    assert rate == RATE and numpy.abs(samples.numpy() - TONE).mean() < {".wav": 1e-12, ".flac": 1e-7}.get(name, 0.02)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_a_wav_keeps_every_bit(subtype):
    data = recording("WAV", subtype)
    again = encode_sample({".wav": decoded(".wav", data)})[".wav"]
    assert numpy.array_equal(decoded(".wav", again).samples.T, soundfile.read(io.BytesIO(data))[0])


def test_a_float_wav_holds_no_time_of_writing():
    data = encode_sample({".wav": (TONE, RATE)})[".wav"]
    assert data[data.index(b"PEAK") + 12 :][:4] == bytes(4)


def test_files_that_do_not_say_their_length_are_whole():
    wav, flac, mp3 = map(recording, ["WAV", "FLAC", "MP3"])
    without_header = mp3[mp3.index(b"\xff\xfb", 4) :]
    for data in [
        wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:],
        flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:],
        flac + b"TAG" + bytes(125),
        without_header,
        b"ID3\3\0\0\0\0\x10\0" + bytes(2048) + without_header + b"TAG" + bytes(125),
    ]:
        assert 70_000 <= decoded(".mp3", data).samples.shape[1] < 73_000


@pytest.mark.parametrize("kind", [*KINDS.values(), ("RF64",)])
def test_a_cut_file_is_an_error(kind):
    data = recording(*kind)
    for size in 0, 30, len(data) // 2, len(data) - 3, *[data.rfind(b"OggS")] * (kind[0] == "OGG"):
        with pytest.raises(ValueError, match=r"'\.wav' of sample 'k'"):
            decoded(".wav", data[:size])


def test_no_part_of_a_file_is_skipped():
    for format in "OGG", "MP3":
        with pytest.raises(ValueError, match="several recordings"):
            decoded(".ogg", recording(format) + recording(format))
    wav = recording("WAV")
    with pytest.raises(ValueError, match="damaged"):
        decoded(".wav", wav[:40] + bytes(4) + wav[44:])
    with pytest.raises(ValueError, match="`max_unpacked_bytes`"):
        decoded(".flac", recording("FLAC"), max_unpacked_bytes=500_000)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (TONE, r"\(samples, rate\)"),
        ((NOISE, RATE), r"\(channels, frames\)"),
        ((TONE.astype(int), RATE), "int16"),
        ((TONE * 3, RATE), "from -1 to 1"),
        ((TONE, 0.5), "`rate`"),
    ],
)
def test_what_is_no_sound_is_refused(value, reason):
    with pytest.raises(ValueError, match=reason):
        encode_sample({".flac": value})


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ModuleNotFoundError, match="'audio' extra"):
        decoded(".wav", b"")
