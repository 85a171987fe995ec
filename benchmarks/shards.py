"""The generated WebDataset shards. Each sample is a `.jpg` and a `.json` that holds its number in the shard."""

import io
import itertools
import os
import random
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.job import Job

SHARDS = 8
# `load_from_tar` does not index a shard that has only just been written.
_LONG_AGO = 1_700_000_000


def _small_blobs(rng: random.Random) -> Iterator[bytes]:
    while True:
        yield rng.randbytes(rng.randrange(4_000, 12_000))


def _large_blobs(rng: random.Random) -> Iterator[bytes]:
    while True:
        yield rng.randbytes(200_000)


@cache
def _photo(seed: int) -> bytes:
    """Noise at several scales, which costs about as many bytes as a photograph."""
    from PIL import Image

    rng, size = random.Random(seed), (500, 375)
    image = Image.new("RGB", size)
    for width, weight in ((6, 1.0), (40, 0.3), (250, 0.15)):
        layer = Image.frombytes("RGB", (width, width), rng.randbytes(3 * width * width))
        image = Image.blend(image, layer.resize(size, Image.Resampling.BICUBIC), weight)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _photos(rng: random.Random) -> Iterator[bytes]:
    while True:
        yield _photo(rng.randrange(32))


@dataclass(frozen=True)
class Corpus:
    name: str
    per_shard: int
    contents: Callable[[random.Random], Iterator[bytes]]
    is_gzipped: bool = False
    has_long_names: bool = False
    # Whether we read it through `TarSamples`.
    is_indexed: bool = False

    @property
    def is_jpeg(self) -> bool:
        return self.contents is _photos

    def paths(self, job: Job) -> list[str]:
        suffix = ".tar.gz" if self.is_gzipped else ".tar"
        return [f"{job.root or job.folder}/{self.name}-{number:04}{suffix}" for number in range(SHARDS * job.scale)]

    def numbers(self, job: Job) -> list[int]:
        """The numbers of one epoch's samples, sorted."""
        return sorted([*range(job.size(self.per_shard))] * SHARDS * job.scale)

    def write(self, job: Job) -> None:
        paths = self.paths(job)
        for number, path in enumerate(map(Path, paths)):
            if path.exists():
                continue
            if number < SHARDS:
                self._write_shard(path, number, job.size(self.per_shard))
            else:
                # To a reader this is one more shard, and it takes no room.
                os.link(paths[number % SHARDS], path)
        if self.is_indexed and not (job.folder / ".torchdata-index" / f"{Path(paths[-1]).name}.idx").exists():
            command = [sys.executable, "-m", "torchdata.datapipes", "index", *paths]
            subprocess.run(command, check=True, capture_output=True)

    def _write_shard(self, path: Path, shard: int, samples: int) -> None:
        # GNU tar's format, in which a name of over 100 bytes takes a header of its own.
        form, folder = (tarfile.GNU_FORMAT, "images/train/" * 9) if self.has_long_names else (tarfile.PAX_FORMAT, "")
        options: dict[str, Any] = {"mode": "w:gz", "compresslevel": 1} if self.is_gzipped else {"mode": "w"}
        with tarfile.open(path, format=form, **options) as tar:
            for number, content in enumerate(itertools.islice(self.contents(random.Random(shard)), samples)):
                for extension, data in (("jpg", content), ("json", b'{"number": %d}' % number)):
                    member = tarfile.TarInfo(f"{folder}{shard}-{number:06}.{extension}")
                    # With a fraction of a second each member has a PAX header, as from webdataset's writer.
                    member.size, member.mtime = len(data), _LONG_AGO + 0.25
                    tar.addfile(member, io.BytesIO(data))
        os.utime(path, (_LONG_AGO, _LONG_AGO))


SMALL = Corpus("small", 3000, _small_blobs)
LONG_NAMES = Corpus("long-names", 3000, _small_blobs, has_long_names=True)
LARGE = Corpus("large", 400, _large_blobs)
GZIPPED = Corpus("gzipped", 600, _small_blobs, is_gzipped=True)
FEW_PHOTOS = Corpus("few-photos", 150, _photos)
PHOTOS = Corpus("photos", 1300, _photos)
