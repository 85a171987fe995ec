"""Measures the memory that a loader adds, over all its processes."""

from contextlib import suppress

import psutil

from benchmarks.job import BATCH, Figures, Job
from benchmarks.loaders import Recipe, shard_loader
from benchmarks.shards import Corpus
from benchmarks.speed import check, numbers_in

_LOOKS_PER_EPOCH = 12


def bytes_in_use() -> int:
    me, total = psutil.Process(), 0
    # With the process that this one was forked from, so that the shares of each page add up to one.
    for process in (psutil.Process(me.ppid()), me, *me.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_full_info()
            total += getattr(usage, "pss", usage.uss)
    return total


def peak(job: Job, corpus: Corpus) -> Figures:
    expected = corpus.numbers(job)
    count, checksum = len(expected), sum(expected)
    del expected
    stride = max(count // BATCH // _LOOKS_PER_EPOCH, 1)
    before = highest = bytes_in_use()
    for index, batch in enumerate(shard_loader(job, Recipe(corpus))):
        count, checksum = count - len(batch), checksum - sum(numbers_in([batch]))
        if index % stride == 0:
            highest = max(highest, bytes_in_use())
    check(count == checksum == 0, job)
    return {"MB": (highest - before) / 1e6}
