import io
import random
import struct

import numpy
import pytest
import torch
from PIL import Image

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import center_crop, decode_image, decode_sample, random_resized_crop

simplejpeg = pytest.importorskip("simplejpeg")
BLOTS = Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=numpy.uint8))
PHOTO = BLOTS.resize((403, 301), Image.BICUBIC)


def picture(format="JPEG", mode="RGB", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[274] = orientation
    PHOTO.convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def upright(data):
    return decode_sample({".jpg": data}, upright_rgb=True)[".jpg"]


def difference(tensor, image):
    assert tensor.dtype == torch.uint8 and tensor.shape == (3, image.height, image.width)
    return numpy.abs(tensor.permute(1, 2, 0).numpy().astype(int) - numpy.asarray(image)).mean()


@pytest.mark.parametrize(
    "options",
    [
        *[{"subsampling": subsampling} for subsampling in range(3)],
        *[{"mode": mode} for mode in ("L", "CMYK")],
        *[{"orientation": orientation} for orientation in range(1, 10)],
        {"progressive": True},
        {"progressive": True, "restart_marker_blocks": 3},
        {"restart_marker_rows": 1},
        {"keep_rgb": True},
        {"format": "MPO", "save_all": True, "append_images": [BLOTS]},
        {"format": "PNG", "mode": "LA", "orientation": 6},
        {"format": "GIF", "mode": "P", "transparency": 0},
        {"format": "WEBP"},
    ],
    ids=lambda options: "-".join(f"{name}={value!s:.5}" for name, value in options.items()),
)
def test_the_picture_is_that_of_decode_sample(options):
    data, rng = picture(**options), random.Random(0)
    image = upright(data)
    assert difference(decode_image(data + b"trailing bytes"), image) == 0
    for _ in range(6):
        left, top = rng.randrange(100), rng.randrange(100)
        box = left, top, rng.randrange(left + 60, 301), rng.randrange(top + 60, 301)
        assert difference(decode_image(data, crop=box), image.crop(box)) == 0
        assert difference(decode_image(data, (150, 120), crop=box), image.crop(box).resize((120, 150), 2)) < 0.5
    for side in 100, 48, 20:
        box = 3, 5, *image.size
        assert difference(decode_image(data, side, crop=box), image.crop(box).resize((side, side), 2)) < 4
    for box in (-5, 10.4, 500, 20.6), (7, 7, 8, 8):
        assert difference(decode_image(data, crop=box), image.crop(box)) == 0


def test_a_jpeg_is_decoded_only_as_far_and_as_finely_as_needed(monkeypatch):
    decoded, decode = [], simplejpeg.decode_jpeg

    def record(*arguments, **options):
        decoded.append(decode(*arguments, **options))
        return decoded[-1]

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record)
    for size in 100, 32, 16, 8:
        decode_image(picture(), size, crop=(0, 0, 100, 100))
    assert [pixels.shape[:2] for pixels in decoded] == [(102, 403), (52, 202), (27, 101), (15, 51)]


def oversized():
    return picture().replace(struct.pack(">HH", 301, 403), struct.pack(">HH", 60_000, 60_000))


@pytest.mark.parametrize(
    "make",
    [
        lambda: picture()[:-900],
        lambda: picture()[:100],
        lambda: picture(progressive=True)[:-900],
        lambda: picture(comment=b"\xff\xd9")[:-900],
        lambda: picture().replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"),
        lambda: picture("PNG")[:-900],
        oversized,
        bytes,
        lambda: b"<html><body>Not found",
    ],
)
def test_a_bad_image_is_the_same_error_even_if_the_crop_is_sound(make):
    with pytest.raises(ValueError) as expected:
        upright(make())
    member = io.BytesIO(make())
    member.name = "shard.tar/7.jpg"
    with pytest.raises(ValueError) as caught:
        decode_image(member, 8, crop=(0, 0, 8, 8))
    assert str(caught.value) == str(expected.value).replace("'.jpg' of sample None", "'shard.tar/7.jpg'")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"data": "a.jpg"}, "bytes or a stream"),
        ({"size": 0}, "`size`"),
        ({"size": (1, 2, 3)}, "`size`"),
        ({"crop": (5, 0, 5, 9)}, "`crop`"),
        ({"crop": "center"}, "`crop`"),
        ({"crop": lambda width, height: None}, "`crop`"),
    ],
)
def test_misuse_is_explained(arguments, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        decode_image(**{"data": picture(), **arguments})


def test_a_crop_function_gets_the_upright_size_once():
    sizes = []
    decode_image(picture(mode="CMYK", orientation=6), crop=lambda *size: sizes.append(size) or center_crop(*size))
    decode_image(picture(orientation=6), crop=lambda *size: sizes.append(size) or center_crop(*size))
    assert sizes == [(301, 403)] * 2


def test_random_crops_fill_their_ranges_and_stay_inside():
    torch.manual_seed(0)
    left, top, right, bottom = numpy.array([random_resized_crop(400, 400) for _ in range(2000)]).T
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 400, 400)
    area, shape = (right - left) * (bottom - top) / 400**2, numpy.log((right - left) / (bottom - top))
    assert area.min() == pytest.approx(0.08, abs=0.01) and area.max() > 0.95
    assert abs(shape).max() == pytest.approx(numpy.log(4 / 3), abs=0.02) and abs(shape.mean()) < 0.02
    assert (left + right).mean() == pytest.approx(400, rel=0.03)
    assert random_resized_crop(1000, 3) == (498, 0, 502, 3)
    assert random_resized_crop(1, 1) == center_crop(1, 1) == (0, 0, 1, 1)


def crop_of(side):
    return random_resized_crop(side, side)


def test_crops_follow_the_loaders_seed_and_differ_between_workers_and_epochs():
    def run():
        pipe = IterableWrapper([10_000] * 6).sharding_filter().map(crop_of)
        with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as loader:
            loader.seed(0)
            return [*loader, *loader]

    boxes = run()
    assert len(set(boxes)) == 12 and boxes == run()
