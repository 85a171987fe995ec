"""Opens and converts images with Pillow, and refuses those of which Pillow would silently clip or drop values."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy

from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._optional import require

# Scraped images often have the wrong extension. Pillow's full list has formats that it opens by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
FORMAT_OF_EXTENSION = {
    **dict.fromkeys(["jpg", "jpeg"], "JPEG"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **dict.fromkeys(["pbm", "pgm", "pnm", "ppm"], "PPM"),
    **{extension: extension.upper() for extension in ("png", "webp", "gif", "bmp", "avif")},
}
# The numbers of TIFF and EXIF tags.
_BITS, _PHOTOMETRIC, _ORIENTATION, _BANDS, _PLANAR, _EXTRA_BANDS, _NUMBER_FORMAT = 258, 262, 274, 277, 284, 338, 339
# For each EXIF orientation but the plain one, the member of `Image.Transpose` that undoes it.
_TURNS = dict(enumerate(["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE"], 2))
_TURNS |= dict(enumerate(["ROTATE_270", "TRANSVERSE", "ROTATE_90"], 6))
# Pillow refuses twice `MAX_IMAGE_PIXELS`. Its default stops short of a phone's 200 megapixels, and ours at 16,384².
_PILLOWS_PIXEL_LIMIT, _OUR_PIXEL_LIMIT = 89_478_485, 1 << 27
_OTHER_DECODER = "a handler with a decoder that keeps all values, such as `imagecodecs.imread` or `cv2.imdecode`"
_limits_lock = PerProcess(threading.Lock)


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", extra="images", needed_by="Decoding or encoding an image")


def require_avif() -> None:
    pillow().init()
    if "AVIF" not in pillow().OPEN or "AVIF" not in pillow().SAVE:
        raise ImportError("AVIF images need Pillow 11.3 or later: `pip install --upgrade pillow`.")


def _is_deep(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def _tag(image: Any, number: int, default: int = 1) -> int:
    """The largest value of a TIFF's tag, which may have one for each band."""
    return int(numpy.max(image.tag_v2.get(number) or default)) if image.format == "TIFF" else default


def _largest_stored(image: Any, data: bytes) -> int:
    """The largest value that a channel of the file can hold."""
    if image.format == "PNG":
        return (1 << data[24]) - 1
    if image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw":
        return int(image.tile[0][3][-1])
    if image.format == "AVIF" and (at := data.find(b"av1C", 0, 4096)) > 0 and data[at + 6] & 0x40:
        return 4095 if data[at + 6] & 0x20 else 1023
    return (1 << _tag(image, _BITS)) - 1 if image.format == "TIFF" else 255


def has_frames(image: Any) -> bool:
    """Whether the image's file has further frames or pages. A camera's previews and gain maps do not count."""
    if image.format == "MPO":
        entries = getattr(image, "mpinfo", {}).get(0xB002, ())
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)
    # An image that has been pickled or closed has no file to look into, and holds one frame.
    with suppress(AttributeError, ValueError):
        return bool(image.is_animated)
    return False


def _loss(problem: str) -> ValueError:
    return ValueError(
        f"it has {problem}. For an 8-bit picture, pass `upright_rgb=True` to `decode_sample` or "
        f"`imagehandler('torchrgb8')` to `routed_decode`. Otherwise pass {_OTHER_DECODER}."
    )


def check_precision(image: Any, data: bytes) -> None:
    """Raise if loading `image` would drop bits, bands or frames."""
    if (bands := _tag(image, _BANDS)) > len(image.getbands()):
        raise _loss(f"{bands} bands, of which Pillow keeps {len(image.getbands())}")
    if not _is_deep(image) and (largest := _largest_stored(image, data)) > 255:
        raise _loss(f"{largest.bit_length()} bits in each channel, of which Pillow keeps 8")
    if has_frames(image):
        raise _loss("several frames or pages, of which Pillow loads the first")


def check_values(image: Any, data: bytes) -> None:
    """Raise if loading `image` would give other numbers than the file holds, as a mask's labels must not be."""
    is_scaled = image.mode in ("L", "RGB") or (image.format == "PPM" and image.mode == "I")
    largest = _largest_stored(image, data) if is_scaled else 255
    check_precision(image, data)
    if largest not in (255, 65535):
        raise _loss(f"values from 0 to {largest}, which Pillow stretches to another range")
    if image.mode == "L" and image.format == "TIFF" and _tag(image, _PHOTOMETRIC, 0) == 0:
        raise _loss("0 for white, so that Pillow inverts its values")
    if _tag(image, _EXTRA_BANDS, 0) == 1:
        raise _loss("premultiplied colours, which Pillow divides by their alpha")


