"""Decodes the members of a WebDataset sample by their extensions."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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


class _Context(NamedTuple):
    """One member's name, and the arguments of `decode_sample`."""

    name: str
    handlers: Handlers
    decoders: Mapping[str, Callable[[bytes, "_Context"], Any]]
    upright_rgb: bool
    max_unpacked_bytes: int

    @property
    def extension(self) -> str:
        return self.name.rpartition(".")[2].lower()

    def check_size(self, size: int) -> None:
        if size > self.max_unpacked_bytes:
            raise ValueError(
                f"it unpacks to more than the limit of {self.max_unpacked_bytes} bytes. If that is right, pass a "
                "higher `max_unpacked_bytes`."
            )


def _image(data: bytes, context: _Context) -> Any:
    image = open_image(data, None if context.upright_rgb else check_values)
    remember_source(image, FORMAT_OF_EXTENSION[context.extension], data)
    return as_upright_rgb(image) if context.upright_rgb else image


def _audio(data: bytes, context: _Context) -> Any:
    return decode_audio(data, context.extension, context.check_size)


def _text(data: bytes, context: _Context) -> str:
    return data.decode("utf-8-sig")


def _label(data: bytes, context: _Context) -> int:
    return int(_text(data, context))


def _json(data: bytes, context: _Context) -> Any:
    return json.loads(data)


def _json_lines(data: bytes, context: _Context) -> list[Any]:
    values = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if text := _text(line, context).strip():
                values.append(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return values


def _read_array(file: Any) -> Any:
    array = numpy.lib.format.read_array(file, allow_pickle=False, max_header_size=_MAX_ARRAY_HEADER_BYTES)
    if file.read(1):
        raise ValueError("it has more data after its first array. To read all of it, pass `handlers`.")
    return array


def _array(data: bytes, context: _Context) -> Any:
    return _read_array(io.BytesIO(data))


def _arrays(data: bytes, context: _Context) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # `zipfile` reads no more of a member than the size that it claims.
        if (size := sum(entry.file_size for entry in archive.infolist())) > len(data):
            context.check_size(size)
        for entry in archive.infolist():
            with archive.open(entry) as file:
                name = entry.filename.removesuffix(".npy")
                arrays[name] = file.read(entry.file_size) if name == entry.filename else _read_array(file)
    return arrays


def _unpacked(data: bytes, context: _Context) -> bytes:
    compression = compression_of(data) or COMPRESSION_OF_EXTENSION[context.extension]
    unpacked = io.BytesIO()
    for chunk in unpack(io.BytesIO(data), compression, context.name):
        context.check_size(unpacked.tell() + len(chunk))
        unpacked.write(chunk)
    return unpacked.getvalue()


_DECODERS: dict[str, Callable[[bytes, _Context], Any]] = {
    **dict.fromkeys(["jpg", "jpeg", "png"], _image),
    "json": _json,
    "txt": _text,
    "cls": _label,
    "npy": _array,
}
_EXTENDED_DECODERS = _DECODERS | {
    **dict.fromkeys(FORMAT_OF_EXTENSION, _image),
    **dict.fromkeys(COMPRESSION_OF_EXTENSION, _unpacked),
    **dict.fromkeys(AUDIO_FORMATS, _audio),
    "jsonl": _json_lines,
    "text": _text,
    "npz": _arrays,
}


def decoding_error(subject: str, data: bytes | None, error: Exception) -> ValueError:
    """The error for a bad member. It says what the member holds, which is often an HTML page or nothing."""
    found = None if data is None else format_of(data)
    content = "" if found is None else f", which is {found.what}"
    return ValueError(f"Cannot decode {subject}{content}: {type(error).__name__}: {error}")


def _decode(key: Any, value: Any, context: _Context) -> Any:
    name, data = context.name, None
    try:
        data = whole_content(value) if hasattr(value, "read") else bytes(value)
        while extension := longest_extension(context.name, context.handlers, context.decoders):
            if extension in context.handlers:
                handler = context.handlers[extension]
                return data if handler is None else handler(data)
            if extension not in COMPRESSION_OF_EXTENSION:
                return context.decoders[extension](data, context)
            data, context = _unpacked(data, context), context._replace(name=context.name.rpartition(".")[0])
        return data
    except ImportError:
        # A missing library is no fault of the sample.
        raise
    except Exception as error:
        raise decoding_error(f"{name!r} of sample {shown_key(key)!r}", data, error) from error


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
    decoders = _EXTENDED_DECODERS if extended else _DECODERS
    decoded, key = dict(sample), sample.get("__key__")
    for name, value in sample.items():
        if name != "__key__" and (isinstance(value, (bytes, bytearray, memoryview)) or hasattr(value, "read")):
            decoded[name] = _decode(key, value, _Context(name, handlers, decoders, upright_rgb, max_unpacked_bytes))
    return decoded
