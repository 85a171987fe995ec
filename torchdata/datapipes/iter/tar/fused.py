"""Fast path: `load_from_tar().webdataset()` as one loop, over names that are already split."""

from collections.abc import Iterable, Iterator
from typing import Any

from torchdata.datapipes.iter.tar.loader import TarArchiveLoader
from torchdata.datapipes.iter.tar.samples import WebDataset, is_whole, warn_of_duplicate


def tar_samples(loader: TarArchiveLoader, grouper: WebDataset, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Equal to `grouper.process_items(loader.process_items(items))` in items, order, warnings and errors."""
    if type(loader) is not TarArchiveLoader or type(grouper) is not WebDataset:
        yield from grouper.process_items(loader.process_items(items))
        return
    sample: dict[str, Any] = {}
    sample_key = sample_visit = warned_folder = None
    for folder, visit, batch in loader._batches(items):
        for stem, extension, member in zip(*batch, strict=True):
            if not extension:
                continue
            key = (folder + stem).replace("\\", "/")
            if key == sample_key and visit is sample_visit:
                if extension not in sample:
                    sample[extension] = member
                    continue
                warned_folder = warn_of_duplicate(key, extension, warned_folder)
            if sample and (sample_visit is None or is_whole(sample, sample_visit)):
                yield sample
            sample, sample_key, sample_visit = {"__key__": key, extension: member}, key, visit
    if is_whole(sample, sample_visit):
        yield sample
