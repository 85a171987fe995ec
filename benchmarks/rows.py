"""What is measured, for whom, and what must hold."""

from ctypes.util import find_library
from dataclasses import dataclass, replace

from benchmarks import shards
from benchmarks.job import NODES, OLD, OURS, SPDL, TORCH, WEBDATASET
from benchmarks.places import COLD, HTTP, MOUNT
from benchmarks.shards import Corpus


@dataclass(frozen=True)
class Workload:
    """One run of a function, which may give the figures of several rows."""

    # By name, since the process that starts the others must not import torch.
    function: str
    peers: tuple[str, ...] = ()
    corpus: Corpus | None = None
    arguments: tuple[object, ...] = ()
    place: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    workload: Workload
    figure: str
    at_most: float | None = None
    never_behind: str | None = None

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def lead(self, ours: float, other: float) -> float:
        """How many times better `ours` is."""
        return ours / other if self.more_is_better else other / ours

    def miss(self, figures: dict[str, float]) -> str | None:
        """The requirement that these figures fail, if any."""
        if OURS not in figures:
            return None
        if self.at_most is not None and figures[OURS] > self.at_most:
            return f"`{self.name}` must be at most {self.at_most:g} {self.unit}."
        if self.never_behind in figures and self.lead(figures[OURS], figures[self.never_behind]) < 1:
            return f"`{self.name}` must not be behind {self.never_behind}."
        return None


_READERS = (OLD, WEBDATASET, SPDL)
_tar = Workload("speed:shard_epochs", _READERS, shards.SMALL)
_large = Workload("speed:shard_epochs", _READERS, shards.LARGE)
_long_names = Workload("speed:shard_epochs", _READERS, shards.LONG_NAMES)
_gzip = Workload("speed:shard_epochs", _READERS, shards.GZIPPED)
# For longer, since the contenders are close.
_jpeg = Workload("speed:shard_epochs", _READERS, shards.FEW_PHOTOS, (2.0,))
# spdl decodes through FFmpeg's libraries, which it does not bring.
_decoders = (WEBDATASET, SPDL) if find_library("avfilter") else (WEBDATASET,)
_imagenet = Workload("imagenet:training_epochs", _decoders, shards.FEW_PHOTOS)
# 0.9.0 hangs in its second epoch.
_reset = Workload("speed:short_epochs", (WEBDATASET, SPDL), shards.SMALL)
_late = Workload("speed:first_sample", _READERS, shards.PHOTOS, (False,))
_early = Workload("speed:first_sample", (), shards.PHOTOS, (True,))
_items = Workload("speed:small_items", (OLD, TORCH, NODES))
_tensors = Workload("speed:large_tensors", (OLD, TORCH))
_walk_buffer = Workload("speed:walk_full_buffer", (OLD, TORCH))
_walk_rows = Workload("speed:walk_table", (OLD, TORCH))
_memory = Workload("memory:peak", _READERS, shards.SMALL)
_memory_large = Workload("memory:peak", _READERS, shards.LARGE)
_resume = Workload("resume:resuming", (), shards.PHOTOS)
_indexed = Workload("speed:shard_epochs", (WEBDATASET, SPDL), replace(shards.SMALL, is_indexed=True))
_indexed_cold, _indexed_http = (
    Workload("speed:stored_epochs", (WEBDATASET, SPDL), replace(shards.LARGE, is_indexed=True), place=place)
    for place in (COLD, HTTP)
)


def _stored(place: str, title: str) -> list[Row]:
    return [
        Row(
            place + suffix,
            f"{title}, {size} samples",
            "samples/s",
            Workload("speed:stored_epochs", (WEBDATASET, SPDL), corpus, place=place),
            "slower",
        )
        for suffix, size, corpus in (("", "8 kB", shards.SMALL), ("-large", "200 kB", shards.LARGE))
    ]


ROWS = (
    Row("tar", "Tar shards, 8 kB samples", "samples/s", _tar, "later"),
    Row("tar-first", "Tar shards, first epoch", "samples/s", _tar, "first"),
    Row("long-names", "Long names, first epoch", "samples/s", _long_names, "first"),
    Row("large", "Tar shards, 200 kB samples", "samples/s", _large, "later"),
    Row("gzip", "Gzipped tar shards", "samples/s", _gzip, "later"),
    Row("jpeg", "Decoding JPEGs", "samples/s", _jpeg, "later", never_behind=WEBDATASET),
    Row("imagenet", "ImageNet-style training batches", "samples/s", _imagenet, "later", never_behind=WEBDATASET),
    *_stored(COLD, "Cold disk"),
    *_stored(MOUNT, "Slow mount"),
    *_stored(HTTP, "Distant server"),
    Row("indexed", "`TarSamples`, 8 kB samples", "samples/s", _indexed, "later"),
    Row("indexed-cold", "`TarSamples`, cold disk, 200 kB samples", "samples/s", _indexed_cold, "slower"),
    Row("indexed-http", "`TarSamples`, distant server, 200 kB samples", "samples/s", _indexed_http, "slower"),
    Row("reset", "Epochs of ten samples", "epochs/s", _reset, "later"),
    Row("start", "First sample, decoding after the shuffle", "ms", _late, "ms"),
    Row("start-decoded", "First sample, decoding before it", "ms", _early, "ms"),
    Row("items", "Small dicts, unbatched", "items/s", _items, "later"),
    Row("tensors", "Tensors of 9.6 MB", "batches/s", _tensors, "later"),
    Row("walk-buffer", "Graph with a full shuffle buffer", "walks/s", _walk_buffer, "walks"),
    Row("walk-rows", "Graph that holds a table of dicts", "million dicts/s", _walk_rows, "million rows"),
    Row("memory", "Peak memory, 8 kB samples", "MB", _memory, "MB"),
    Row("memory-large", "Peak memory, 200 kB samples", "MB", _memory_large, "MB"),
    Row("resume-decoded", "Resuming: skipped samples decoded", "%", _resume, "decoded", at_most=10),
    Row("resume-time", "Resuming: share of the time to get there", "%", _resume, "time", at_most=10),
    Row("save", "One `state_dict()`", "µs", _resume, "save"),
    Row("position", "The saved position", "bytes", _resume, "position"),
)
