"""`groupby`, with the right keys.

When its buffer is full, torch's `groupby(keep_key=True)` yields the largest group under the key of the latest item.
"""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes import iter as pipes

from torchdata.datapipes._torch_traits import unhooked_iter

# The form is taken over, since one that gives wrong keys in silence cannot be left beside ours. torch's class stays.
del IterDataPipe.functions["groupby"]


@functional_datapipe("groupby")
class Grouper(pipes.Grouper):
    """Group the items for which `group_key_fn` gives the same key. It takes the arguments of torch's `Grouper`.

    >>> list(IterableWrapper("aBAb").groupby(str.lower, keep_key=True))
    [('a', ['a', 'A']), ('b', ['B', 'b'])]
    """

    def __iter__(self) -> Iterator[Any]:
        # torch's code runs on `(key, item)` pairs, so that each group carries its own key.
        pairs = ((self.group_key_fn(item), item) for item in self.datapipe)
        grouper = object.__new__(pipes.Grouper)
        vars(grouper).update(vars(self), datapipe=pairs, group_key_fn=itemgetter(0), keep_key=False)
        grouper.reset()
        for group in unhooked_iter(grouper):
            items = self.wrapper_class([item for _, item in group])
            yield (group[0][0], items) if self.keep_key else items


def mend_group_keys(graph: Iterable[Any]) -> None:
    """Give the right keys also to pipes that were made from torch's class."""
    for pipe in graph:
        if type(pipe) is pipes.Grouper and pipe.keep_key:
            pipe.__class__ = Grouper
