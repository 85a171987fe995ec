"""Decodes the members of a WebDataset sample by their extensions."""

import io
import json
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from torchdata.datapipes._io.compression import compression_of, unpack
from torchdata.datapipes._io.encodings import BOM, decode_text
from torchdata.datapipes._io.formats import format_of
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.arguments import as_bound
from torchdata.datapipes.utils.extensions import (
    COMPRESSION_OF_EXTENSION,
    Handlers,
    checked_handlers,
    longest_extension,
)
from torchdata.datapipes.utils.images import FORMAT_OF_EXTENSION, as_upright_rgb, open_image, remember_source

MAX_UNPACKED_BYTES = 1 << 28
# What `format_of` calls a sound file with these extensions. Any other file that it knows is not what its name says.
_OWN_FORMATS = {
    "npy": {"npy"},
    "npz": {"zip"},
    **{extension: {"gzip", "bz2", "xz", "lzma", "zstd", "zlib"} for extension in COMPRESSION_OF_EXTENSION},
    **{extension: {kind.lower() for kind in FORMAT_OF_EXTENSION.values()} for extension in FORMAT_OF_EXTENSION},
}


class _Context(NamedTuple):
    """One member's place, and the arguments of `decode_sample`."""

    key: Any
    name: str
    handlers: Handlers
    decoders: Mapping[str, Callable[[bytes, "_Context"], Any]]
    upright_rgb: bool
    max_unpacked_bytes: int

    def warn(self, problem: str) -> None:
        # Without the sample's own name, so that Python shows it once for a shard and not for each of its samples.
        shard = str(shown_key(self.key)).rpartition("/")[0]
        warnings.warn(
            f"A {self.name!r} member{f' of {shard}' if shard else ''} {problem}. To get all of it, give "
            "`decode_sample` a handler for its extension, or None to keep its bytes.",
            stacklevel=1,
        )

    def check_size(self, size: int) -> None:
        if size > self.max_unpacked_bytes:
            raise ValueError(
                f"it unpacks to more than the limit of {self.max_unpacked_bytes} bytes. If that is right, pass a "
                "higher `max_unpacked_bytes`."
            )


def _image(data: bytes, context: _Context) -> Any:
    image = open_image(data, context.warn)
    remember_source(image, context.name.rpartition(".")[2].lower(), data)
    return as_upright_rgb(image, context.warn) if context.upright_rgb else image


def _text(data: bytes, context: _Context) -> str:
    return decode_text(data)


def _label(data: bytes, context: _Context) -> int:
    return int(decode_text(data))


def _json(data: bytes, context: _Context) -> Any:
    return json.loads(data)


