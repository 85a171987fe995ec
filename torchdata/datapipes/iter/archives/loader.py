"""What the archive loaders share."""

import os
import posixpath
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.lengths import declared_length


class Loader(Stage[tuple[str, StreamWrapper]]):
    """A stage that turns each `(path, binary stream)` into the files inside it."""

    input_name = "datapipe"

    def __init__(self, datapipe: Iterable[tuple[str, Any]], length: int = -1) -> None:
        self.datapipe = datapipe
        self.length = length

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        raise NotImplementedError

    def declare_traits(self) -> Traits:
        return Traits(total=None if self.length == -1 else self.length, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for path, stream in open_streams(self, items, binary=True):
            yield from self._members(os.fspath(path), stream)

    def __len__(self) -> int:
        return declared_length(self, self.length)


def warn_of_links(path: str, names: list[str], remedy: str) -> None:
    """Links are skipped, as in tar archives. What one stores is the name of its target, not the content."""
    if names:
        warnings.warn(
            f"The archive {shown(path)} holds links, which are skipped: {len(names)} in all, starting with "
            f"{names[0]!r}. To store their contents, make the archive {remedy}.",
            stacklevel=1,
        )


def member_path(archive_path: str, name: str) -> str:
    """The path of a member. It stays below the archive's, since caches and savers write to such paths."""
    return os.path.join(archive_path, posixpath.normpath("/" + name).lstrip("/"))
