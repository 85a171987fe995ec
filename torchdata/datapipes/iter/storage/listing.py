"""What the listers share."""

import fnmatch
import os
from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper

Masks = str | Sequence[str]


def roots_pipe(root: Any) -> IterDataPipe:
    if isinstance(root, IterDataPipe):
        return root
    return IterableWrapper([root] if isinstance(root, (str, os.PathLike)) else root)


def matches(path: str, masks: Masks) -> bool:
    """Whether a mask fits the whole of `path` or its last part. No mask lets everything through."""
    names = (path, path.rstrip("/").rpartition("/")[2])
    patterns = [masks] if isinstance(masks, str) else masks
    return not masks or any(fnmatch.fnmatch(name, pattern) for pattern in patterns for name in names)
