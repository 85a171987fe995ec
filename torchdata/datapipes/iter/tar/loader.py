"""The `load_from_tar` pipe."""

import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import repeat, starmap
from typing import Any, Literal

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import is_pair, type_names
from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.tar.local import ReadHistory
from torchdata.datapipes.iter.tar.reader import MODE_NAMES, Batch, Shard, ShardInfo
from torchdata.datapipes.iter.tar.samples import member_path, samples_of
from torchdata.datapipes.utils.lengths import declared_length
from torchdata.datapipes.utils.topology import may_read_ahead

# The next shard is opened when this many bytes of the current one are left.
_NEAR_END_BYTES = 32 << 20
# But not before this many have been read, so that a pass that takes a few samples opens one shard.
_SETTLED_BYTES = 2 << 20


def _compression_in(mode: str) -> str | None:
    """The compression that a mode of `tarfile.open` insists on, if any."""
    match = re.fullmatch(r"r(?:[:|](.*))?", str(mode))
    if not match or match[1] not in (None, "*", "", *MODE_NAMES.values()):
        raise ValueError(f"mode must be 'r:*', 'r:', 'r:gz', 'r:bz2', 'r:xz' or 'r:zst', but it is {mode!r}")
    return None if match[1] in (None, "*") else match[1] or "tar"


class _Shards:
    """The shards of one pass. Near the end of each, the next is taken from `items` and starts to be fetched."""

    def __init__(self, items: Iterable[Any], datapipe: Any, shard_of: Callable[[str, Any], Shard]) -> None:
        self._items, self._datapipe, self._shard_of = iter(items), datapipe, shard_of
        # What was taken early: a shard, or the error that came in its place.
        self._next: Shard | Exception | None = None
        self._may_look_ahead: bool | None = None

    def _take(self) -> Shard:
        item = next(self._items)
        if not (is_pair(item) and isinstance(item[0], (str, os.PathLike))):
            raise TypeError(
                f"load_from_tar takes (path, binary stream) tuples, but got {type_names(item)}. "
                "Open files with open_files(mode='b')."
            )
        return self._shard_of(os.fspath(item[0]), item[1])

    def __iter__(self) -> "_Shards":
        return self

    def __next__(self) -> Shard:
        taken, self._next = self._next, None
        if not isinstance(taken, Exception):
            return taken or self._take()
        try:
            raise taken
        finally:
            # Otherwise the error and this frame would keep each other alive, with every open file in its traceback.
            del taken

    def _look_ahead(self) -> None:
        if self._may_look_ahead is None:
            self._may_look_ahead = read_ahead_bytes() > 0 and may_read_ahead(self._datapipe)
        if self._may_look_ahead:
            try:
                self._next = shard = self._take()
            except StopIteration:
                self._items, self._may_look_ahead = iter(()), False
            except Exception as error:
                self._next = error
            else:
                shard.will_need()

    def batches(self, shard: Shard) -> Generator[Batch, None, None]:
        with closing(shard.batches()) as batches:
            for batch in batches:
                if self._next is None and _is_near_end(shard):
                    self._look_ahead()
                yield batch

    def close(self) -> None:
        taken, self._next, self._may_look_ahead = self._next, None, False
        if isinstance(taken, Shard):
            taken.close()


