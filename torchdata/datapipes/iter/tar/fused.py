"""Fast path: `load_from_tar().webdataset()` as one loop, over names that are already split."""

from collections.abc import Iterable, Iterator
from typing import Any

from torchdata.datapipes.iter.tar.loader import TarArchiveLoader
from torchdata.datapipes.iter.tar.samples import WebDataset


def tar_samples(loader: TarArchiveLoader, grouper: WebDataset, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The samples of `grouper.process_items(loader.process_items(items))`."""
    for samples in loader._samples_by_shard(items):
        yield from samples
