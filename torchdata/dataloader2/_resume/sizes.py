"""Notices a source that has changed size, which would make a replay find other items at the saved position."""

import warnings
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._resume.replay import RESTART_HINT
from torchdata.dataloader2.graph.utils import is_stock
from torchdata.datapipes.iter import FileLister, IterableWrapper
from torchdata.datapipes.utils.topology import upstream_of

# By a source's place in the graph: its name and size.
Sizes = dict[int, tuple[str, int]]


def source_sizes(datapipe: Any) -> Sizes:
    """The sizes that the graph's pickle does not fix, and that are cheap to learn."""
    sizes = {}
    for place, (pipe, inputs) in enumerate(upstream_of(datapipe)):
        # A source that fails here fails in the epoch too, with a better message.
        with suppress(Exception):
            if type(pipe) is FileLister and type(inputs[0]) is IterableWrapper:
                sizes[place] = "FileLister", sum(1 for _ in pipe)
            elif not inputs and (not is_stock(pipe) or type(pipe) is IterableWrapper):
                sizes[place] = type(pipe).__name__, len(pipe)
    return sizes


def check_sizes(saved: Sizes, datapipe: Any) -> None:
    for place, (name, size) in (source_sizes(datapipe) if saved else {}).items():
        _, saved_size = saved.get(place, (name, size))
        difference = f"{name} had {saved_size} items when the state was saved, and now has {size}"
        if size < saved_size:
            raise ValueError(f"The data has become shorter: {difference}. {RESTART_HINT}")
        if size > saved_size:
            warnings.warn(f"{difference}, so the rest of this epoch may miss or repeat items.", stacklevel=2)
