"""Runs a function on several gloo ranks, each a process of its own."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def _rank_main(function, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=count)
    try:
        result = function(rank)
    except BaseException:
        result = ChildProcessError(traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(result))


def on_ranks(function, count=2):
    """What `function(rank)` returns on each rank; None for a rank that dies."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        processes = [fork.Process(target=_rank_main, args=(function, rank, count, folder)) for rank in range(count)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        paths = [folder / str(rank) for rank in range(count)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
    for result in results:
        if isinstance(result, ChildProcessError):
            raise result
    return results
