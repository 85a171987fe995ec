"""Mends a fault of torch's `groupby` in a loader's own copy of a graph. torch's class is not patched.

When its buffer is full, `groupby(keep_key=True)` yields the largest group under the key of the latest item.
"""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from torch.utils.data.datapipes import iter as pipes

from torchdata.datapipes._torch_traits import unhooked_iter


class Grouper(pipes.Grouper):
    """Runs torch's code on `(key, item)` pairs, so that each group carries its own key."""

    def __iter__(self) -> Iterator[Any]:
        pairs = ((self.group_key_fn(item), item) for item in self.datapipe)
        grouper = object.__new__(pipes.Grouper)
        vars(grouper).update(vars(self), datapipe=pairs, group_key_fn=itemgetter(0), keep_key=False)
        grouper.reset()
        for group in unhooked_iter(grouper):
            yield group[0][0], self.wrapper_class([item for _, item in group])


def mend_group_keys(graph: Iterable[Any]) -> None:
    """Make each `groupby(keep_key=True)` among these pipes give the right keys."""
    for pipe in graph:
        if type(pipe) is pipes.Grouper and pipe.keep_key:
            pipe.__class__ = Grouper
