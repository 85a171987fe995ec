"""What the archive loaders share."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.member import Chunks, naming
from torchdata.datapipes._io.pairs import open_streams
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.tar.headers import normalized
from torchdata.datapipes.iter.tar.links import followed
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


def files_of(
    path: str, entries: list[tuple[str, Any]], is_link: Callable[[Any], bool], content: Callable[[str, Any], Chunks]
) -> Iterator[tuple[str, Any]]:
    """The path and entry of each (name, entry). A symbolic link gets its target's entry, or None if there is none.

    The paths stay below the archive's, since caches and savers write to such paths.
    """
    entries = [(normalized(name), entry) for name, entry in entries]
    # What a link stores as its content is the name of its target.
    with naming(path):
        links = {name: os.fsdecode(next(content(path, entry), b"")) for name, entry in entries if is_link(entry)}
    targets = followed(links, {name: entry for name, entry in entries if not is_link(entry)})
    for name, entry in entries:
        if not is_link(entry):
            yield os.path.join(path, name), entry
        elif name in targets:
            yield os.path.join(path, name), targets[name]


def missing_target(path: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"Cannot read {shown(path)}: it is a link to a file that the archive lacks. Filter it out, or make the archive "
        "with files in place of links."
    )
