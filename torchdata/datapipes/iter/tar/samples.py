"""Groups members into samples: the `webdataset` pipe, and a quicker loop for the members of one archive."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import type_names
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.tar.headers import key_length
from torchdata.datapipes.iter.tar.reader import Batch, ShardInfo


class MemberPath(str):
    """A member's path that also tells `webdataset` which archive it is from, whatever stages lie between the two."""

    shard: ShardInfo

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def member_path(path: str, shard: ShardInfo) -> MemberPath:
    result = MemberPath(path)
    result.shard = shard
    return result


def is_whole(sample: dict[str, Any], shard: ShardInfo | None) -> bool:
    """False for no sample, and for one that damage may have cut, of which `load_from_tar` has warned."""
    return bool(sample) and (shard is None or shard.cut_key != sample["__key__"])


def warn_of_duplicate(key: str, extension: str, warned_folder: str | None) -> str:
    """Warn unless the last warning was about the same folder. Returns the folder."""
    folder, _, name = (key + extension).rpartition("/")
    if folder != warned_folder:
        warnings.warn(
            f"webdataset got {name!r} twice in {shown(folder)}. Each repeated member starts another sample with the "
            "same key. Give the members of an archive distinct names.",
            stacklevel=1,
        )
    return folder


def samples_of(shard: ShardInfo, batches: Generator[Batch, None, None]) -> Generator[dict[str, Any], None, None]:
    """What `webdataset` makes of one archive's members, but quicker, since their names are already split."""
    folder = shard.folder.replace("\\", "/")
    sample: dict[str, Any] = {}
    sample_stem = warned_folder = None
    with closing(batches):
        for batch in batches:
            for stem, extension, member in zip(*batch, strict=True):
                if not extension:
                    continue
                if stem == sample_stem or (stem := stem.replace("\\", "/")) == sample_stem:
                    if extension not in sample:
                        sample[extension] = member
                        continue
                    warned_folder = warn_of_duplicate(folder + stem, extension, warned_folder)
                if sample:
                    yield sample
                sample, sample_stem = {"__key__": folder + stem, extension: member}, stem
    if is_whole(sample, shard):
        yield sample


@functional_datapipe("webdataset")
class WebDataset(Stage[dict[str, Any]]):
    """Groups neighbouring (path, value) pairs whose paths differ only in their extension into one dictionary.

    >>> files = [("s.tar/cat.jpg", "picture"), ("s.tar/cat.seg.png", "mask"), ("s.tar/dog.jpg", "photo")]
    >>> list(IterableWrapper(files).webdataset())
    [{'__key__': 's.tar/cat', '.jpg': 'picture', '.seg.png': 'mask'}, {'__key__': 's.tar/dog', '.jpg': 'photo'}]

    The extension starts at the first dot of the file's name. Files without one are ignored, and so are hidden files,
    such as the `._cat.jpg` that macOS adds. A path that comes twice starts another sample, with a warning. After
    `load_from_tar(on_error="warn")`, a sample that damage may have cut is dropped.
    """

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]]) -> None:
        self.source_datapipe = source_datapipe

    def process_items(self, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
        sample: dict[str, Any] = {}
        sample_key = sample_shard = warned_folder = None
        for item in items:
            if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
                raise TypeError(
                    "webdataset takes (path, value) pairs whose path is a str, as load_from_tar yields them, "
                    f"but got {type_names(item)}."
                )
            path, value = item
            cut = key_length(path)
            key, extension, shard = path[:cut].replace("\\", "/"), path[cut:], getattr(path, "shard", None)
            if not extension:
                continue
            same = key == sample_key and shard is sample_shard
            if not same or extension in sample:
                if same:
                    warned_folder = warn_of_duplicate(key, extension, warned_folder)
                if is_whole(sample, sample_shard):
                    yield sample
                sample, sample_key, sample_shard = {"__key__": key}, key, shard
            sample[extension] = value
        if is_whole(sample, sample_shard):
            yield sample
