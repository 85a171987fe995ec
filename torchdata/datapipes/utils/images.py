"""Opens, converts and saves images with Pillow, and says where Pillow alone would clip or drop values."""

import io
from collections.abc import Callable
from typing import Any

import numpy
import torch

from torchdata.datapipes._optional import require

Warn = Callable[[str], None]

# Scraped images often have the wrong extension. Pillow's full list has formats that it opens by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
FORMAT_OF_EXTENSION = {
    **dict.fromkeys(["jpg", "jpeg"], "JPEG"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **dict.fromkeys(["pbm", "pgm", "pnm", "ppm"], "PPM"),
    **{extension: extension.upper() for extension in ("png", "webp", "gif", "bmp", "avif")},
}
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
_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 274, 258
# The attribute of a decoded image that holds its extension and bytes. Copies and pickles do not have it.
_SOURCE = "_torchdata_source"


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", extra="images", needed_by="Decoding or encoding an image")


def _require_avif() -> None:
    pillow = _pillow()
    pillow.init()
    if "AVIF" not in pillow.OPEN or "AVIF" not in pillow.SAVE:
        raise ImportError("AVIF images need Pillow 11.3 or later: `pip install --upgrade pillow`.")


def _is_deep(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def _stored_bits(image: Any, data: bytes) -> int:
    """The bits in each channel of the file, of which Pillow keeps 8 in a colour image."""
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return int(numpy.max(image.tag_v2.get(_BITS_PER_SAMPLE_TAG, 1)))
    if image.format == "PPM" and image.mode != "1" and isinstance(arguments := image.tile[0][3], tuple):
        return int(arguments[-1]).bit_length()
    if image.format == "AVIF" and (at := data.find(b"av1C", 0, 4096)) > 0 and data[at + 6] & 0x40:
        return 12 if data[at + 6] & 0x20 else 10
    return 8


def open_image(data: bytes, warn: Warn) -> Any:
    """The loaded image in `data`, in the file's own mode."""
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp" and (b"avif" in data[8:32] or b"avis" in data[8:32]):
        _require_avif()
        formats = ("AVIF",)
    with _pillow().open(io.BytesIO(data), formats=formats) as image:
        if not _is_deep(image) and (bits := _stored_bits(image, data)) > 8:
            warn(f"has {bits} bits in each channel, of which Pillow keeps the top 8")
        # The further frames of a camera's JPEG are previews.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warn("has several frames or pages, of which only the first is decoded")
        # Now, so that a damaged image fails here and not in some later stage.
        image.load()
    return image


def remember_source(image: Any, extension: str, data: bytes) -> None:
    """Let `image_bytes` write an unchanged image as it came, since encoding a JPEG again would alter it."""
    setattr(image, _SOURCE, (extension, data))


def unit_values(image: Any) -> Any:
    """The values of a grey image with more than 8 bits, as floats from 0 to 1. None for any other image."""
    if not _is_deep(image):
        return None
    values = numpy.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return values.astype(numpy.float32) / 65535
    if numpy.array_equal(values, values.clip(0, 255).round()):
        return values.astype(numpy.float32) / 255
    raise ValueError(
        f"its 32-bit values, from {values.min()} to {values.max()}, have no range to scale to 8 bits. "
        "Decode it without converting it, and scale it yourself."
    )


def with_8_bits(image: Any) -> Any:
    """`image` with its range scaled to 8 bits, where Pillow's `convert` would clip it."""
    values = unit_values(image)
    return image if values is None else _pillow().fromarray((values * 255).round().astype(numpy.uint8))


def as_upright_rgb(image: Any, warn: Warn) -> Any:
    """`image` as a viewer shows it: turned as its EXIF data says, on white where it is transparent."""
    if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        stored_as, image = image.format, _pillow("ImageOps").exif_transpose(image)
        image.format = stored_as
    if _is_deep(image):
        image = with_8_bits(image)
        warn("has more than 8 bits, which `upright_rgb` scales down to 8")
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = _pillow().new("RGBA", image.size, "white")
        image = _pillow().alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_image(value: Any) -> Any:
    if isinstance(value, _pillow().Image):
        return value
    if isinstance(value, torch.Tensor):
        value = (value.permute(1, 2, 0) if value.ndim == 3 else value).detach().cpu().numpy()
    if not isinstance(value, numpy.ndarray):
        raise TypeError(f"it must be a Pillow image, an array, a tensor or bytes, not {type(value).__name__}.")
    pixels = value[..., 0] if value.ndim == 3 and value.shape[2] == 1 else value
    is_grey = pixels.ndim == 2 and pixels.dtype in (numpy.bool_, numpy.uint8, numpy.uint16, numpy.int32, numpy.float32)
    if not (is_grey or (pixels.ndim == 3 and pixels.shape[2] <= 4 and pixels.dtype == numpy.uint8)):
        raise ValueError(
            f"{value.dtype} values of shape {value.shape} are not an image. Give uint8 values, with channels last in "
            "an array and first in a tensor, or name the field '.npy'."
        )
    return _pillow().fromarray(pixels)


def _unchanged_source(image: Any, kind: str) -> bytes | None:
    extension, data = getattr(image, _SOURCE, ("", b""))
    if FORMAT_OF_EXTENSION.get(extension) != kind:
        return None
    first, now = (
        (each.mode, each.size, each.getpalette(), each.getexif().get(_ORIENTATION_TAG), each.tobytes())
        for each in (open_image(data, lambda problem: None), image)
    )
    return data if first == now else None


def image_bytes(extension: str, value: Any) -> bytes:
    """A file with the image in `value`. Only JPEG and AVIF change pixels, and only of a new or changed image."""
    image, kind = _as_image(value), FORMAT_OF_EXTENSION[extension]
    if (data := _unchanged_source(image, kind)) is not None:
        return data
    if image.mode not in _MODES[kind]:
        raise ValueError(
            f"{kind} cannot hold an image of mode {image.mode!r}. Convert it to one of {_MODES[kind]}, or name the "
            "field '.png', '.tif' or '.npy'."
        )
    if kind == "AVIF":
        _require_avif()
    metadata = {name: image.info[name] for name in ("exif", "icc_profile") if image.info.get(name)}
    image.save(file := io.BytesIO(), kind, **metadata, **_SAVE_OPTIONS.get(kind, {}))
    return file.getvalue()
