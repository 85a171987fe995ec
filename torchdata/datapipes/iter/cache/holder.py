"""The start of a stretch of stages whose output is kept on disk."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._io.digests import Digests, checked_hash_type
from torchdata.datapipes._io.writing import checked_path
from torchdata.datapipes.iter.cache.folder import Entries


@functional_datapipe("on_disk_cache")
class OnDiskCacheHolder(Pipe[Any]):
    """Begin stages that run only for inputs which are not yet cached. `end_caching` must follow them.

    >>> def download(name):
    ...     print("fetching", name)
    ...     return name, b"data"
    >>> pipe = IterableWrapper(["a"]).on_disk_cache(filepath_fn="cache/{}.bin".format)
    >>> pipe = pipe.map(download).end_caching(same_filepath_fn=True)
    >>> list(pipe)
    fetching a
    ['cache/a.bin']
    >>> list(pipe)
    ['cache/a.bin']

    `filepath_fn(input)`, or the input itself, is the path that names its entry. With `hash_dict`, every file must have
    the digest listed under its path: a cached one that differs is made again, and a new one is an error. An entry is
    also made again if `extra_check_fn(path)` is false.
    """

    _run_state = ("_offered", "_was_read")
    # The one input that the end of the cache is running through the stages.
    _offered: list[Any] | None = None
    _was_read = False

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        filepath_fn: Callable[[Any], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], bool] | None = None,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.filepath_fn = filepath_fn
        self._hash_dict = hash_dict
        self.hash_type = hash_type if hash_dict is None else checked_hash_type(hash_type)
        self.extra_check_fn = extra_check_fn
        self._ended = False

    def __iter__(self) -> Iterator[Any]:
        if self._offered is None:
            raise RuntimeError("Please call `end_caching()` before iteration, and iterate the pipe that it returns.")
        self._was_read = True
        yield from self._offered

    def __add__(self, other: Any) -> Any:
        raise RuntimeError("`OnDiskCacheHolder` doesn't support add operation. Add to the result of `end_caching()`.")

    def _key(self, item: Any) -> str:
        return os.fspath(checked_path(item if self.filepath_fn is None else self.filepath_fn(item), self))

    def _entries(self) -> Entries:
        digests = None if self._hash_dict is None else Digests(self._hash_dict, self.hash_type)
        return Entries(digests, self.extra_check_fn)