def _is_near_end(shard: Shard) -> bool:
    # Moving on from a stream of unknown origin, such as a member of another archive, may cost or break it.
    if shard.size is None or shard.position < min(shard.size // 2, _SETTLED_BYTES):
        return False
    return shard.size - shard.position <= _NEAR_END_BYTES or shard.size == sys.maxsize


@functional_datapipe("load_from_tar")
class TarArchiveLoader(Stage[tuple[str, StreamWrapper]]):
    """Yields a path and a binary stream for each file in the tar archives that arrive as (path, stream) pairs.

    >>> import io, tarfile
    >>> with tarfile.open("shard.tar.gz", "w:gz") as tar:
    ...     info = tarfile.TarInfo("cat.txt")
    ...     info.size = 4
    ...     tar.addfile(info, io.BytesIO(b"meow"))
    >>> members = IterableWrapper(["shard.tar.gz"]).open_files("b").load_from_tar()
    >>> [(path, stream.read()) for path, stream in members]
    [('shard.tar.gz/cat.txt', b'meow')]

    Members can be kept, shuffled, pickled and read in any order. Compression is found by content, unless `mode`
    insists on one. `length` is what `len` reports. Folders are skipped. A link gives its target's content.

    A damaged archive raises `tarfile.ReadError` with its path and the offset. With `on_error="warn"` that is a
    warning, and reading goes on with the next archive.

    Local and remote shards are read ahead, by at most `TORCHDATA_READ_AHEAD_BYTES` in each process.
    """

    input_name = "datapipe"
    _run_state = ("_history", "_skipped")
    _history: ReadHistory | None = None
    # The archives given up on, over all passes.
    _skipped = 0

    def __init__(
        self,
        datapipe: Iterable[tuple[str, Any]],
        mode: str = "r:*",
        length: int = -1,
        *,
        on_error: Literal["raise", "warn"] = "raise",
    ) -> None:
        _compression_in(mode)
        if on_error not in ("raise", "warn"):
            raise ValueError(f"on_error must be 'raise' or 'warn', but it is {on_error!r}")
        self.datapipe = datapipe
        self.mode = mode
        self.length = length
        self.on_error = on_error

    def _count_skip(self) -> None:
        self._skipped += 1

    def _shards(self, items: Iterable[Any]) -> Iterator[tuple[ShardInfo, Generator[Batch, None, None]]]:
        on_skip = self._count_skip if self.on_error == "warn" else None
        self._history = self._history or ReadHistory()
        mode = _compression_in(self.mode)
        shard_of = partial(Shard, history=self._history, mode=mode, on_skip=on_skip, eager=bool(on_skip))
        with closing(_Shards(items, self.datapipe, shard_of)) as shards:
            for shard in shards:
                yield shard.info, shards.batches(shard)

    def _members_by_shard(self, items: Iterable[Any]) -> Iterator[Iterator[tuple[str, StreamWrapper]]]:
        """One iterator of (path, member) pairs for each of `items`. Exhaust each before asking for the next."""
        # The folder of the last member that can belong to a sample.
        previous: str | None = None

        def members(shard: ShardInfo, batches: Generator[Batch, None, None]) -> Iterator[tuple[str, StreamWrapper]]:
            nonlocal previous
            # Plain paths are cheaper, but do not tell `webdataset` of damage, or that an archive has begun again.
            plain = self.on_error == "raise" and not (
                previous is not None and (previous.startswith(shard.folder) or shard.folder.startswith(previous))
            )
            with closing(batches):
                for batch in batches:
                    if any(batch.extensions):
                        previous = shard.folder
                    paths = [f"{shard.folder}{s}{e}" for s, e in zip(batch.stems, batch.extensions, strict=True)]
                    if not plain or "\0__" in "\0".join(("", *batch.stems)):
                        paths = list(map(member_path, paths, repeat(None if plain else shard), batch.extensions))
                    yield from zip(paths, batch.members, strict=True)

        yield from starmap(members, self._shards(items))

    def _samples_by_shard(self, items: Iterable[Any]) -> Iterator[Iterator[dict[str, Any]]]:
        """The same for the samples that `webdataset` would make of the members."""
        yield from starmap(samples_of, self._shards(items))

    def declare_traits(self) -> Traits:
        total = None if self.length == -1 else self.length
        return Traits(groups=self._members_by_shard, total=total, settings={}, skipped=lambda: self._skipped)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for members in self._members_by_shard(items):
            yield from members

    def __len__(self) -> int:
        return declared_length(self, self.length)
