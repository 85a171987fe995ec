"""The `TarSamples` pipe: its arguments, and which part of which order each pass reads."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._other_loaders import check_other_loaders
from torchdata.datapipes._torch import ShardingPoint
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.shards.cache import BLOCK_BYTES, BlockCache
from torchdata.datapipes.iter.shards.counting import find_counts
from torchdata.datapipes.iter.shards.fetching import Opener
from torchdata.datapipes.iter.shards.index import MAX_SAMPLES
from torchdata.datapipes.iter.shards.locations import Location, find_shards, patterns_in
from torchdata.datapipes.iter.shards.order import Interval, Line, Share, derived_seed, remaining, share_of
from torchdata.datapipes.iter.shards.reading import Reader
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.iter.shards.tar_format import TarFormat
from torchdata.datapipes.iter.tar.shard import ReadHistory
from torchdata.datapipes.utils.arguments import as_integer, at_least

# What was in the buffer at a checkpoint is scattered over the shards. To get it in fewer requests, a worker may fetch
# this part of its share of an epoch in vain.
_SPARE = 0.05

# What fixes the order of a pass: the seed, unless there is none yet; the epoch; and the cuts, if `seek` has set it.
_Pass = tuple[int | None, int, tuple[tuple[int, ...], ...] | None]


# torch 2.0's DataLoader shards only the subclasses of `ShardingPoint`.
class TarSamples(Pipe[dict[str, Any]], ShardingPoint):
    """Yields the samples of WebDataset tar shards, shuffled and split evenly between ranks and workers.

    >>> import io, tarfile
    >>> with tarfile.open("train-0.tar", "w") as tar:
    ...     for name in "cat.txt", "dog.txt":
    ...         info = tarfile.TarInfo(name)
    ...         info.size = 3
    ...         tar.addfile(info, io.BytesIO(name[:3].encode()))
    >>> samples = TarSamples("train-*.tar")
    >>> len(samples), [(sample["__key__"], sample[".txt"].read()) for sample in samples]
    (2, [('train-0.tar/cat', b'cat'), ('train-0.tar/dog', b'dog')])

    The samples are those of `load_from_tar().webdataset()`. `DataLoader2` resumes it without replaying the epoch,
    also with other numbers of ranks and workers. It needs no `sharding_filter`. See docs/tar-samples.md.

    Args:
        shards: a path, folder, glob, URL or brace pattern, or a list of them.
        shuffle: whether each epoch has another order. It shuffles the shards, and mixes a few at a time in a buffer.
        buffer_size: about how many samples that buffer holds in each worker.
        counts: the number of samples in each shard, as a mapping by file name or URL, or a JSON file. Without it,
            local shards are scanned once, and remote ones need an index or a file of counts beside them.
        epoch_size: the samples in an epoch, over all ranks. Each epoch goes on where the last one ended.
        cache: a local folder that keeps downloaded bytes, which all workers and jobs on a machine can share.
        cache_bytes: the most that this folder may hold.
        storage_options: for the client of the shards' store.
        on_error: "warn" skips what cannot be read of a damaged shard, where "raise" raises `tarfile.ReadError`.
    """

    _run_state = ("_position", "_skipped", "_history")
    # `shuffle` is the name of a method of every pipe, too.
    _unlisted = ("storage_options", "shuffle")
    _history: ReadHistory | None = None
    # The `counts` file, if `index --to` has written it. The shards' indexes are then beside it.
    _summary: str | None = None
    _position = 0
    # Over all passes.
    _skipped = 0
    _next: _Pass = (None, 0, None)
    # Whether `set_epoch` has fixed the seed, which torch's DataLoader would otherwise change in every epoch.
    _has_fixed_seed = False

    def __init__(
        self,
        shards: Location | Iterable[Location],
        *,
        shuffle: bool = False,
        buffer_size: int = 1000,
        counts: Mapping[str, int] | Location | None = None,
        epoch_size: int | None = None,
        cache: Location | None = None,
        cache_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "warn"] = "raise",
    ) -> None:
        if shuffle not in (True, False):
            raise TypeError(f"TarSamples' `shuffle` must be True or False, but got {shuffle!r}. See `buffer_size`.")
        if on_error not in ("raise", "warn"):
            raise ValueError(f"TarSamples' `on_error` must be 'raise' or 'warn', but got {on_error!r}.")
        if (cache is None) != (cache_bytes is None):
            raise ValueError("TarSamples needs `cache` and `cache_bytes` together: a folder, and the most it may hold.")
        if not (storage_options is None or isinstance(storage_options, Mapping)):
            kind = type(storage_options).__name__
            raise TypeError(f"TarSamples' `storage_options` must be a mapping, but got a {kind}.")
        self._shuffle = bool(shuffle)
        self.buffer_size = at_least(1, "TarSamples", "buffer_size", buffer_size)
        self.epoch_size = None if epoch_size is None else at_least(1, "TarSamples", "epoch_size", epoch_size)
        if (self.epoch_size or 0) > MAX_SAMPLES:
            raise ValueError(f"TarSamples' `epoch_size` must be at most {MAX_SAMPLES:,}. For no end, use `cycle()`.")
        self.cache = None if cache is None else _cache_folder(cache)
        self.cache_bytes = (
            None if cache is None else at_least(2 * BLOCK_BYTES, "TarSamples", "cache_bytes", cache_bytes)
        )
        self.storage_options = dict(storage_options or {})
        self.on_error = on_error
        self._groups: dict[int, tuple[int, int]] = {}
        patterns = patterns_in(shards)
        locations = find_shards(patterns, self.storage_options)
        self._history = ReadHistory()
        found, self._summary = find_counts(
            TarFormat(), locations, patterns, counts, storage_options=self.storage_options, tolerant=on_error == "warn"
        )
        self._table = _ShardTable(locations, found)

    def declare_traits(self) -> Traits:
        return Traits(
            seeks=True,
            body=self._samples,
            looks=False,
            drops=self.on_error == "warn",
            holds=False,
            skipped=lambda: self._skipped,
        )

    def set_shuffle(self, shuffle: bool = True) -> "TarSamples":
        """Turn shuffling on or off, and return the pipe."""
        self._shuffle = bool(shuffle)
        return self

    def set_seed(self, seed: int) -> "TarSamples":
        """Seed the next pass and those after it, unless `set_epoch` has been called. Returns the pipe."""
        if not self._has_fixed_seed:
            self._next = as_integer("TarSamples", "seed", seed), 0, None
        return self

    def set_epoch(self, epoch: int, seed: int = 0) -> "TarSamples":
        """Make the next pass this epoch of the run with this seed, and return the pipe. Not for `DataLoader2`.

        Call it on every rank before each epoch, as for a `DistributedSampler`. From then on `set_seed` does nothing.
        """
        self._next = as_integer("TarSamples", "seed", seed), at_least(0, "TarSamples", "epoch", epoch), None
        self._has_fixed_seed = True
        return self

    def apply_sharding(  # type: ignore[override]
        self, num_of_instances: int, instance_id: int, sharding_group: Any = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        """Read only one of `num_of_instances` equal shares. Loaders call this for ranks and for workers."""
        if not 0 <= instance_id < num_of_instances:
            raise ValueError(f"TarSamples has no share {instance_id} of {num_of_instances}.")
        groups = {**self._groups, int(sharding_group): (num_of_instances, instance_id)}
        if len(groups) > 1 and SHARDING_PRIORITIES.DEFAULT in groups:
            raise RuntimeError(
                "TarSamples cannot mix DEFAULT and non DEFAULT groups. Leave `apply_sharding` to the loader."
            )
        self._groups = groups

    def _layout(self) -> tuple[int, int]:
        """The number of shares, and which is ours."""
        shares, share = 1, 0
        for _, (count, number) in sorted(self._groups.items()):
            shares, share = shares * count, share * count + number
        return shares, share

    def _epoch_length(self) -> int:
        return (self.epoch_size or self._table.total) if self._table.total else 0

    def __len__(self) -> int:
        start, stop = share_of(self._epoch_length(), *self._layout())
        return stop - start

    def seek(self, seed: int, epoch: int, cuts: Sequence[Sequence[int]]) -> None:
        """Make the next pass the rest of this epoch of the run with this seed. `DataLoader2` calls it.

        `cuts` has a row for each layout that the epoch has run under, ending with the current one: the samples
        consumed from each of its shares. It is empty for a fresh epoch.
        """
        rows = tuple(tuple(map(int, row)) for row in cuts)
        shares, share = self._layout()
        if rows and not (all(rows) and len(rows[-1]) == shares):
            raise ValueError(f"TarSamples is split into {shares} shares, but got a position for {len(rows[-1])}.")
        self._next = seed, epoch, rows
        self._position = rows[-1][share] if rows else 0

    def position(self) -> int:
        """How many samples of its share the running pass has yielded or skipped, with those before a `seek`."""
        return self._position

    def fingerprint(self) -> dict[str, object]:
        """All that fixes the order, apart from the seed and the layout."""
        table = self._table
        return {
            "shards": f"{len(table.counts)} files with {table.total} samples, names and counts {table.digest}",
            "shuffle": self._shuffle,
            "buffer_size": self.buffer_size if self._shuffle else None,
            "epoch_size": self.epoch_size,
        }

    def _begin_pass(self) -> _Pass:
        """The pass that begins now. What follows it is settled too, and alike in all workers."""
        seed, epoch, cuts = self._next
        if self.epoch_size and cuts is None and not self._has_fixed_seed and get_worker_info() is not None:
            warnings.warn(
                "TarSamples cannot tell which epoch this is, so `epoch_size` does not go on where the last epoch "
                "ended. With torch's DataLoader, call `set_epoch(epoch)` on it before each epoch.",
                stacklevel=1,
            )
        following = seed
        if seed is None and self._shuffle:
            # Shares that each drew a seed would overlap.
            seed = int(torch.empty((), dtype=torch.int64).random_()) if self._layout()[0] == 1 else 0
            following = seed if self.epoch_size else None
        elif seed is not None and cuts is not None:
            # Otherwise the second cycle of one epoch would repeat as the first of the next.
            following = derived_seed(seed, epoch)
        self._next = following, epoch + 1, None
        return seed, epoch, cuts

    def __iter__(self) -> Iterator[dict[str, Any]]:
        check_other_loaders()
        yield from self._samples()

    def _samples(self, no_input: Iterable[Any] = ()) -> Iterator[dict[str, Any]]:
        """One pass. The loader calls this directly, which saves the cost of torch's iterator hook."""
        seed, epoch, cuts = self._begin_pass()
        (shares, share), length = self._layout(), self._epoch_length()
        if cuts:
            intervals, self._position = remaining(length, cuts, share), cuts[-1][share]
            shares = len(cuts[0])
        else:
            intervals, self._position = [Interval(share, 0, len(self))], 0
        line = Line(self._table.counts, seed if self._shuffle else None)
        cache = BlockCache(self.cache, self.cache_bytes) if self.cache and self.cache_bytes else None
        self._history = self._history or ReadHistory()
        opener = Opener(self.storage_options, cache, self._summary, tolerant=self.on_error == "warn")
        reader = Reader(self._table, opener, self._history)
        for origin, first, last in intervals:
            if first == last:
                continue
            start, stop = (epoch * length + end for end in share_of(length, shares, origin))
            spare = _SPARE * len(self) / len(intervals)
            with closing(reader.samples(Share(line, start, stop, self.buffer_size), first, last, spare)) as samples:
                for sample in samples:
                    self._position += 1
                    if sample is None:
                        self._skipped += 1
                    else:
                        yield sample


def _cache_folder(cache: Any) -> str:
    if not isinstance(cache, (str, os.PathLike)) or "://" in (folder := os.fsdecode(cache)) or not folder:
        raise TypeError("TarSamples' `cache` must be the path of a local folder.")
    return os.path.abspath(os.path.expanduser(folder))
