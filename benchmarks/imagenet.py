"""A whole ImageNet-style job: shuffle, decode, random resized crop to 224, flip, and `uint8` batches of 64."""

import io
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from PIL import Image

from benchmarks.job import BATCH, OURS, WEBDATASET, Figures, Job
from benchmarks.loaders import Recipe, dataloader2, peer_samples, shard_pipe, torch_loader
from benchmarks.shards import Corpus
from benchmarks.speed import rates

_SIDE = 224
_SECONDS = 3.0

Decoded = tuple[int, torch.Tensor]


def _ours(sample: dict[str, Any]) -> Decoded:
    from torchdata.datapipes.utils import decode_image, random_resized_crop

    pixels = decode_image(sample[".jpg"], _SIDE, crop=random_resized_crop)
    return json.loads(sample[".json"].read())["number"], pixels.flip(-1) if random.random() < 0.5 else pixels


def _box(width: int, height: int) -> tuple[int, int, int, int]:
    """The peers' crop, drawn as ours is, but without importing our package."""
    while True:
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down


def _with_pillow(sample: dict[str, Any]) -> Decoded:
    """The calls of Pillow behind webdataset's `decode("pil")` and torchvision's transforms, which need not be there."""
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    image = image.crop(_box(*image.size)).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return json.loads(sample["json"])["number"], torch.from_numpy(numpy.array(image)).permute(2, 0, 1)


def _with_spdl(sample: dict[str, Any]) -> Decoded:
    import spdl.io

    packets = spdl.io.demux_image(sample["jpg"])
    left, top, right, bottom = _box(packets.width, packets.height)
    steps = [f"crop={right - left}:{bottom - top}:{left}:{top}", f"scale={_SIDE}:{_SIDE}:flags=bilinear"]
    steps += ["format=rgb24", *["hflip"] * (random.random() < 0.5)]
    pixels = spdl.io.to_torch(spdl.io.convert_frames(spdl.io.decode_packets(packets, filter_desc=",".join(steps))))
    return json.loads(sample["json"])["number"], pixels.permute(2, 0, 1)


def _peer_batches(job: Job, recipe: Recipe, paths: list[str]) -> Iterator[Any]:
    samples, shuffle = peer_samples(job, recipe, paths)
    items = map(_with_pillow if job.contender == WEBDATASET else _with_spdl, shuffle(samples))
    return map(torch.utils.data.default_collate, iter(lambda: list(itertools.islice(items, BATCH)), []))


def _numbers_in(batches: Iterable[Any]) -> list[int]:
    """The numbers of the samples whose pictures have the right form."""
    form = (3, _SIDE, _SIDE), torch.uint8
    return [n for numbers, images in batches if (images.shape[1:], images.dtype) == form for n in numbers.tolist()]


def training_epochs(job: Job, corpus: Corpus) -> Figures:
    recipe, expected = Recipe(corpus), corpus.numbers(job)
    if job.contender == OURS:
        loader = dataloader2(shard_pipe(job, recipe, _ours).collate())
    else:
        loader = torch_loader(partial(_peer_batches, job, recipe), corpus.paths(job))
    return rates(job, lambda: _numbers_in(loader), lambda numbers: sorted(numbers) == expected, len(expected), _SECONDS)
