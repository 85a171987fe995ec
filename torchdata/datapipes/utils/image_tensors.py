"""Decodes, crops and resizes an image in one step, which for a JPEG is much less work than three."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.arguments import at_least
from torchdata.datapipes.utils.decoding import decoding_error
from torchdata.datapipes.utils.images import as_upright_rgb, open_image
from torchdata.datapipes.utils.jpeg import Box, Jpeg
from torchdata.datapipes.utils.streams import whole_content

_CROP_ATTEMPTS = 10


def center_crop(width: int, height: int, *, fraction: float = 0.875, ratio: float = 1) -> Box:
    """A `crop` for validation: `fraction` of the largest central box whose width is `ratio` times its height.

    >>> center_crop(512, 256)
    (144, 16, 368, 240)

    The default is ImageNet's usual resizing to 256 and cropping to 224.
    """
    if not (0 < fraction <= 1 and ratio > 0):
        raise ValueError(f"center_crop needs 0 < `fraction` <= 1 and `ratio` > 0, but got {fraction} and {ratio}.")
    across, down = (max(round(fraction * side), 1) for side in (min(width, height * ratio), min(height, width / ratio)))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def random_resized_crop(
    width: int, height: int, *, scale: Sequence[float] = (0.08, 1), ratio: Sequence[float] = (3 / 4, 4 / 3)
) -> Box:
    """A `crop` for training: a random box, with its share of the area in `scale` and its shape in `ratio`.

    >>> left, top, right, bottom = random_resized_crop(100, 100, scale=(0.25, 0.25), ratio=(1, 1))
    >>> right - left, bottom - top
    (50, 50)

    The boxes are distributed as those of torchvision's `RandomResizedCrop`. They are drawn from torch's global
    generator, which the loader seeds for each worker.
    """
    if not (0 < scale[0] <= scale[1] and scale[0] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"random_resized_crop's `scale` and `ratio` must be positive ranges, not {scale} and {ratio}.")
    for share, shape, x, y in torch.rand(_CROP_ATTEMPTS, 4, dtype=torch.float64, device="cpu").tolist():
        area = width * height * (scale[0] + share * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(x * (width - across + 1)), int(y * (height - down + 1))
            return left, top, left + across, top + down
    return center_crop(width, height, fraction=1, ratio=min(max(width / height, ratio[0]), ratio[1]))


def _checked_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, (tuple, list, numpy.ndarray)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"decode_image's `size` must be a number or (height, width), but got {size!r}.")
    return at_least(1, "decode_image", "size", sides[0]), at_least(1, "decode_image", "size", sides[1])


def _checked_box(crop: Any, width: int, height: int) -> Box:
    box = (0, 0, width, height) if crop is None else crop(width, height) if callable(crop) else crop
    try:
        left, top, right, bottom = (round(float(edge)) for edge in box)
        if left < right and top < bottom:
            return left, top, right, bottom
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"decode_image's `crop` must give a box (left, top, right, bottom) with an area, but got {box!r}.")


def _error(source: Any, data: bytes | None, error: Exception) -> Exception:
    name = getattr(source, "name", None)
    return decoding_error(repr(shown_key(name)) if name else "an image", data, error)


def decode_image(
    data: Any,
    size: int | Sequence[int] | None = None,
    *,
    crop: Sequence[float] | Callable[[int, int], Sequence[float]] | None = None,
) -> torch.Tensor:
    r"""Return an image file as an upright RGB `uint8` tensor, channels first, cropped and then resized.

    >>> decode_image(b"P5 2 1 255 \x00\xff", 224, crop=random_resized_crop).shape
    torch.Size([3, 224, 224])

    The picture is that of `decode_sample(upright_rgb=True)`, resized bilinearly with antialiasing. A JPEG is decoded
    only as far down and as finely as the crop and the size need. A bad image is a ValueError.

    Args:
        data: bytes, or a stream such as a sample's member.
        size: the side of a square, or `(height, width)`. None keeps the size of the crop.
        crop: a box `(left, top, right, bottom)` in the upright picture, or a function from its width and height to a
            box, such as `random_resized_crop` or `center_crop`. What lies outside the picture is black.
    """
    if not (isinstance(data, (bytes, bytearray, memoryview)) or hasattr(data, "read")):
        raise TypeError(f"decode_image needs bytes or a stream, such as sample['.jpg'], but got {type(data).__name__}.")
    sides = None if size is None else _checked_size(size)
    content = None
    try:
        content = whole_content(data) if hasattr(data, "read") else bytes(data)
        picture = Jpeg.parse(content) or as_upright_rgb(open_image(content))
    except ImportError:
        raise
    except Exception as error:
        raise _error(data, content, error) from error
    width, height = picture.size
    left, top, right, bottom = box = _checked_box(crop, width, height)
    is_inside = left >= 0 and top >= 0 and right <= width and bottom <= height
    pixels = picture.pixels(box, sides) if isinstance(picture, Jpeg) and is_inside else None
    if pixels is None:
        try:
            image = as_upright_rgb(open_image(content)) if isinstance(picture, Jpeg) else picture
        except (OSError, ValueError) as error:
            raise _error(data, content, error) from error
        pixels = numpy.asarray(image)[top:bottom, left:right] if is_inside else numpy.asarray(image.crop(box))
    # torch resizes bytes with vector instructions only if they are contiguous, with channels last.
    batch = torch.from_numpy(pixels.copy()).unsqueeze(0).permute(0, 3, 1, 2)
    if sides is not None and sides != pixels.shape[:2]:
        batch = torch.nn.functional.interpolate(batch, sides, mode="bilinear", antialias=True)
    return batch[0]
