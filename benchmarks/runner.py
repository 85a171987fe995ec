"""Runs each measurement in a process of its own, and takes turns between the contenders."""

import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from benchmarks.job import DATASETS, NODES, OLD, OURS, SPDL, TORCH, WEBDATASET, Figures, Job
from benchmarks.places import Unavailable, reachable
from benchmarks.rows import Row, Workload

LIBRARIES = {
    OURS: "torchdata.dataloader2",
    OLD: "torchdata.dataloader2",
    WEBDATASET: "webdataset",
    SPDL: "spdl.io",
    TORCH: "torch",
    NODES: "torchdata.nodes",
    DATASETS: "datasets",
}
_TIMEOUT_SECONDS = 120

# For each row, the figure in each column.
Results = dict[Row, dict[str, float]]


class Failed(Exception):
    """A measurement gave no figures."""


def _measure_here(workload: Workload, job: Job, old: Path | None, reply: Connection) -> None:
    os.setsid()
    warnings.simplefilter("ignore")
    os.environ["no_proxy"] = "127.0.0.1"
    # Not Python's default, which from 3.14 on would import torch in each worker of each measurement.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    try:
        if job.contender == OLD:
            sys.path.insert(0, str(old))
        importlib.import_module(LIBRARIES[job.contender])
        module, name = workload.function.split(":")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        reply.send(function(job, *filter(None, [workload.corpus]), *workload.arguments))
    except Exception:
        reply.send(traceback.format_exc())


def measure(workload: Workload, job: Job, old: Path | None = None, preload: Sequence[str] = ()) -> Figures:
    # Importing torch once, and no contender, more than halves the time of a run.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.speed", *preload])
    replies, reply = context.Pipe(duplex=False)
    process = context.Process(target=_measure_here, args=(workload, job, old, reply))
    with replies, reply:
        process.start()
        try:
            seconds = _TIMEOUT_SECONDS * job.scale
            is_late = not wait([replies, process.sentinel], seconds)
            silence = f"No result after {seconds} s." if is_late else "Its process died."
            answer = replies.recv() if replies.poll() else silence
        finally:
            # With its workers, which would disturb the next measurement.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
            process.kill()
            process.join()
    if isinstance(answer, str):
        raise Failed(f"{job.contender} failed in {workload.function}:\n{answer}")
    return answer


def run(rows: Sequence[Row], columns: dict[str, Job], repeats: int, old: Path | None) -> tuple[Results, list[str]]:
    """The median of each row, in each column whose contender takes part in it, and a note on each row left out."""
    results: Results = {}
    notes: list[str] = []
    for workload in dict.fromkeys(row.workload for row in rows):
        own_rows = [row for row in rows if row.workload == workload]
        print("Measuring", ", ".join(row.name for row in own_rows), file=sys.stderr)
        jobs = {column: job for column, job in columns.items() if job.contender in (OURS, *workload.peers)}
        if workload.corpus:
            for job in jobs.values():
                workload.corpus.write(job)
            if not job.quick:
                # Or the system would write them out during a measurement.
                os.sync()
        runs = defaultdict(list)
        try:
            with reachable(workload.place, jobs[OURS].folder) as root:
                for _ in range(repeats):
                    for column, job in jobs.items():
                        runs[column].append(measure(workload, replace(job, place=workload.place, root=root), old))
        except Unavailable as reason:
            notes += [f"`{row.name}` is left out: {reason}." for row in own_rows]
            continue
        for row in own_rows:
            results[row] = {column: statistics.median(each[row.figure] for each in runs[column]) for column in jobs}
    return results, notes
