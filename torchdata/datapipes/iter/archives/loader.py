"""What the archive loaders share."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage, declared_length
from torchdata.datapipes.iter.archives.member import Member
from torchdata.datapipes.iter.archives.streams import can_seek, open_streams, parent_of_members, spooled, unwrapped

# Modules whose files seek backwards by unpacking again from the start.
_SLOW_TO_SEEK = (Member.__module__, "zipfile", "gzip", "bz2", "lzma")


class Loader(Stage[tuple[str, StreamWrapper]]):
    """A stage that turns each `(path, binary stream)` into the files inside it."""

    _input = "datapipe"

    def __init__(self, datapipe: Iterable[tuple[str, Any]], length: int = -1) -> None:
        self.datapipe = datapipe
        self.length = length

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        raise NotImplementedError

    def _process(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for path, stream in open_streams(self, items, binary=True):
            yield from self._members(os.fspath(path), stream)

    def __len__(self) -> int:
        return declared_length(self, self.length)


def member_path(archive_path: str, name: str) -> str:
    """The path of a member. It stays below the archive's, since caches and savers write to such paths."""
    return os.path.join(archive_path, posixpath.normpath("/" + name).lstrip("/"))


@contextmanager
def random_access(stream: Any) -> Iterator[StreamWrapper]:
    """Like `parent_of_members`, but of a copy where `stream` cannot seek cheaply."""
    if not can_seek(stream) or type(unwrapped(stream)).__module__ in _SLOW_TO_SEEK:
        with closing(stream):
            stream = spooled(stream)
    with parent_of_members(stream) as parent:
        yield parent
