"""Decodes the members of a WebDataset sample by their extensions."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy

from torchdata.datapipes._io.compression import compression_of, unpack
from torchdata.datapipes._io.formats import format_of
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.arguments import as_bound
from torchdata.datapipes.utils.audio import AUDIO_FORMATS, decode_audio
from torchdata.datapipes.utils.extensions import (
    COMPRESSION_OF_EXTENSION,
    Handlers,
    checked_handlers,
    longest_extension,
)
from torchdata.datapipes.utils.image_files import remember_source
from torchdata.datapipes.utils.images import FORMAT_OF_EXTENSION, as_upright_rgb, check_values, open_image
from torchdata.datapipes.utils.streams import whole_content

MAX_UNPACKED_BYTES = 1 << 28
# NumPy's own limit of 10,000 bytes refuses a table with a few hundred columns.
_MAX_ARRAY_HEADER_BYTES = 1 << 20


def _check_size(limit: int, size: int) -> None:
    if size > limit:
        raise ValueError(
            f"it unpacks to more than the limit of {limit} bytes. If that is right, pass a higher `max_unpacked_bytes`."
        )


def _json_lines(data: bytes) -> list[Any]:
    values = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                values.append(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return values


def _read_array(file: Any) -> Any:
    array = numpy.lib.format.read_array(file, allow_pickle=False, max_header_size=_MAX_ARRAY_HEADER_BYTES)
    if file.read(1):
        raise ValueError("it has more data after its first array. To read all of it, pass `handlers`.")
    return array


def _arrays(data: bytes, limit: int) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # `zipfile` reads no more of a member than the size that it claims.
        if (size := sum(entry.file_size for entry in archive.infolist())) > len(data):
            _check_size(limit, size)
        for entry in archive.infolist():
            with archive.open(entry) as file:
                name = entry.filename.removesuffix(".npy")
                arrays[name] = file.read(entry.file_size) if name == entry.filename else _read_array(file)
    return arrays


def _unpacked(data: bytes, name: str, extension: str, limit: int) -> bytes:
    unpacked = io.BytesIO()
    for chunk in unpack(io.BytesIO(data), compression_of(data) or COMPRESSION_OF_EXTENSION[extension], name):
        _check_size(limit, unpacked.tell() + len(chunk))
        unpacked.write(chunk)
    return unpacked.getvalue()


def _value(data: bytes, extension: str, upright_rgb: bool, limit: int) -> Any:
    if extension in FORMAT_OF_EXTENSION:
        image = open_image(data, None if upright_rgb else check_values)
        remember_source(image, FORMAT_OF_EXTENSION[extension], data)
        return as_upright_rgb(image) if upright_rgb else image
    if extension in AUDIO_FORMATS:
        return decode_audio(data, extension, partial(_check_size, limit))
    return _arrays(data, limit) if extension == "npz" else _PLAIN_DECODERS[extension](data)


_PLAIN_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text"], lambda data: data.decode("utf-8-sig")),
    "cls": lambda data: int(data.decode("utf-8-sig")),
    "json": json.loads,
    "jsonl": _json_lines,
    "npy": lambda data: _read_array(io.BytesIO(data)),
}
_USUAL_EXTENSIONS = {"jpg", "jpeg", "png", "json", "txt", "cls", "npy"}
_ALL_EXTENSIONS = {"npz", *_PLAIN_DECODERS, *FORMAT_OF_EXTENSION, *AUDIO_FORMATS, *COMPRESSION_OF_EXTENSION}


def decoding_error(subject: str, data: bytes | None, error: Exception) -> ValueError:
    """The error for a bad member. It says what the member holds, which is often an HTML page or nothing."""
    found = None if data is None else format_of(data)
    content = "" if found is None else f", which is {found.what}"
    return ValueError(f"Cannot decode {subject}{content}: {type(error).__name__}: {error}")


def decode_sample(
    sample: Mapping[str, Any],
    handlers: Handlers | None = None,
    *,
    extended: bool = False,
    upright_rgb: bool = False,
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES,
) -> dict[str, Any]:
    """Return a WebDataset sample with its members, streams or bytes, decoded by extension.

    >>> decode_sample({"__key__": "a", ".cls": b"7", ".meta.JSON": b'{"ok": true}', ".bin": b"raw"})
    {'__key__': 'a', '.cls': 7, '.meta.JSON': {'ok': True}, '.bin': b'raw'}

    `.jpg`, `.jpeg` and `.png` give loaded Pillow images, `.json` its value, `.txt` a str, `.cls` an int, `.npy` an
    array, and all else bytes. Nothing is unpickled. A stream is read from its start. A bad member is a ValueError, and
    so is one that would lose values, such as an animation.

    Args:
        handlers: maps extensions to functions of the bytes, or to None to keep the bytes. The longest match wins.
        extended: also decode WebP, AVIF, TIFF, BMP, GIF and Netpbm images, WAV, FLAC, Ogg and MP3 audio, `.npz`,
            `.jsonl` and `.text`, and unpack members that end in `.gz`, `.bz2`, `.xz` or `.zst`.
        upright_rgb: give each image as one still picture in 8-bit RGB, turned as its EXIF data says.
        max_unpacked_bytes: the most that a compressed member or a sound may unpack to.
    """
    if not isinstance(sample, Mapping):
        raise TypeError(f"decode_sample needs a dict, as `webdataset()` yields, but got {type(sample).__name__}.")
    if max_unpacked_bytes is not MAX_UNPACKED_BYTES:
        max_unpacked_bytes = as_bound("decode_sample", "max_unpacked_bytes", max_unpacked_bytes)
    handlers = checked_handlers("decode_sample", handlers)
    known = _ALL_EXTENSIONS if extended else _USUAL_EXTENSIONS
    decoded = dict(sample)
    for field, value in sample.items():
        if field == "__key__" or not (isinstance(value, (bytes, bytearray, memoryview)) or hasattr(value, "read")):
            continue
        name, data = field, None
        try:
            data = whole_content(value) if hasattr(value, "read") else bytes(value)
            extension = longest_extension(name, handlers, known)
            while extension in COMPRESSION_OF_EXTENSION and extension not in handlers:
                data, name = _unpacked(data, name, extension, max_unpacked_bytes), name.rpartition(".")[0]
                extension = longest_extension(name, handlers, known)
            if extension and extension not in handlers:
                decoded[field] = _value(data, extension, upright_rgb, max_unpacked_bytes)
            else:
                handler = handlers[extension] if extension else None
                decoded[field] = data if handler is None else handler(data)
        except ImportError:
            # A missing library is no fault of the sample.
            raise
        except Exception as error:
            raise decoding_error(f"{field!r} of sample {shown_key(sample.get('__key__'))!r}", data, error) from error
    return decoded
