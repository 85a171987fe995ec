"""Measures saving a position at 90% of an epoch of JPEGs, and going on from it."""

import itertools
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.job import BATCH, Figures, Job
from benchmarks.loaders import Decoded, Recipe, dataloader2, our_jpeg_decoder, shard_pipe
from benchmarks.shards import Corpus
from benchmarks.speed import check, numbers_in


def _tallied(tally: Path, decode: Callable[[Any], Decoded], sample: Any) -> Decoded:
    # A file, because every worker can add to it.
    with tally.open("ab", buffering=0) as file:
        file.write(b".")
    return decode(sample)


def resuming(job: Job, corpus: Corpus) -> Figures:
    tally = job.folder / "decoded"
    pipe = shard_pipe(job, Recipe(corpus), partial(_tallied, tally, our_jpeg_decoder()))
    batches = max(len(corpus.numbers(job)) * 9 // 10 // BATCH, 1)

    with dataloader2(pipe) as loader:
        loader.seed(0)
        start = perf_counter()
        running = iter(loader)
        skipped = numbers_in(itertools.islice(running, batches))
        to_get_there = perf_counter() - start
        state = loader.state_dict()
        to_save = statistics.median(timeit.repeat(loader.state_dict, number=1, repeat=101))
        rest = numbers_in(running)

    tally.write_bytes(b"")
    start = perf_counter()
    with dataloader2(pipe) as loader:
        loader.load_state_dict(state, fast_forward=True)
        running = iter(loader)
        resumed = numbers_in(itertools.islice(running, 1))
        to_resume = perf_counter() - start
        resumed += numbers_in(running)

    check(bool(rest) and resumed == rest and sorted(skipped + rest) == corpus.numbers(job), job)
    return {
        "decoded": 100 * (tally.stat().st_size - len(rest)) / len(skipped),
        "time": 100 * to_resume / to_get_there,
        "save": to_save * 1e6,
        "position": len(state["rank_0"]["position"]),
    }
