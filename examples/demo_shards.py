"""Writes a small WebDataset of JPEGs for the examples: noisy pictures whose colour gives their class."""

import io
import tarfile
from pathlib import Path

import numpy
from PIL import Image

COLOURS = [(200, 60, 60), (60, 200, 60), (60, 60, 200)]


def write_shards(folder: Path, shards: int, samples: int) -> list[str]:
    """Write `shards` tar files of `samples` samples each, and return their paths."""
    rng = numpy.random.default_rng(0)
    paths = [folder / f"demo-{shard:03}.tar" for shard in range(shards)]
    for path in paths:
        with tarfile.open(path, "w") as tar:
            for index in range(samples):
                label = int(rng.integers(len(COLOURS)))
                pixels = rng.normal(COLOURS[label], 40, (64, 64, 3)).clip(0, 255).astype(numpy.uint8)
                jpeg = io.BytesIO()
                Image.fromarray(pixels).save(jpeg, "JPEG")
                for extension, data in ("jpg", jpeg.getvalue()), ("cls", b"%d" % label):
                    member = tarfile.TarInfo(f"{index:05}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return list(map(str, paths))