def _json_lines(data: bytes, context: _Context) -> list[Any]:
    values = []
    for number, line in enumerate(io.StringIO(decode_text(data), newline=""), 1):
        try:
            if text := line.removeprefix(BOM).strip():
                values.append(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return values


def _read_array(file: Any, context: _Context) -> Any:
    array = numpy.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        context.warn("has more data after its first array, and only that array is decoded")
    return array


def _array(data: bytes, context: _Context) -> Any:
    return _read_array(io.BytesIO(data), context)


def _arrays(data: bytes, context: _Context) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # `zipfile` reads no more of a member than the size that it claims.
        if (size := sum(entry.file_size for entry in archive.infolist())) > len(data):
            context.check_size(size)
        for entry in archive.infolist():
            with archive.open(entry) as file:
                name = entry.filename.removesuffix(".npy")
                arrays[name] = file.read(entry.file_size) if name == entry.filename else _read_array(file, context)
    return arrays


def _compressed(data: bytes, context: _Context) -> Any:
    inner, _, extension = context.name.rpartition(".")
    compression = compression_of(data) or COMPRESSION_OF_EXTENSION[extension.lower()]
    unpacked = io.BytesIO()
    for chunk in unpack(io.BytesIO(data), compression, f"{shown_key(context.key)}{context.name}"):
        context.check_size(unpacked.tell() + len(chunk))
        unpacked.write(chunk)
    return _decode(unpacked.getvalue(), context._replace(name=inner))


_DECODERS: dict[str, Callable[[bytes, _Context], Any]] = {
    **dict.fromkeys(["jpg", "jpeg", "png"], _image),
    "json": _json,
    "txt": _text,
    "cls": _label,
    "npy": _array,
}
_EXTENDED_DECODERS = _DECODERS | {
    **dict.fromkeys(FORMAT_OF_EXTENSION, _image),
    **dict.fromkeys(COMPRESSION_OF_EXTENSION, _compressed),
    "jsonl": _json_lines,
    "text": _text,
    "npz": _arrays,
}


def _decode(data: bytes, context: _Context) -> Any:
    extension = longest_extension(context.name, context.handlers, context.decoders)
    if extension in context.handlers:
        handler = context.handlers[extension]
        return data if handler is None else handler(data)
    if not extension:
        return data
    try:
        return context.decoders[extension](data, context)
    except (ImportError, Warning):
        raise
    except Exception as error:
        found = format_of(data)
        if found is None or found.name in _OWN_FORMATS.get(extension, ()):
            raise
        # The remedies that come with formats name pipes, and pipes do not apply to a member.
        raise ValueError(
            f"it is {found.what}. Give it the right extension or a handler, or skip such samples with `map_or_skip`."
        ) from error


def decode_sample(
    sample: Mapping[str, Any],
    handlers: Handlers | None = None,
    *,
    extended: bool = False,
    upright_rgb: bool = False,
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES,
) -> dict[str, Any]:
    """Return a WebDataset sample with its members, streams or bytes, decoded by extension. Streams are closed.

    >>> decode_sample({"__key__": "a", ".cls": b"7", ".meta.JSON": b'{"ok": true}', ".bin": b"raw"})
    {'__key__': 'a', '.cls': 7, '.meta.JSON': {'ok': True}, '.bin': b'raw'}

    `.jpg`, `.jpeg` and `.png` give loaded Pillow images, `.json` its value, `.txt` a str, `.cls` an int, `.npy` an
    array, and all else bytes. Nothing is unpickled. A bad member is a ValueError.

    Args:
        handlers: maps extensions to functions of the bytes, or to None to keep the bytes. The longest match wins.
        extended: also decode WebP, AVIF, TIFF, BMP, GIF and Netpbm images, `.npz`, `.jsonl` and `.text`, and unpack
            members that end in `.gz`, `.bz2`, `.xz` or `.zst`.
        upright_rgb: turn each image as its EXIF data says, and convert it to 8-bit RGB.
        max_unpacked_bytes: the most that a compressed member may unpack to.
    """
    if not isinstance(sample, Mapping):
        raise TypeError(f"decode_sample needs a dict, as `webdataset()` yields, but got {type(sample).__name__}.")
    if max_unpacked_bytes is not MAX_UNPACKED_BYTES:
        max_unpacked_bytes = as_bound("decode_sample", "max_unpacked_bytes", max_unpacked_bytes)
    handlers = checked_handlers("decode_sample", handlers)
    decoders = _EXTENDED_DECODERS if extended else _DECODERS
    decoded, key = dict(sample), sample.get("__key__")
    streams = [value for value in decoded.values() if hasattr(value, "read")]
    try:
        for name, value in sample.items():
            if name == "__key__" or not (isinstance(value, (bytes, bytearray, memoryview)) or hasattr(value, "read")):
                continue
            try:
                data = value.read() if hasattr(value, "read") else value
                context = _Context(key, name, handlers, decoders, upright_rgb, max_unpacked_bytes)
                decoded[name] = _decode(data.encode() if isinstance(data, str) else bytes(data), context)
            except ImportError:
                # No fault of the sample's.
                raise
            except Exception as error:
                raise ValueError(
                    f"Cannot decode {name!r} of sample {shown_key(key)!r}: {type(error).__name__}: {error}"
                ) from error
    finally:
        for stream in streams:
            stream.close()
    return decoded