def _is_misread_tiff(image: Any) -> bool:
    """Whether this is one of the kinds of TIFF that Pillow opens, but takes for another kind."""
    bits, is_raw, is_signed = _tag(image, _BITS), image.info["compression"] == "raw", _tag(image, _NUMBER_FORMAT) == 2
    return (
        (bits == 8 and is_signed)
        or (_tag(image, _PLANAR) == 2 and (image.mode == "LA" or (bits > 8 and is_raw)))
        or (image.mode in ("I", "F") and not is_raw and image.tag_v2.prefix == b"MM")
    )


@contextmanager
def _higher_limits() -> Iterator[None]:
    """Pillow's limits are global, so they are raised only while a file is read that has just exceeded them."""
    image, png = pillow(), pillow("PngImagePlugin")
    with _limits_lock():
        pixels, chunk = image.MAX_IMAGE_PIXELS, png.MAX_TEXT_CHUNK
        image.MAX_IMAGE_PIXELS = _OUR_PIXEL_LIMIT if pixels == _PILLOWS_PIXEL_LIMIT else pixels
        png.MAX_TEXT_CHUNK = max(chunk, png.MAX_TEXT_MEMORY)
        try:
            yield
        except image.DecompressionBombError as error:
            raise type(error)(f"{error} If the image is sound, raise `PIL.Image.MAX_IMAGE_PIXELS`.") from None
        finally:
            image.MAX_IMAGE_PIXELS, png.MAX_TEXT_CHUNK = pixels, chunk


def _open(data: bytes, check: Callable[[Any, bytes], None] | None, load: bool) -> Any:
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp" and (b"avif" in data[8:32] or b"avis" in data[8:32]):
        require_avif()
        formats = ("AVIF",)
    try:
        image = pillow().open(io.BytesIO(data), formats=formats)
    except pillow().UnidentifiedImageError as error:
        what = "a TIFF with these bands and this type of numbers" if data[:2] in (b"II", b"MM") else "it"
        raise type(error)(f"Pillow cannot open {what}. If the image is sound, pass {_OTHER_DECODER}.") from None
    if image.format == "TIFF" and _is_misread_tiff(image):
        raise ValueError(f"Pillow misreads a TIFF with this type and order of numbers. Pass {_OTHER_DECODER}.")
    if check is not None:
        check(image, data)
    if load:
        image.load()
        if image.mode == "I" and _tag(image, _NUMBER_FORMAT) == 1 and image.getextrema()[0] < 0:
            raise ValueError(f"its unsigned values are too large for Pillow's 32 bits. Pass {_OTHER_DECODER}.")
    return image


def open_image(data: bytes, check: Callable[[Any, bytes], None] | None = None, *, load: bool = True) -> Any:
    """The image in `data`, in the file's own mode. It is loaded, so that damage shows here and not in a later stage."""
    try:
        return _open(data, check, load)
    except (ValueError, pillow().DecompressionBombError) as error:
        if isinstance(error, ValueError) and not (data.startswith(b"\x89PNG") and "too large" in str(error).lower()):
            raise
    with _higher_limits():
        return _open(data, check, load)


def unit_values(image: Any) -> Any:
    """The values of a grey image with more than 8 bits, as floats from 0 to 1. None for any other image."""
    if not _is_deep(image):
        return None
    values = numpy.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return values.astype(numpy.float32) / ((1 << _tag(image, _BITS, 16)) - 1)
    if numpy.array_equal(values, values.clip(0, 255).round()):
        return values.astype(numpy.float32) / 255
    raise ValueError(
        f"its 32-bit values, from {values.min()} to {values.max()}, have no range to scale to 8 bits. "
        "Decode it without converting it, and scale it yourself."
    )


def with_8_bits(image: Any) -> Any:
    """`image` with its range scaled to 8 bits, where Pillow's `convert` would clip it."""
    values = unit_values(image)
    return image if values is None else pillow().fromarray((values * 255).round().astype(numpy.uint8))


def orientation_of(image: Any) -> int:
    """The EXIF orientation, from 1 to 8. Like a viewer, this takes EXIF data that cannot be parsed for none."""
    with suppress(Exception):
        if (orientation := image.getexif().get(_ORIENTATION)) in _TURNS:
            return int(orientation)
    return 1


def as_upright_rgb(stored: Any) -> Any:
    """The picture that a viewer shows: one frame, turned as its EXIF data says, on white where it is transparent."""
    image = with_8_bits(stored.copy() if has_frames(stored) and not _is_deep(stored) else stored)
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
        if stored.mode != "P":
            image.info.pop("icc_profile", None)
    if (orientation := orientation_of(stored)) != 1:
        # Not `ImageOps.exif_transpose`, which fails if it cannot write some other tag back.
        image = image.transpose(pillow().Transpose[_TURNS[orientation]])
        image.info = {name: value for name, value in image.info.items() if not ("exif" in name or "xmp" in name)}
        with suppress(Exception):
            del (exif := stored.getexif())[_ORIENTATION]
            image.info["exif"] = exif.tobytes()
    return image
