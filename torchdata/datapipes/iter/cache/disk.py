"""The end of a stretch of stages whose output is kept on disk."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._io.writing import destination, write_mode
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.iter.cache.folder import Filling
from torchdata.datapipes.iter.cache.holder import OnDiskCacheHolder
from torchdata.datapipes.iter.cache.locking import LockTimeout
from torchdata.datapipes.iter.cache.origins import Origins
from torchdata.datapipes.iter.cache.stretch import cached_stretch, ended_twice
from torchdata.datapipes.utils.spacing import spaced

# How far above the end of a cache its input is in torchdata 0.9, whatever stages lie in between.
_INPUT_DEPTH = 6


@functional_datapipe("end_caching")
class EndOnDiskCacheHolder(Pipe[str]):
    """Save the `(name, data)` pairs made since `on_disk_cache`, and yield the files' paths in the order of the inputs.

    >>> def split(word):
    ...     return [(f"{word}/{index}", letter) for index, letter in enumerate(word)]
    >>> pipe = IterableWrapper(["hi"]).on_disk_cache(filepath_fn="cache/{}".format)
    >>> list(pipe.map(split).unbatch().end_caching("w", filepath_fn="cache/{}.txt".format))
    ['cache/hi/0.txt', 'cache/hi/1.txt']

    A file's path is `filepath_fn(name)`, or `name`; `same_filepath_fn` takes the function of `on_disk_cache`. The data
    is text, bytes or a stream, whatever `skip_read` says. The stages in between run once for each missing input, and
    all of its files are written before the first is yielded. One process does that work; the others wait for up to
    `timeout` seconds and then raise `TimeoutError`.
    """

    def __init__(
        self,
        datapipe: IterDataPipe,
        mode: str = "wb",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float | None = 300,
    ) -> None:
        if filepath_fn is not None and same_filepath_fn:
            raise ValueError("`filepath_fn` is mutually exclusive with `same_filepath_fn`: pass only one of them.")
        self.datapipe = datapipe
        self.mode = write_mode(mode)
        self.filepath_fn = filepath_fn
        self.same_filepath_fn = same_filepath_fn
        self.skip_read = skip_read
        self.set_timeout(timeout)
        holder, stages = cached_stretch(datapipe, EndOnDiskCacheHolder)
        if holder._ended:
            raise ended_twice()
        holder._ended = True
        holder.source_datapipe = spaced(holder.source_datapipe, _INPUT_DEPTH - 1 - len(stages))

    def set_timeout(self, seconds: float | None) -> None:
        """Set how long to wait for an entry that another process is writing. None is for ever."""
        seconds = math.inf if seconds is None else seconds
        if not (isinstance(seconds, (float, Real)) and seconds >= 0):
            raise ValueError(f"The cache's `timeout` must be a number of seconds, 0 or more, but got {seconds!r}.")
        self.timeout: float = seconds

    def __iter__(self) -> Iterator[str]:
        # Found anew in each pass: an attribute would be a second edge in the graph, and stale after an edit of it.
        holder, stages = cached_stretch(self.datapipe, EndOnDiskCacheHolder)
        entries = holder._entries()
        # A file with the declared digest is right, whichever input it came from.
        origins = Origins(checked=holder._hash_dict is None)
        for item in holder.source_datapipe:
            key = holder._key(item)
            # A copy, because the stages may edit their input.
            claim = partial(origins.claim, copy.copy(item) if isinstance(item, (dict, list)) else item)
            files = entries.find(key)
            if files is None:
                try:
                    with entries.filling(key, self.timeout) as filling:
                        files = entries.find(key)
                        if files is None:
                            skipped = _skipped_by(stages)
                            self._run_stages(holder, item, key, filling, claim)
                            files = filling.publish(complete=_skipped_by(stages) == skipped)
                except LockTimeout:
                    raise TimeoutError(
                        f"OnDiskCache Exception: another process was still writing {shown_key(key)} after "
                        f"{self.timeout} seconds. If it needs longer, raise the `timeout` of `end_caching`."
                    ) from None
            for path in files:
                claim(path)
            # The lock is gone by now, so a slow reader holds nobody up.
            yield from files

    def _run_stages(
        self, holder: OnDiskCacheHolder, item: Any, key: str, filling: Filling, claim: Callable[[str], bytes]
    ) -> None:
        """Run the stages on `item` alone: if they saw more, one that reads ahead would blur whose file is whose."""
        filepath_fn = holder.filepath_fn if self.same_filepath_fn else self.filepath_fn
        holder._offered, holder._was_read = [item], False
        try:
            for output in self.datapipe:
                target, data = destination(output, filepath_fn, self)
                path = os.fspath(target)
                filling.add(path, data, self.mode, claim(path))
        finally:
            holder._offered = None
        if not holder._was_read:
            raise RuntimeError(
                f"The stages before `end_caching` did not read the input for {shown_key(key)}. Move any stage that "
                "replays an earlier pass, such as `in_memory_cache`, after `end_caching`."
            )


def _skipped_by(stages: list[Any]) -> int:
    """How many downloads have failed under `skip_on_error`."""
    return sum(traits.skipped() for traits in map(traits_of, stages) if traits.skipped)
