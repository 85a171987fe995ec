"""Each contender's way to do the same work.

Libraries are imported inside the functions: a process must load only its own contender's, and load it before the
clock starts.
"""

import gzip
import io
import itertools
import json
import random
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
from PIL import Image, JpegImagePlugin  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.job import BATCH, NODES, OLD, OURS, SPDL, TORCH, WEBDATASET, WORKERS, Job
from benchmarks.places import HTTP
from benchmarks.shards import Corpus

# A sample's number, and its length in bytes or a crop of its pixels.
Decoded = tuple[int, Any]


@dataclass(frozen=True)
class Recipe:
    """Split the shards between the workers, shuffle, decode and batch."""

    corpus: Corpus
    buffer: int = 1000
    decode_first: bool = False
    # If set, each worker gives this many samples and no batches.
    head: int | None = None


def _crop(image: Image.Image) -> numpy.ndarray:
    return numpy.asarray(image.crop((0, 0, 32, 32)))


def _unchanged(item: Any) -> Any:
    return item


def _in_memory(stream: Any) -> io.BytesIO:
    return io.BytesIO(stream.read())


def _read_streams(sample: dict[str, Any]) -> Decoded:
    return json.loads(sample[".json"].read())["number"], len(sample[".jpg"].read())


def _read_bytes(sample: dict[str, Any]) -> Decoded:
    return json.loads(sample["json"])["number"], len(sample["jpg"])


def _decode_streams(sample: dict[str, Any]) -> Decoded:
    return _decode_bytes({"jpg": sample[".jpg"].read(), "json": sample[".json"].read()})


def _decode_bytes(sample: dict[str, Any]) -> Decoded:
    return json.loads(sample["json"])["number"], _crop(Image.open(io.BytesIO(sample["jpg"])))


def _decode_with(decoder: Callable[[Any], Any], image: str, label: str, sample: dict[str, Any]) -> Decoded:
    decoded = decoder(sample)
    return decoded[label]["number"], _crop(decoded[image])


def our_jpeg_decoder() -> Callable[[Any], Decoded]:
    from torchdata.datapipes.utils import decode_sample

    return partial(_decode_with, decode_sample, ".jpg", ".json")


def dataloader2(pipe: Any) -> Any:
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService

    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(WORKERS))


def shard_pipe(job: Job, recipe: Recipe, decode: Callable[[Any], Decoded]) -> Any:
    from torchdata.datapipes.iter import IterableWrapper

    if recipe.corpus.is_indexed:
        from torchdata.datapipes.iter import TarSamples

        return TarSamples(recipe.corpus.paths(job), shuffle=True).map(decode).batch(BATCH)
    pipe = IterableWrapper(recipe.corpus.paths(job)).sharding_filter()
    pipe = (pipe.read_from_http() if job.place == HTTP else pipe.open_files("b")).load_from_tar()
    if job.contender == OLD and recipe.corpus.is_gzipped:
        # It would unpack the shard from its start for each member that is read after the next one has been listed.
        pipe = pipe.map(_in_memory, input_col=1)
    pipe = pipe.webdataset()
    if recipe.decode_first:
        pipe = pipe.map(decode).shuffle(buffer_size=job.size(recipe.buffer))
    else:
        pipe = pipe.shuffle(buffer_size=job.size(recipe.buffer)).map(decode)
    return pipe.header(recipe.head) if recipe.head else pipe.batch(BATCH)


class _PerWorker(IterableDataset[Any]):
    def __init__(self, items: Callable[[Any], Iterable[Any]], inputs: Any) -> None:
        self.items, self.inputs = items, inputs

    def __iter__(self) -> Iterator[Any]:
        worker: Any = get_worker_info()
        return iter(self.items(self.inputs[worker.id :: WORKERS]))


def torch_loader(items: Callable[[Any], Iterable[Any]], inputs: Any) -> Iterable[Any]:
    """torch's DataLoader, with lasting workers and as much read-ahead as DataLoader2 has in each."""
    options: dict[str, Any] = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 10}
    return DataLoader(_PerWorker(items, inputs), batch_size=None, collate_fn=_unchanged, **options)


def _webdataset_samples(paths: list[str]) -> Iterator[Any]:
    import webdataset

    return iter(webdataset.DataPipeline(webdataset.SimpleShardList(paths), webdataset.tarfile_to_samples()))


def _opened(path: str) -> Any:
    if path.startswith("http://"):
        return io.BufferedReader(urllib.request.urlopen(path), 1 << 20)
    return gzip.open(path) if path.endswith(".gz") else open(path, "rb")


def _spdl_samples(paths: list[str]) -> Iterator[dict[str, Any]]:
    from spdl.io import iter_tarfile

    for path in paths:
        with _opened(path) as file:
            key = None
            sample: dict[str, Any] = {}
            for name, data in iter_tarfile(file):
                stem, _, extension = name.partition(".")
                if stem != key:
                    if sample:
                        yield sample
                    key, sample = stem, {}
                sample[extension] = data
            yield sample


def _shuffle(items: Iterable[Any], size: int) -> Iterator[Any]:
    """For spdl, which has no shuffle buffer."""
    items = iter(items)
    held = list(itertools.islice(items, size))
    for item in items:
        slot = random.randrange(size)
        yield held[slot]
        held[slot] = item
    yield from random.sample(held, len(held))


def peer_samples(job: Job, recipe: Recipe, paths: list[str]) -> tuple[Iterator[Any], Callable[[Any], Iterator[Any]]]:
    """A peer's samples in these shards, and its shuffle."""
    buffer = job.size(recipe.buffer)
    if job.contender != WEBDATASET:
        return _spdl_samples(paths), partial(_shuffle, size=buffer)
    import webdataset

    return _webdataset_samples(paths), webdataset.shuffle(buffer, initial=buffer)


def _peer_items(job: Job, recipe: Recipe, paths: list[str]) -> Iterator[Any]:
    samples, shuffle = peer_samples(job, recipe, paths)
    decode = _decode_bytes if recipe.corpus.is_jpeg else _read_bytes
    if job.contender == WEBDATASET and recipe.corpus.is_jpeg:
        import webdataset

        decode = partial(_decode_with, webdataset.Decoder([webdataset.imagehandler("pil")]), "jpg", "json")
    items = shuffle(map(decode, samples)) if recipe.decode_first else map(decode, shuffle(samples))
    if recipe.head:
        return itertools.islice(items, recipe.head)
    return iter(lambda: list(itertools.islice(items, BATCH)), [])


def shard_loader(job: Job, recipe: Recipe) -> Iterable[Any]:
    if job.contender in (WEBDATASET, SPDL):
        return torch_loader(partial(_peer_items, job, recipe), recipe.corpus.paths(job))
    if not recipe.corpus.is_jpeg:
        return dataloader2(shard_pipe(job, recipe, _read_streams))
    return dataloader2(shard_pipe(job, recipe, our_jpeg_decoder() if job.contender == OURS else _decode_streams))


def map_loader(job: Job, make: Callable[[int], Any], count: int) -> Iterable[Any]:
    """`make(0)`, `make(1)` and so on, made in the workers and handed over one by one."""
    if job.contender == TORCH:
        return torch_loader(partial(map, make), range(count))
    if job.contender == NODES:
        import torchdata.nodes as nodes

        source = nodes.IterableWrapper(range(count))
        return nodes.Loader(nodes.ParallelMapper(source, make, WORKERS, method="process", prebatch=BATCH))
    from torchdata.datapipes.iter import IterableWrapper

    return dataloader2(IterableWrapper(range(count)).sharding_filter().map(make))
