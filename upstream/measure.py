"""Prints what the pickling walk and the new walk cost on the same graphs, as a Markdown table."""

from __future__ import annotations

import functools
import os
import platform
import time
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import torch
from _traverse import traverse_dps as new_walk
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.graph import traverse_dps as pickling_walk

ROUNDS = 10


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


def paths() -> IterDataPipe:
    return IterableWrapper([PurePath(f"{n}.jpg") for n in range(100_000)]).shuffle()


GRAPHS: dict[str, Callable[[], IterDataPipe]] = {
    "10 stages, not started": functools.partial(ten_stages, 0),
    "10 stages, 10,000 samples of 8 kB in a shuffle buffer": functools.partial(ten_stages, 10_000),
    "A source that holds 200,000 dicts": table,
    "A source that holds 100,000 `pathlib` paths": paths,
}


def seconds(walk: Callable[[Any], Any], pipe: IterDataPipe) -> float:
    walk(pipe)  # The other walk has emptied the processor's caches.
    start = time.process_time()
    walk(pipe)
    return time.process_time() - start


def main() -> None:
    print(f"Python {platform.python_version()}, torch {torch.__version__}; CPU time, best of {ROUNDS}\n")
    print("| Graph | Pickling | New walk |\n|---|--:|--:|")
    for name, make in GRAPHS.items():
        pipe = make()
        # In turns, so that a busy spell slows both.
        rounds = [(seconds(pickling_walk, pipe), seconds(new_walk, pipe)) for _ in range(ROUNDS)]
        old, new = min(times[0] for times in rounds), min(times[1] for times in rounds)
        print(f"| {name} | {old * 1e3:.3g} ms | {new * 1e3:.3g} ms |")


if __name__ == "__main__":
    main()
