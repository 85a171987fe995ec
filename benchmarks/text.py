"""Tokens a second from Parquet and JSON Lines, beside Hugging Face `datasets` in streaming mode.

Both loaders shuffle through a buffer of the same size, take each byte as a token, pack rows with `input_ids`,
`position_ids` and `labels`, and send batches from two workers. The files are in the page cache.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.job import DATASETS, OURS, WORKERS, Figures, Job
from benchmarks.memory import bytes_in_use
from benchmarks.rows import Workload
from benchmarks.runner import measure
from benchmarks.speed import check

FORMATS = {"parquet": "Parquet", "jsonl": "JSON Lines"}
_FILES, _DOCUMENTS_PER_FILE, _ROW_GROUP = 20, 2000, 1000
_LENGTH, _BATCH, _BUFFER = 2048, 8, 10_000
# Memory is measured on so many copies of the data. The smaller number already fills the workers' buffers.
_COPIES, _LOOKS = (4, 40), 24
# These imports take seconds, so they are made once for all measurements.
_PRELOAD = ("datasets", "torchdata.dataloader2", "benchmarks.speed")


def write(job: Job) -> int:
    """Write documents of about 1.3 kB, with links that make more copies. Return the tokens in one copy."""
    rng, tokens = np.random.default_rng(0), 0
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, rng.integers(1, 10))) for _ in range(5000)], dtype=object)
    for file in range(_FILES):
        sizes = rng.lognormal(4.9, 1, job.size(_DOCUMENTS_PER_FILE)).astype(int) + 1
        rows = [{"text": " ".join(words[rng.integers(len(words), size=size)]) + ".\n"} for size in sizes]
        tokens += sum(len(row["text"]) for row in rows)
        pq.write_table(pa.Table.from_pylist(rows), job.folder / f"0-{file}.parquet", row_group_size=_ROW_GROUP)
        (job.folder / f"0-{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for suffix in FORMATS:
            for copy in range(1, max(_COPIES)):
                os.link(job.folder / f"0-{file}.{suffix}", job.folder / f"{copy}-{file}.{suffix}")
    return tokens


def _tokens(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def tokenize(row: dict[str, str]) -> np.ndarray:
    return _tokens(row["text"])


def pack(texts: list[str]) -> dict[str, np.ndarray]:
    """The rows that `pack_sequences` makes of these documents, computed all at once, for `datasets`."""
    documents = list(map(_tokens, texts))
    ends = np.cumsum(list(map(len, documents)))
    input_ids = np.zeros(-(-ends[-1] // _LENGTH) * _LENGTH, np.int64)
    np.concatenate(documents, out=input_ids[: ends[-1]])
    borders = np.union1d(ends, np.arange(0, len(input_ids) + 1, _LENGTH))
    position_ids = np.arange(len(input_ids)) - np.repeat(borders[:-1], np.diff(borders))
    labels = input_ids.copy()
    labels[borders[:-1]] = labels[ends[-1] :] = -100
    columns = {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}
    return {name: values.reshape(-1, _LENGTH) for name, values in columns.items()}


def _loader(job: Job, suffix: str) -> Iterable[dict[str, Any]]:
    files = [str(job.folder / f"{copy}-{file}.{suffix}") for copy in range(job.scale) for file in range(_FILES)]
    if job.contender == OURS:
        from torchdata.dataloader2 import DataLoader2
        from torchdata.datapipes.iter import JsonlSamples, ParquetSamples

        source = ParquetSamples if suffix == "parquet" else JsonlSamples
        documents = source(files, shuffle=True, buffer_size=job.size(_BUFFER)).map(tokenize)
        return DataLoader2(documents.pack_sequences(_LENGTH).batch(_BATCH).collate(), num_workers=WORKERS)
    import datasets

    data = datasets.load_dataset(suffix.replace("jsonl", "json"), data_files=files, split="train", streaming=True)
    data = data.shuffle(seed=0, buffer_size=job.size(_BUFFER))
    check(data.num_shards >= WORKERS, job)
    data = data.map(pack, batched=True, input_columns="text", remove_columns="text")
    return torch.utils.data.DataLoader(data, batch_size=_BATCH, num_workers=WORKERS)


def epoch(job: Job, suffix: str, tokens: int, looks: bool) -> Figures:
    """Run one epoch. Looking at the memory takes time, so the speed counts only without `looks`."""
    expected, seen = tokens * job.scale, 0
    stride = expected if job.quick else expected // (_LENGTH * _BATCH * _LOOKS)
    with tempfile.TemporaryDirectory(dir=job.folder) as cache:
        # So that each run counts its JSON Lines files anew.
        os.environ["XDG_CACHE_HOME"] = cache
        before = highest = bytes_in_use()
        start = perf_counter()
        loader = _loader(job, suffix)
        opened = perf_counter()
        for index, batch in enumerate(loader):
            seen += int(np.count_nonzero(batch["input_ids"].numpy()))
            if looks and index % stride == 0:
                highest = max(highest, bytes_in_use())
        seconds = perf_counter() - opened
    check(seen == expected, job)
    return {"speed": seen / seconds / 1e6, "open": opened - start, "MB": (highest - before) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text", description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="how many timings to take the median of")
    parser.add_argument("--quick", action="store_true", help="use tiny data, whose figures mean nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HOME=folder, HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        jobs = [Job(contender, Path(folder), quick=arguments.quick) for contender in (OURS, DATASETS)]
        tokens = write(jobs[0])
        print(f"{tokens / 1e6:.0f} million tokens, {WORKERS} workers.\n")
        peak_titles = " | ".join(f"Peak MB on {copies} times the data" for copies in _COPIES)
        print(f"| Format | Loader | Million tokens/s | Lead | Seconds to open | {peak_titles} |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for suffix, title in FORMATS.items():
            timed, watched = (Workload("text:epoch", arguments=(suffix, tokens, looks)) for looks in (False, True))
            turns = [[measure(timed, job, preload=_PRELOAD) for job in jobs] for _ in range(arguments.repeats)]
            speeds = [statistics.median(run["speed"] for run in runs) for runs in zip(*turns, strict=True)]
            for job, speed, last in zip(jobs, speeds, turns[-1], strict=True):
                peaks = [
                    f"{measure(watched, replace(job, scale=copies), preload=_PRELOAD)['MB']:.0f}"
                    if job.contender == OURS
                    else ""
                    for copies in _COPIES
                ]
                figures = [f"{speed:.3g}", f"{speed / speeds[1]:.2f}", f"{last['open']:.2f}", *peaks]
                print(f"| {title} | {job.contender} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
