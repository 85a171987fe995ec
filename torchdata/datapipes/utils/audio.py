"""Decodes and encodes sound with soundfile, and refuses files of which it would silently give only a part."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from torchdata.datapipes._optional import require
from torchdata.datapipes.utils.arguments import at_least

# For each extension, soundfile's format, and its subtype where that is lossy.
AUDIO_FORMATS = {
    "wav": ("WAV", None),
    "flac": ("FLAC", None),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
}
# Longer writes overflow the stack of the Vorbis encoder.
_BLOCK_FRAMES = 1 << 16
# Programs that write to a pipe cannot know the length, and put a huge one in its place.
_UNKNOWN_WAV_BYTES, _UNKNOWN_FRAMES = 0x7FFF0000, 1 << 62
_CUT = "it is cut short or damaged. Fetch it again, or skip such samples with `map_or_skip`."
_JOINED = "it is several recordings in a row, of which only the first can be decoded. Split it, or pass `handlers`."


class Audio(NamedTuple):
    """A sound: floats from -1 to 1 with the shape (channels, frames), and the frames in a second."""

    samples: torch.Tensor
    rate: int


class _LossyAudio(Audio):
    """A sound with its extension and file, which is written back if the sound is unchanged."""

    source: tuple[str, bytes] | None = None


class _UnmeasuredFile(io.BytesIO):
    """A file that hides its size, so that an MP3's frames are counted, not estimated from the first one's bitrate."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(0) if whence == io.SEEK_END else super().seek(offset, whence)


def _soundfile() -> Any:
    return require("soundfile", extra="audio", needed_by="Decoding or encoding audio")


@functools.cache
def _reader(soundfile: Any) -> Any:
    """A `SoundFile` that does not seek after each read, which fails in a FLAC of unknown length."""
    return type("SoundReader", (soundfile.SoundFile,), {"seekable": lambda self: False})


def _check_ogg_pages(data: bytes) -> None:
    at = flags = number = 0
    while data.startswith(b"OggS", at) and len(data) >= at + 27:
        flags, body = data[at + 5], at + 27 + data[at + 26]
        if int.from_bytes(data[at + 18 : at + 22], "little") != number:
            raise ValueError(_JOINED if flags & 2 else _CUT)
        at, number = body + sum(data[at + 27 : body]), number + 1
    if at > len(data) or not flags & 4:
        raise ValueError(_CUT)


def _is_cut_wav(log: str, frames: int) -> bool:
    """libsndfile corrects a wrong length in the header, and says so only in its log."""
    claimed = re.search(r"(?m)^data : (\d+) \(should be", log)
    is_unfinished = not frames and "Exiting parser" in log
    return (
        is_unfinished
        or "does not match value from 'ds64'" in log
        or bool(claimed and int(claimed[1]) < _UNKNOWN_WAV_BYTES)
    )


def _without_id3(data: bytes) -> bytes:
    while data.startswith(b"ID3") and len(data) >= 10:
        size = sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
        data = data[10 + size + (10 if data[5] & 0x10 else 0) :].lstrip(b"\0")
    return data


