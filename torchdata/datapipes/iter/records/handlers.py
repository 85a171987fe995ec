"""Handlers for `routed_decode`. Each takes a key and bytes, and returns the value, or None to pass."""

import functools
import io
import json
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchdata.datapipes.utils.images import check_precision, open_image, unit_values, with_8_bits

Handler = Callable[[str, Any], Any]

_IMAGE_KEYS = frozenset({"jpg", "jpeg", "png", "pbm", "pgm", "pnm", "ppm"})
_IMAGE_SPEC = re.compile(r"(?P<container>torch|pil|)(?P<mode>l|rgba|rgb|)(?P<bytes>8?)")


def _or_pass(decode: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decode(data)
    except ValueError:
        return None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _integer(data: bytes) -> int:
    return int(_text(data))


def _tensors(data: bytes) -> Any:
    if torch.__version__ < "2.6":
        raise RuntimeError("Before torch 2.6, a `.pt` file can run code as it loads. Upgrade torch, or pass a handler.")
    return torch.load(io.BytesIO(data), weights_only=True)


_BY_KEY: dict[str, Callable[[bytes], Any]] = {
    "": functools.partial(_or_pass, _text),
    **dict.fromkeys(["txt", "text", "transcript"], _text),
    **dict.fromkeys(["cls", "cls2", "class", "count", "id", "index", "inx"], functools.partial(_or_pass, _integer)),
    **dict.fromkeys(["json", "jsn"], json.loads),
    "pt": _tensors,
}


def extension_extract_fn(pathname: str) -> str:
    """The last extension of a path, without its dot: the default key of `routed_decode`.

    >>> extension_extract_fn("shard.tar/0001.left.png")
    'png'
    """
    return os.path.splitext(pathname)[1][1:]


def basichandlers(extension: str, data: bytes) -> Any:
    """Decodes text, integers, JSON and the tensors of `torch.save`, by extension. Others, such as pickles, give None.

    >>> basichandlers("cls", b"7"), basichandlers("json", b"[1]"), basichandlers("wav", b"RIFF")
    (7, [1], None)
    """
    decode = _BY_KEY.get(extension.lower())
    return None if decode is None else decode(data)


def _decode_image(container: str, mode: str, as_bytes: bool, extension: str, data: bytes) -> Any:
    if extension.lower() not in _IMAGE_KEYS:
        return None
    # A spec with 8 bits or Pillow accepts lost precision. One with floats promises the file's own values, scaled.
    stored = open_image(data, None if as_bytes or container == "pil" else check_precision)
    grey = unit_values(stored)
    image = with_8_bits(stored).convert(mode)
    if container == "pil":
        return image
    pixels = np.array(image) if as_bytes else np.asarray(image, dtype=np.float32) / 255
    if grey is not None and not as_bytes:
        # Floats have room for all 16 bits.
        np.atleast_3d(pixels)[..., :3] = grey[..., None]
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous() if container == "torch" else pixels


def imagehandler(imagespec: str) -> Handler:
    r"""A handler for JPEG, PNG and Netpbm images.

    >>> imagehandler("torchrgb8")("pgm", b"P5 2 1 255 \x00\xff").shape
    torch.Size([3, 1, 2])

    `imagespec` is "torch" (channels first), "pil" or nothing (numpy, channels last); then "l", "rgb" or "rgba"; then
    "8" for bytes in place of floats from 0 to 1. "torch" and "pil" alone are RGB. With floats, an image whose low
    bits, bands or frames would be lost is an error.
    """
    parts = _IMAGE_SPEC.fullmatch(imagespec.lower())
    if parts is None or not (parts["container"] or parts["mode"]):
        raise ValueError(f"`imagespec` must be like 'rgb', 'l8', 'torchrgba8' or 'pil', but got {imagespec!r}.")
    return functools.partial(_decode_image, parts["container"], parts["mode"].upper() or "RGB", bool(parts["bytes"]))
