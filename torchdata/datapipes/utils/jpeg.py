"""Decodes no more of a JPEG than a crop needs: only down to its last row, and at the lowest scale that will do."""

import struct
from typing import Any, NamedTuple

import numpy

from torchdata.datapipes._optional import require
from torchdata.datapipes.utils.images import open_image, orientation_of, pillow

# Left, top, right and bottom, as in Pillow.
Box = tuple[int, int, int, int]

# The markers of a baseline, an extended and a progressive frame; of EXIF and XMP data; and of the first pixel data.
_FRAMES, _METADATA, _SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xDA
_START, _END = b"\xff\xd8", b"\xff\xd9"


class Jpeg(NamedTuple):
    """An ordinary grey or colour JPEG, with its height and width as stored, and the offset at which they stand."""

    data: bytes
    height: int
    width: int
    offset: int
    orientation: int

    @classmethod
    def parse(cls, data: bytes) -> "Jpeg | None":
        """None for any other file, and for a cut one. Pillow then decodes it or says what is wrong with it."""
        at, offset, has_metadata = len(_START), 0, False
        while data.startswith(_START) and at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != _SCAN:
            offset = at + 5 if data[at + 1] in _FRAMES else offset
            has_metadata |= data[at + 1] == _METADATA
            at += 2 + (data[at + 2] << 8 | data[at + 3])
        # simplejpeg fills a cut file up with grey, unless it is told to refuse harmless oddities too.
        if not offset or data[at : at + 2] != bytes([0xFF, _SCAN]) or data.rfind(_END, at) < 0:
            return None
        bits, height, width, channels = struct.unpack_from(">BHHB", data, offset - 1)
        if bits != 8 or channels not in (1, 3) or not height * width:
            return None
        # Pillow finds the orientation and refuses too many pixels. Other files are spared its slow parsing.
        needs_pillow = has_metadata or height * width > (pillow().MAX_IMAGE_PIXELS or 1 << 32)
        return cls(data, height, width, offset, orientation_of(open_image(data, load=False)) if needs_pillow else 1)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright picture."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def pixels(self, box: Box, size: tuple[int, int] | None) -> Any:
        """An RGB array of `box`, in full or already at the height and width `size`. None if decoding fails."""
        # The picture is stored mirrored along some axes, and with the axes swapped, as its orientation says.
        flips_x, flips_y = self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)
        left, top, right, bottom = box
        if self.orientation > 4:
            left, top, right, bottom, size = top, left, bottom, right, size and (size[1], size[0])
        left, right = (self.width - right, self.width - left) if flips_x else (left, right)
        top, bottom = (self.height - bottom, self.height - top) if flips_y else (top, bottom)

        room = 0 if size is None else min((bottom - top) / size[0], (right - left) / size[1])
        step = 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1
        # The colours of the box's last row are interpolated from the rows below it.
        if (pixels := self._first_rows(min(bottom + 2 * step, self.height), step)) is None:
            return None
        pixels = pixels[top // step : -(-bottom // step), left // step : -(-right // step)]
        if step > 1 and size is not None:
            # The box's edges now lie within pixels. Pillow's resize takes such a box, and torch's does not.
            x, y = left % step / step, top % step / step
            exact = x, y, x + (right - left) / step, y + (bottom - top) / step
            pixels = numpy.asarray(pillow().fromarray(pixels).resize(size[::-1], pillow().BILINEAR, exact))
        pixels = pixels[:: -1 if flips_y else 1, :: -1 if flips_x else 1]
        return pixels.swapaxes(0, 1) if self.orientation > 4 else pixels

    def _first_rows(self, rows: int, step: int) -> Any:
        """The top `rows` of the picture as stored, at a scale of 1 / `step`."""
        simplejpeg = require("simplejpeg", extra="images", needed_by="decode_image")
        # With a lower height in the header, the decoder skips the rest of the data.
        struct.pack_into(">H", data := bytearray(self.data), self.offset, rows)
        shape = -(-rows // step), -(-self.width // step)
        scale = {"min_height": shape[0], "min_width": shape[1]} if step > 1 else {}
        try:
            pixels = simplejpeg.decode_jpeg(data, strict=False, **scale)
        except ValueError:
            return None
        return pixels if pixels.shape[:2] == shape else None