def decode_audio(data: bytes, extension: str, check_size: Callable[[int], None]) -> Audio:
    """The sound in `data`, whatever its extension. `check_size` is told how many bytes it unpacks to."""
    body = _without_id3(data)
    file = _UnmeasuredFile(body) if body.startswith(b"\xff") else io.BytesIO(body)
    with _reader(_soundfile())(file) as sound:
        if sound.format == "OGG":
            _check_ogg_pages(body)
        dtype = numpy.dtype("float64" if sound.subtype in ("PCM_32", "DOUBLE") else "float32")
        frame_bytes, is_known = sound.channels * dtype.itemsize, sound.frames < _UNKNOWN_FRAMES
        check_size(sound.frames * frame_bytes if is_known else 0)
        blocks, frames = [numpy.empty((0, sound.channels), dtype)], 0
        while len(block := sound.read(min(sound.frames - frames, _BLOCK_FRAMES), dtype.name, always_2d=True)):
            blocks.append(block)
            check_size((frames := frames + len(block)) * frame_bytes)
        if (is_known and frames < sound.frames) or _is_cut_wav(sound.extra_info, frames):
            raise ValueError(_CUT)
        # The last frame or two of an MP3 may be padding, which stays unread.
        rest = body[file.tell() :] if sound.format == "MP3" else b""
        if len(rest) > 4096 and re.match(rb"(?s)(?:TAG.{125})?(?:ID3|\xff[\xe0-\xff])", rest):
            raise ValueError(_JOINED)
        samples = torch.from_numpy(numpy.ascontiguousarray(numpy.concatenate(blocks).T))
        if AUDIO_FORMATS[extension][1] is None:
            return Audio(samples, sound.samplerate)
        audio = _LossyAudio(samples, sound.samplerate)
    audio.source = extension, data
    return audio


def _checked_frames(samples: Any) -> Any:
    """`samples` as floats with the shape (frames, channels), which is how soundfile takes them."""
    if isinstance(samples, torch.Tensor):
        samples = (samples.double() if samples.is_floating_point() else samples).numpy(force=True)
    values = numpy.atleast_2d(samples)
    if values.dtype == numpy.int16:
        values = values / 2**15
    if values.dtype.kind != "f" or values.ndim != 2 or not 0 < len(values) <= max(values.shape[1], 8):
        raise ValueError(
            f"{values.dtype} values of shape {values.shape} are not a sound. Give floats or int16 values, with the "
            "shape (channels, frames) or (frames,)."
        )
    return numpy.ascontiguousarray(values.T, numpy.float64)


def _subtype_for(frames: Any, kind: str) -> tuple[str, Any]:
    """The smallest subtype that holds `frames` exactly, or else the most precise one; and the values to write."""
    for bits in 16, 24:
        whole = (frames * 2 ** (bits - 1)).round().clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        if numpy.array_equal(whole / 2 ** (bits - 1), frames) or (kind == "FLAC" and bits == 24):
            return f"PCM_{bits}", whole.astype(numpy.int32) << (32 - bits)
    return "FLOAT" if numpy.array_equal(frames.astype(numpy.float32), frames) else "DOUBLE", frames


def audio_bytes(extension: str, value: Any) -> bytes:
    """A file with the sound in `value`, which is `(samples, rate)`."""
    if not (isinstance(value, (tuple, list)) and len(value) == 2):
        raise TypeError(f"it must be (samples, rate) or bytes, not {type(value).__name__}.")
    source = getattr(value, "source", None)
    if source and source[0] == extension and decode_audio(source[1], extension, lambda _: None)[0].equal(value[0]):
        return bytes(source[1])
    frames, rate = _checked_frames(value[0]), at_least(1, "a sound", "rate", value[1])
    kind, subtype = AUDIO_FORMATS[extension]
    if not numpy.isfinite(frames).all() or (kind == "FLAC" and (abs(frames) > 1).any()):
        raise ValueError("its samples must be finite, and for FLAC from -1 to 1. Scale them, or name the field '.npy'.")
    if not len(frames) and kind != "WAV":
        raise ValueError(f"{kind} cannot hold a sound without frames. Filter it out, or name the field '.wav'.")
    if subtype is None:
        subtype, frames = _subtype_for(frames, kind)
    with _soundfile().SoundFile(file := io.BytesIO(), "w", rate, frames.shape[1], subtype, format=kind) as sound:
        for start in range(0, len(frames), _BLOCK_FRAMES):
            sound.write(frames[start : start + _BLOCK_FRAMES])
    if subtype in ("FLOAT", "DOUBLE") and (peak := file.getvalue().find(b"PEAK", 0, 64)) > 0:
        # This chunk holds the time of writing, and the same samples should give the same bytes.
        file.getbuffer()[peak + 12 : peak + 16] = bytes(4)
    return file.getvalue()
