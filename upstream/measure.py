"""Prints what the pickling walk and the new walk cost on the same graphs, as a Markdown table."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import torch
from apply import WALK
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper, Zipper
from torch.utils.data.graph import traverse_dps as pickling_walk

ROUNDS = 20


def sample(number: int) -> dict[str, Any]:
    return {"key": str(number), "jpg": os.urandom(8000)}


def identity(item: Any) -> Any:
    return item


def ten_stages(buffered: int) -> IterDataPipe:
    pipe = IterableWrapper(range(20_000)).map(sample).shuffle(buffer_size=buffered or 1)
    for _ in range(7):
        pipe = pipe.map(identity)
    if buffered:
        next(iter(pipe))
    return pipe


def table() -> IterDataPipe:
    return IterableWrapper([{"id": n, "text": "a line of text", "label": n % 10} for n in range(200_000)]).shuffle()


def token_lists() -> IterDataPipe:
    return IterableWrapper([[n % 250 for n in range(512)] for _ in range(10_000)]).shuffle()


class Row:
    """Refers to a large index, and leaves it out of its state."""

    def __init__(self, index: list[int]) -> None:
        self.index = index

    def __getstate__(self) -> dict[str, Any]:
        return {}


def rows_that_hide_an_index() -> IterDataPipe:
    index = list(range(1_000_000))
    return IterableWrapper([Row(index) for _ in range(10_000)]).shuffle()


def diamonds() -> IterDataPipe:
    pipe: IterDataPipe = IterableWrapper([])
    for _ in range(8):
        pipe = Zipper(*pipe.fork(2))
    return pipe


GRAPHS: dict[str, Callable[[], IterDataPipe]] = {
    "10 stages, not started": functools.partial(ten_stages, 0),
    "10 stages, 10,000 samples of 8 kB in a shuffle buffer": functools.partial(ten_stages, 10_000),
    "A source that holds 200,000 dicts": table,
    "A source that holds 10,000 lists of 512 tokens": token_lists,
    "10,000 objects that each leave a large index out of their state": rows_that_hide_an_index,
    "8 `fork`/`zip` diamonds in a row": diamonds,
}


def seconds(walk: Callable[[Any], Any], pipe: IterDataPipe) -> float:
    walk(pipe)  # The other walk has emptied the processor's caches.
    start = time.process_time()
    walk(pipe)
    return time.process_time() - start


def main() -> None:
    # By path, so that this runs beside any torchdata, or none.
    spec: Any = importlib.util.spec_from_file_location("walk", WALK)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    print(f"Python {platform.python_version()}, torch {torch.__version__}; CPU time, best of {ROUNDS}\n")
    print("| Graph | Pickling | New walk | Ratio |\n|---|--:|--:|--:|")
    for name, make in GRAPHS.items():
        pipe = make()
        # In turns, so that a busy spell slows both.
        rounds = [(seconds(pickling_walk, pipe), seconds(module.traverse_dps, pipe)) for _ in range(ROUNDS)]
        old, new = min(times[0] for times in rounds), min(times[1] for times in rounds)
        print(f"| {name} | {old * 1e3:.3g} ms | {new * 1e3:.3g} ms | {old / new:,.2f} |")


if __name__ == "__main__":
    main()
