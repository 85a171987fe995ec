"""Decodes the members of a WebDataset sample by their extensions."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._optional import require

Handler = Callable[[bytes], Any]

# Scraped images often have the wrong extension. Pillow's full list has formats that it opens by running a program.
_IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")


def _image(data: bytes) -> Any:
    pillow = require("PIL.Image", extra="images", needed_by="Decoding an image")
    with pillow.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
        # Now, so that a damaged image fails here and not in some later stage.
        image.load()
    return image


def _text(data: bytes) -> str:
    return data.decode().removeprefix("\ufeff")


def _label(data: bytes) -> int:
    return int(_text(data))


def _array(data: bytes) -> Any:
    return numpy.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_HANDLERS: dict[str, Handler | None] = {
    "jpg": _image,
    "jpeg": _image,
    "png": _image,
    "json": json.loads,
    "txt": _text,
    "cls": _label,
    "npy": _array,
}


def decode_sample(sample: Mapping[str, Any], handlers: Mapping[str, Handler | None] | None = None) -> dict[str, Any]:
    """Return a WebDataset sample with its members, streams or bytes, decoded by extension. Streams are closed.

    >>> decode_sample({"__key__": "a", ".cls": b"7", ".meta.JSON": b'{"ok": true}', ".bin": b"raw"})
    {'__key__': 'a', '.cls': 7, '.meta.JSON': {'ok': True}, '.bin': b'raw'}

    `.jpg`, `.jpeg` and `.png` give loaded Pillow images, `.json` its value, `.txt` a str, `.cls` an int, `.npy` an
    array, and all else bytes. Nothing is unpickled. `handlers` maps extensions to functions of the bytes, or to None
    to keep the bytes, and adds to these; the longest matching extension wins. A bad member is a ValueError.
    """
    if not isinstance(sample, Mapping):
        raise TypeError(f"decode_sample needs a dict, as `webdataset()` yields, but got {type(sample).__name__}.")
    table = _HANDLERS if handlers is None else _with_defaults(handlers)
    decoded = dict(sample)
    streams = [value for value in decoded.values() if hasattr(value, "read")]
    try:
        for name, value in sample.items():
            if name == "__key__" or not (isinstance(value, (bytes, bytearray, memoryview)) or hasattr(value, "read")):
                continue
            try:
                decoded[name] = _decode(value, _handler_for(name, table))
            except ImportError:
                # No fault of the sample's.
                raise
            except Exception as error:
                raise ValueError(
                    f"Cannot decode {name!r} of sample {shown_key(sample.get('__key__'))!r}: "
                    f"{type(error).__name__}: {error}"
                ) from error
    finally:
        for stream in streams:
            stream.close()
    return decoded


def _with_defaults(handlers: Mapping[str, Handler | None]) -> dict[str, Handler | None]:
    if not isinstance(handlers, Mapping) or not all(fn is None or callable(fn) for fn in handlers.values()):
        raise TypeError(f"decode_sample's `handlers` must map extensions to functions or None, but got {handlers!r}.")
    return _HANDLERS | {extension.lower().lstrip("."): fn for extension, fn in handlers.items()}


def _handler_for(name: str, table: dict[str, Handler | None]) -> Handler | None:
    extension = name.lower()
    while extension and extension not in table:
        extension = extension.partition(".")[2]
    return table.get(extension)


def _decode(member: Any, handler: Handler | None) -> Any:
    data = member.read() if hasattr(member, "read") else member
    data = data.encode() if isinstance(data, str) else bytes(data)
    return data if handler is None else handler(data)
