"""The `load_from_tar` pipe."""

import os
import re
import tarfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, Literal

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import type_names
from torchdata.datapipes.iter.tar.archive import ArchiveReader, Batch
from torchdata.datapipes.iter.tar.compression import COMPRESSIONS
from torchdata.datapipes.iter.tar.index import Index
from torchdata.datapipes.iter.tar.names import Visit, folder_of, split_names, traced
from torchdata.datapipes.utils.lengths import declared_length


def _compression_in(mode: str) -> str | None:
    """The compression that a mode of `tarfile.open` insists on, if any."""
    match = re.fullmatch(r"r(?:[:|](.*))?", str(mode))
    if not match or match[1] not in (None, "*", "", *COMPRESSIONS):
        raise ValueError(f"mode must be 'r:*', 'r:', 'r:gz', 'r:bz2', 'r:xz' or 'r:zst', but it is {mode!r}")
    return None if match[1] in (None, "*") else match[1] or "tar"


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
    insists on one. `length` is what `len` reports. Folders are skipped, and so are links, with a warning.

    A damaged archive raises `tarfile.ReadError` with its path and the offset. With `on_error="warn"` that is a
    warning, and reading goes on with the next archive.
    """

    input_name = "datapipe"
    _run_state = ("_index", "_skipped")
    _index: Index | None = None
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

    def _batches(self, items: Iterable[Any]) -> Iterator[tuple[str, Visit | None, Batch]]:
        """Each batch of members, with their folder, and with a `Visit` where their paths do not tell enough."""
        self._index = self._index or Index()
        tolerant = self.on_error == "warn"
        reader = ArchiveReader(self._index, _compression_in(self.mode), eager=tolerant)
        previous = None
        for item in items:
            if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], (str, os.PathLike))):
                raise TypeError(
                    f"load_from_tar takes (path, binary stream) tuples, but got {type_names(item)}. "
                    "Open files with open_files(mode='b')."
                )
            path = os.fspath(item[0])
            folder, last_stem = folder_of(path), None
            visit = Visit() if tolerant or folder == previous else None
            previous = folder
            with closing(reader.batches(path, item[1])) as batches:
                try:
                    for batch in batches:
                        if tolerant:
                            stems = [stem for stem, ext in zip(batch.stems, batch.extensions, strict=True) if ext]
                            last_stem = stems[-1] if stems else last_stem
                        yield folder, visit, batch
                except tarfile.ReadError as error:
                    if not tolerant:
                        raise
                    self._skip(error, visit, folder, last_stem)

    def _skip(self, error: Exception, visit: Any, folder: str, last: str | None) -> None:
        self._skipped += 1
        message = f"{error} The rest of it is skipped."
        (stem,), (extension,) = split_names([getattr(error, "member_name", "")])
        next_sample_began = extension and stem != last
        if last and not next_sample_began:
            visit.cut_key = (folder + last).replace("\\", "/")
            message += f" The last sample before the damage, {last!r}, may lack members."
        warnings.warn(message, stacklevel=1)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for _, visit, batch in self._batches(items):
            if visit is None:
                yield from ((member.name, member) for member in batch.members)
            else:
                yield from ((traced(member.name, visit), member) for member in batch.members)

    def __len__(self) -> int:
        return declared_length(self, self.length)
