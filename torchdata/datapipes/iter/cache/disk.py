"""`on_disk_cache` and `end_caching`, which keep the output of the stages between them on disk."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._io.digests import Digests, checked_hash_type
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._io.writing import checked_path, destination, write_mode
from torchdata.datapipes._traits import traits_of
from torchdata.datapipes.iter.cache.folder import Entries, Filling
from torchdata.datapipes.iter.cache.locking import LockTimeout
from torchdata.datapipes.iter.cache.origins import Origins
from torchdata.datapipes.utils.spacing import spaced
from torchdata.datapipes.utils.topology import upstream_of

# How far above the end of a cache its input is in torchdata 0.9, whatever stages lie in between.
_INPUT_DEPTH = 6
_ENDED_TWICE = "`end_caching` can only be invoked once per `OnDiskCacheHolder`. Call `on_disk_cache` again."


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
        holder, stages = _cached_stages(datapipe)
        if holder._ended:
            raise RuntimeError(_ENDED_TWICE)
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
        holder, stages = _cached_stages(self.datapipe)
        digests = None if holder._hash_dict is None else Digests(holder._hash_dict, holder.hash_type)
        entries = Entries(digests, holder.extra_check_fn)
        # A file with the declared digest is right, whichever input it came from.
        origins = Origins(checked=digests is None)
        for item in holder.source_datapipe:
            key = os.fspath(checked_path(item if holder.filepath_fn is None else holder.filepath_fn(item), holder))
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


def _cached_stages(last: IterDataPipe) -> tuple[OnDiskCacheHolder, list[Any]]:
    """The nearest holder above `last` that nothing has ended on the way, and the stages from there to `last`."""
    pipes = upstream_of(last)
    unended: dict[int, list[OnDiskCacheHolder]] = {}
    for pipe, inputs in pipes:
        holders = list({id(holder): holder for source in inputs for holder in unended.get(id(source), [])}.values())
        if isinstance(pipe, OnDiskCacheHolder):
            holders.insert(0, pipe)
        unended[id(pipe)] = holders[1:] if isinstance(pipe, EndOnDiskCacheHolder) else holders
    if not unended[id(last)]:
        if any(isinstance(pipe, OnDiskCacheHolder) for pipe, _ in pipes):
            raise RuntimeError(_ENDED_TWICE)
        raise RuntimeError("Expected `OnDiskCacheHolder` existing in the pipeline: call `on_disk_cache` first.")

    holder = unended[id(last)][0]
    stages: dict[int, Any] = {id(holder): holder}
    for pipe, inputs in pipes:
        fed = [id(source) in stages for source in inputs]
        if any(fed):
            _check_stage(pipe, has_other_input=not all(fed))
            stages[id(pipe)] = pipe
    return holder, list(stages.values())


def _check_stage(pipe: Any, *, has_other_input: bool) -> None:
    shards = hasattr(pipe, "apply_sharding") or hasattr(pipe, "sharding_group_filter")
    # A `sharding_filter` is harmless until a loader gives it a share, so each pass checks again.
    if shards and getattr(pipe, "num_of_instances", None) != 1:
        problem = "one worker's share would be cached as the whole"
    elif has_other_input and hasattr(pipe, "datapipes"):
        problem = "its other input would start over for each cached input"
    else:
        return
    raise ValueError(
        f"{type(pipe).__name__} cannot come between `on_disk_cache` and `end_caching`: {problem}. "
        "Move it before the first or after the second."
    )
