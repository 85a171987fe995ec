"""Warns of a fault in torch's `groupby`, which this package exports and does not patch."""

import functools
import warnings
from typing import Any

from torch.utils.data.datapipes.iter import Grouper, IterableWrapper

from torchdata.datapipes.utils.topology import upstream_of


@functools.cache
def _gives_wrong_keys() -> bool:
    groups = Grouper(IterableWrapper("aab"), str, keep_key=True, buffer_size=3)
    return any(key != group[0] for key, group in groups)


def warn_of_wrong_group_keys(datapipe: Any) -> None:
    """When its buffer is full, `groupby(keep_key=True)` yields the largest group under the key of the latest item."""
    for pipe, _ in upstream_of(datapipe):
        if isinstance(pipe, Grouper) and pipe.keep_key and pipe.max_buffer_size is not None and _gives_wrong_keys():
            warnings.warn(
                f"Once its buffer of {pipe.max_buffer_size} items is full, torch's `groupby(keep_key=True)` gives a "
                "group the key of another. Leave `keep_key` out and take the key from the group's first item, as in "
                "`.groupby(key_fn).map(lambda group: (key_fn(group[0]), group))`, or pass `buffer_size=None`.",
                stacklevel=1,
            )
            return
