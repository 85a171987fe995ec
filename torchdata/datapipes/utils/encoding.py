"""Encodes the fields of a WebDataset sample by their extensions: the inverse of `decode_sample`."""

import functools
import io
import json
import operator
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from torchdata.datapipes._io.compression import compress, compression_of, unpack
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.audio import AUDIO_FORMATS, audio_bytes
from torchdata.datapipes.utils.extensions import (
    COMPRESSION_OF_EXTENSION,
    Handlers,
    checked_handlers,
    longest_extension,
)
from torchdata.datapipes.utils.image_files import image_bytes
from torchdata.datapipes.utils.images import FORMAT_OF_EXTENSION
from torchdata.datapipes.utils.streams import whole_content

_BYTES = (bytes, bytearray, memoryview)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"it must be a str or bytes, not {type(value).__name__}.")
    if value.startswith("\ufeff"):
        raise ValueError("readers would drop its first character, a byte-order mark. Remove it, or give bytes.")
    return value.encode()


def _label(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def _plain(value: Any) -> Any:
    if isinstance(value, (numpy.ndarray, numpy.generic, torch.Tensor)):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}.")


def _json_text(text: str) -> bytes:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"a str is stored as it is, and this one is not JSON ({error}). Use `json.dumps`.") from None
    return text.encode()


def _json(value: Any) -> bytes:
    return _json_text(value) if isinstance(value, str) else json.dumps(value, default=_plain).encode()


def _json_lines(values: Any) -> bytes:
    if isinstance(values, str):
        return b"\n".join(line.encode() if not line.strip() else _json_text(line) for line in values.split("\n"))
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"it must be a list, a str or bytes, not {type(values).__name__}.")
    return "".join(json.dumps(value, default=_plain) + "\n" for value in values).encode()


def _array(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        # NumPy has neither bfloat16 nor 8-bit floats, and float32 holds each of their values exactly.
        widen = value.is_floating_point() and value.dtype not in (torch.float16, torch.float64)
        value = (value.float() if widen else value).numpy(force=True)
    array = numpy.asarray(value)
    if array.dtype.isbuiltin == 2:
        raise TypeError(f"the file cannot name the type {array.dtype}. Convert the array, as with `astype('float32')`.")
    if numpy.ma.is_masked(value):
        raise ValueError("the file would lose the array's mask. Store the mask as a field of its own.")
    numpy.lib.format.write_array(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _arrays(values: Any) -> bytes:
    if not isinstance(values, Mapping):
        raise TypeError(f"it must be a dict of arrays or bytes, not {type(values).__name__}.")
    # `numpy.savez` would pickle objects, and take some names for its own arguments.
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, value in values.items():
            name, data = (name, value) if isinstance(value, bytes) else (f"{name}.npy", _array(value))
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return file.getvalue()


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **{extension: functools.partial(image_bytes, extension) for extension in FORMAT_OF_EXTENSION},
    **{extension: functools.partial(audio_bytes, extension) for extension in AUDIO_FORMATS},
    "json": _json,
    "jsonl": _json_lines,
    "txt": _text,
    "text": _text,
    "cls": _label,
    "npy": _array,
    "npz": _arrays,
}
_KNOWN = _ENCODERS.keys() | COMPRESSION_OF_EXTENSION.keys()


def _is_packed(data: bytes, compression: str) -> bool:
    """Whether `data` unpacks. A signature alone is not enough, since raw numbers may begin with any bytes."""
    if compression_of(data) != compression:
        return False
    try:
        next(unpack(io.BytesIO(data), compression, "a field"), None)
    except Exception:
        return False
    return True


def _encode(name: str, value: Any, handlers: Handlers) -> bytes:
    extension = longest_extension(name, handlers, _KNOWN)
    if extension not in handlers and (compression := COMPRESSION_OF_EXTENSION.get(extension)):
        # Bytes are either the member as it was stored, or what `decode_sample` has unpacked of it.
        if isinstance(value, _BYTES) and _is_packed(bytes(value), compression):
            return bytes(value)
        return compress(_encode(name.rpartition(".")[0], value, handlers), compression)
    if isinstance(value, _BYTES):
        return bytes(value)
    encode = handlers[extension] if extension in handlers else _ENCODERS.get(extension)
    if encode is None and not isinstance(value, str):
        raise TypeError(
            f"its extension does not say how to store a {type(value).__name__}. End its name with one such as '.json', "
            "'.npy' or '.png', or pass `handlers`."
        )
    data = value if encode is None else encode(value)
    if not isinstance(data, (str, *_BYTES)):
        raise TypeError(f"its handler must return bytes or a str, not {type(data).__name__}.")
    return data.encode() if isinstance(data, str) else bytes(data)


def is_metadata(name: str) -> bool:
    """Whether a field is about the sample, as `__key__` and the webdataset library's `__url__` are."""
    return name.startswith("__") and name.endswith("__")


def encode_sample(sample: Mapping[str, Any], handlers: Handlers | None = None) -> dict[str, Any]:
    """Return a WebDataset sample with its fields encoded as bytes by extension.

    >>> encode_sample({"__key__": "a", ".cls": 7, ".json": {"ok": True}, ".bin": b"raw"})
    {'__key__': 'a', '.cls': b'7', '.json': b'{"ok": true}', '.bin': b'raw'}

    It takes all that `decode_sample(extended=True)` gives. Bytes, whole streams and JSON text are stored as they are.
    `handlers` maps extensions to functions that turn any other value into bytes. A value that does not fit is a
    ValueError.
    """
    if not isinstance(sample, Mapping):
        raise TypeError(f"A sample is a dict, as `webdataset()` yields, but got {type(sample).__name__}.")
    handlers = checked_handlers("encode_sample", handlers)
    encoded = dict(sample)
    for name, value in sample.items():
        try:
            if not isinstance(name, str):
                raise TypeError("the name of a field must be a str.")
            if not is_metadata(name):
                encoded[name] = whole_content(value) if hasattr(value, "read") else _encode(name, value, handlers)
        except ImportError:
            raise
        except Exception as error:
            key = shown_key(sample.get("__key__"))
            raise ValueError(f"Cannot encode {name!r} of sample {key!r}: {type(error).__name__}: {error}") from error
    return encoded
