"""Makes image files. An image that is unchanged keeps the bytes that it came from, since JPEG would alter it again."""

import functools
import io
import os
from pathlib import Path
from typing import Any

import numpy
import torch

from torchdata.datapipes.utils.images import FORMAT_OF_EXTENSION, has_frames, open_image, pillow, require_avif
from torchdata.datapipes.utils.streams import whole_content

# The modes that each format holds. Given another, Pillow often converts or clips without a word.
_MODES = {
    "JPEG": ("L", "RGB", "CMYK"),
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("L", "P"),
    "BMP": ("1", "L", "P", "RGB"),
    "TIFF": ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "I;16B", "F"),
    "PPM": ("1", "L", "RGB", "I;16"),
    "AVIF": ("RGB", "RGBA"),
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"optimize": False},
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
}
_METADATA = ("exif", "icc_profile")


def remember_source(image: Any, kind: str, data: bytes) -> None:
    """Note the file of a decoded image, and the format that its extension stands for. Copies and crops forget it."""
    image._torchdata_source = kind, data
    if kind in ("JPEG", "AVIF", "WEBP"):
        image.__class__ = _pickling_its_source(image.__class__)


@functools.cache
def _pickling_its_source(plain: type) -> type:
    """A subclass whose images bring their source from a worker. Pillow's own pickles drop added attributes."""

    def reduce(image: Any) -> tuple[Any, ...]:
        return _unpickled, (plain, image.__getstate__(), *image._torchdata_source)

    return type(plain.__name__, (plain,), {"__reduce__": reduce, "__module__": plain.__module__})


def _unpickled(plain: Any, state: Any, kind: str, data: bytes) -> Any:
    image = plain.__new__(plain)
    image.__setstate__(state)
    remember_source(image, kind, data)
    return image


def _source_of(image: Any, kind: str) -> bytes | None:
    """The file that `decode_sample` or `Image.open` made `image` from, if it is still there and fits the extension."""
    if hasattr(image, "_torchdata_source"):
        return image._torchdata_source[1] if image._torchdata_source[0] == kind else None
    if {"MPO": "JPEG"}.get(image.format, image.format) != kind:
        return None
    if getattr(image, "fp", None) and not getattr(image.fp, "closed", False):
        return whole_content(image.fp)
    return Path(image.filename).read_bytes() if os.path.isfile(getattr(image, "filename", "")) else None


def _is_same(first: Any, second: Any) -> bool:
    first_traits, second_traits = (
        (each.mode, each.size, each.getpalette(), *map(each.info.get, (*_METADATA, "transparency")), each.tobytes())
        for each in (first, second)
    )
    return first_traits == second_traits


def _as_image(value: Any) -> Any:
    if isinstance(value, pillow().Image):
        return value
    if isinstance(value, torch.Tensor):
        value = (value.permute(1, 2, 0) if value.ndim == 3 else value).numpy(force=True)
    if not isinstance(value, numpy.ndarray):
        raise TypeError(f"it must be a Pillow image, an array, a tensor or bytes, not {type(value).__name__}.")
    pixels = value[..., 0] if value.ndim == 3 and value.shape[2] == 1 else value
    is_grey = pixels.ndim == 2 and pixels.dtype in (numpy.bool_, numpy.uint8, numpy.uint16, numpy.int32, numpy.float32)
    if not (is_grey or (pixels.ndim == 3 and pixels.shape[2] <= 4 and pixels.dtype == numpy.uint8)):
        raise ValueError(
            f"{value.dtype} values of shape {value.shape} are not an image. Give uint8 values, with channels last in "
            "an array and first in a tensor, or name the field '.npy'."
        )
    return pillow().fromarray(pixels)


def image_bytes(extension: str, value: Any) -> bytes:
    """A file with the image in `value`. Only JPEG and AVIF change pixels, and only of a new or changed image."""
    image, kind = _as_image(value), FORMAT_OF_EXTENSION[extension]
    source = _source_of(image, kind)
    if has_frames(image):
        raise ValueError("it has several frames. Give the file's bytes for all of them, or `image.copy()` for one.")
    if source is not None and _is_same(open_image(source), image):
        return source
    if image.mode not in _MODES[kind] or ("transparency" in image.info and kind not in ("PNG", "GIF")):
        raise ValueError(
            f"{kind} cannot hold an image of mode {image.mode!r}{' with transparency' * image.has_transparency_data}. "
            f"Convert it to one of {_MODES[kind]}, or name the field '.png', '.tif' or '.npy'."
        )
    if kind == "AVIF":
        require_avif()
    options = _SAVE_OPTIONS.get(kind, {})
    if kind == "JPEG" and source is None and getattr(image, "quantization", None):
        # The file is gone, but with its own settings the picture keeps its size and nearly all of its pixels.
        options = {"qtables": image.quantization, "subsampling": pillow("JpegImagePlugin").get_sampling(image)}
    metadata = {name: image.info[name] for name in _METADATA if image.info.get(name)}
    # Some writers seek in an image that came from a file, which fails once it has been pickled. A copy has no file.
    image.copy().save(file := io.BytesIO(), kind, **metadata, **options)
    return file.getvalue()
