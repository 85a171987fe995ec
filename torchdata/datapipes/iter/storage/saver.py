"""Saves items as local files."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._io.writing import destination, replacing, write_data, write_mode
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.lengths import SameLength


@functional_datapipe("save_to_disk")
class Saver(SameLength[str]):
    """Write each `(name, data)` pair to the file `filepath_fn(name)`, or `name`, and yield that path.

    >>> list(IterableWrapper([("a", "text")]).save_to_disk(filepath_fn="out/{}.txt".format))
    ['out/a.txt']

    The data is text, bytes or a stream. Missing folders are made. A file gets its name only once it is whole, so a
    failed write leaves the earlier file as it was.
    """

    def __init__(
        self, source_datapipe: IterDataPipe, mode: str = "w", filepath_fn: Callable[[Any], Any] | None = None
    ) -> None:
        self.source_datapipe = source_datapipe
        self.mode = write_mode(mode)
        self.fn = filepath_fn

    def declare_traits(self) -> Traits:
        return Traits(writes=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for item in items:
            path, data = destination(item, self.fn, self)
            with replacing(path) as draft, open(draft, self.mode) as file:
                write_data(file, data, self.mode, path)
            yield path
