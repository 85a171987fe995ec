"""Measures epochs, first samples and graph walks. A figure counts only if the right items came."""

import importlib
import os
import statistics
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch
from torch.utils.data.datapipes.iter import IterableWrapper

from benchmarks.job import OLD, TORCH, WORKERS, Figures, Job
from benchmarks.loaders import Recipe, map_loader, shard_loader
from benchmarks.places import HTTP, evict
from benchmarks.shards import Corpus

_SECONDS = 0.6
# Until the process is killed: 0.9.0's workers crash when it is stopped with a full buffer.
_left_running: list[Any] = []


def check(is_right: bool, job: Job) -> None:
    if not is_right:
        raise RuntimeError(f"{job.contender} gave the wrong items, so its figure means nothing.")


def _seconds_each(job: Job, action: Callable[[], Any], is_right: Callable[[Any], bool], seconds: float) -> float:
    """The median time of `action`, which is repeated for about `seconds`."""
    times: list[float] = []
    until = perf_counter() + (0 if job.quick else seconds)
    while not times or perf_counter() < until:
        start = perf_counter()
        result = action()
        times.append(perf_counter() - start)
        check(is_right(result), job)
    return statistics.median(times)


def rates(
    job: Job, epoch: Callable[[], Any], is_right: Callable[[Any], bool], units: int, seconds: float = _SECONDS
) -> Figures:
    first = _seconds_each(job, epoch, is_right, 0)
    return {"first": units / first, "later": units / _seconds_each(job, epoch, is_right, seconds)}


def numbers_in(batches: Iterable[Any]) -> list[int]:
    return [number for batch in batches for number, _ in batch]


def shard_epochs(job: Job, corpus: Corpus, seconds: float = _SECONDS) -> Figures:
    loader, expected = shard_loader(job, Recipe(corpus)), corpus.numbers(job)
    return rates(job, lambda: numbers_in(loader), lambda numbers: sorted(numbers) == expected, len(expected), seconds)


def stored_epochs(job: Job, corpus: Corpus) -> Figures:
    """The slower of two epochs that find nothing in the page cache."""
    loader, expected, times = shard_loader(job, Recipe(corpus)), corpus.numbers(job), []
    for _ in range(2):
        if job.place != HTTP:
            evict(corpus.paths(job))
        times.append(_seconds_each(job, lambda: numbers_in(loader), lambda numbers: sorted(numbers) == expected, 0))
    return {"slower": len(expected) / max(times)}


def short_epochs(job: Job, corpus: Corpus) -> Figures:
    loader = shard_loader(job, Recipe(corpus, buffer=50, head=5))
    return rates(job, lambda: list(loader), lambda samples: len(samples) == 5 * WORKERS, 1)


def first_sample(job: Job, corpus: Corpus, decode_first: bool) -> Figures:
    loader = shard_loader(job, Recipe(corpus, buffer=5000, decode_first=decode_first, head=1))
    start = perf_counter()
    _left_running.append(running := iter(loader))
    _, pixels = next(running)
    seconds = perf_counter() - start
    check(pixels.shape == (32, 32, 3), job)
    return {"ms": seconds * 1e3}


def _record(number: int) -> dict[str, Any]:
    return {"number": number, "caption": "two dogs asleep on a wooden porch", "label": number % 7}


def small_items(job: Job) -> Figures:
    # The slow ones get fewer, or they would take most of the run.
    count = job.amount({OLD: 1000, TORCH: 4000}.get(job.contender, 40_000))
    loader, expected = map_loader(job, _record, count), list(range(count))
    return rates(job, lambda: [item["number"] for item in loader], expected.__eq__, count)


def _images(number: int) -> torch.Tensor:
    return torch.full((64, 3, 224, 224), number % 256, dtype=torch.uint8)


def large_tensors(job: Job) -> Figures:
    count = job.amount(60)
    loader, expected = map_loader(job, _images, count), [number % 256 for number in range(count)]
    # Reading from each page makes the consumer pay for mapping it.
    return rates(job, lambda: [int(batch.flatten()[::4096].min()) for batch in loader], expected.__eq__, count)


def _walks_per_second(job: Job, pipe: Any, stages: int) -> float:
    module = "torch.utils.data.graph" if job.contender == TORCH else "torchdata.dataloader2.graph"
    walk = importlib.import_module(module).traverse_dps
    return 1 / _seconds_each(job, lambda: walk(pipe), lambda graph: _count(graph) == stages, _SECONDS)


def _count(graph: dict[int, Any]) -> int:
    return sum(1 + _count(inputs) for _, inputs in graph.values())


def _sample(number: int) -> dict[str, Any]:
    return {"__key__": str(number), ".jpg": os.urandom(8000)}


def walk_full_buffer(job: Job) -> Figures:
    held = job.amount(10_000)
    pipe = IterableWrapper(range(2 * held)).map(_sample).shuffle(buffer_size=held)
    for _ in range(7):
        pipe = pipe.map(dict)
    # The buffer stays full for as long as the iterator lives.
    running = iter(pipe)
    next(running)
    return {"walks": _walks_per_second(job, pipe, 10)}


def walk_table(job: Job) -> Figures:
    rows = job.amount(200_000)
    pipe = IterableWrapper([_record(number) for number in range(rows)]).shuffle()
    return {"million rows": rows / 1e6 * _walks_per_second(job, pipe, 2)}
