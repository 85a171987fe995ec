"""Groups members into samples: the `webdataset` pipe, and the same for the batches of one archive."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice, starmap
from operator import itemgetter
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import type_names
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.tar.headers import key_length
from torchdata.datapipes.iter.tar.reader import Batch, ShardInfo

# How many samples are remembered, to find one that returns. Then the second quarter of them is forgotten.
REMEMBERED = 1 << 18
# More members than this, each with a dot inside its extension, are refused as one sample.
_MOST_DOTTED_MEMBERS = 100


class MemberPath(str):
    """A member's path that tells `webdataset` more of the member, whatever stages lie between the two."""

    shard: ShardInfo | None
    is_metadata = False

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def member_path(path: str, shard: ShardInfo | None, extension: str) -> MemberPath:
    result = MemberPath(path)
    result.shard = shard
    if not extension:
        result.is_metadata = True
    return result


class ScatteredSampleError(ValueError):
    """The files of a sample are not neighbours."""


def _check(sample: dict[str, Any], seen: dict[int, int], remembered: int) -> None:
    """Raise for a piece of a sample, or for merged ones. `seen` has the hashes of earlier keys and their extensions."""
    key, extensions = sample["__key__"], hash(frozenset(sample))
    # With the same extensions it is a whole sample again, as when a shard comes twice.
    if seen.setdefault(hash(key), extensions) != extensions:
        raise ScatteredSampleError(
            f"webdataset got more files of {shown_key(key)!r} after those of other samples. The files of a sample "
            "must be neighbours: write the shard with `tar --sort=name`, or read it with TarSamples, which gathers "
            "them in a shard that it has scanned. A sample's name ends at the first dot of its files' names."
        )
    if len(seen) >= remembered:
        for old in list(islice(seen, remembered // 4, remembered // 2)):
            del seen[old]
    if len(sample) > _MOST_DOTTED_MEMBERS + 1 and all(name.count(".") > 1 for name in list(sample)[1:]):
        raise ValueError(
            f"webdataset would make one sample, {shown_key(key)!r}, of {len(sample) - 1} files such as "
            f"{list(sample)[1]!r}, since a sample's name ends at the first dot. If they are separate samples, rename "
            "them, as from cat.1.jpg to cat_1.jpg. If they are one, give it a file with one dot, such as cat.json."
        )


def _grouped(
    members: Iterable[tuple[str, str, Any]], folder: str, shard: ShardInfo | None, remembered: int
) -> Iterator[dict[str, Any]]:
    """The samples of one archive's (stem, extension, value) triples. They are checked unless `remembered` is 0."""
    sample: dict[str, Any] = {}
    seen: dict[int, int] = {}
    sample_stem = None
    for stem, extension, member in members:
        if not extension:
            continue
        if stem == sample_stem or (stem := stem.replace("\\", "/")) == sample_stem:
            if extension in sample:
                raise ValueError(
                    f"webdataset got {shown_key(folder + stem + extension)!r} twice in one sample. Give the files of "
                    "an archive distinct names."
                )
            sample[extension] = member
            continue
        if sample:
            if remembered:
                _check(sample, seen, remembered)
            yield sample
        sample, sample_stem = {"__key__": folder + stem, extension: member}, stem
    # `load_from_tar` has warned of a sample that damage may have cut.
    if sample and (shard is None or shard.cut_key != sample["__key__"]):
        if remembered:
            _check(sample, seen, remembered)
        yield sample


def samples_of(
    shard: ShardInfo, batches: Generator[Batch, None, None], remembered: int = REMEMBERED
) -> Generator[dict[str, Any], None, None]:
    """What `webdataset` makes of one archive's members, but quicker, since their names are already split."""
    remembered = 0 if shard.known.is_checked else remembered
    with closing(batches):
        members: Any = chain.from_iterable(starmap(zip, batches))
        yield from _grouped(members, shard.folder.replace("\\", "/"), shard, remembered)
    shard.known.is_checked = shard.cut_key is None


def _split(items: Iterable[Any]) -> Iterator[tuple[ShardInfo | None, tuple[str, str, Any]]]:
    for item in items:
        if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
            raise TypeError(
                "webdataset takes (path, value) pairs whose path is a str, as load_from_tar yields them, "
                f"but got {type_names(item)}."
            )
        path, value = item
        cut, is_plain = key_length(path), type(path) is not MemberPath
        if cut < len(path) and (is_plain or not path.is_metadata):
            yield None if is_plain else path.shard, (path[:cut], path[cut:], value)


@functional_datapipe("webdataset")
class WebDataset(Stage[dict[str, Any]], sized=False):
    """Groups neighbouring (path, value) pairs whose paths differ only in their extension into one dictionary.

    >>> files = [("s.tar/cat.jpg", "picture"), ("s.tar/cat.seg.png", "mask"), ("s.tar/dog.jpg", "photo")]
    >>> list(IterableWrapper(files).webdataset())
    [{'__key__': 's.tar/cat', '.jpg': 'picture', '.seg.png': 'mask'}, {'__key__': 's.tar/dog', '.jpg': 'photo'}]

    The extension starts at the first dot of the file's name. Files without one are ignored, and so are hidden files,
    such as the `._cat.jpg` that macOS adds, and an archive's top folders named like `__meta__`. After
    `load_from_tar(on_error="warn")`, a sample that damage may have cut is dropped.

    It raises `ValueError` if the files of a sample are not neighbours, if a path comes twice in a sample, and if names
    such as `cat.0.jpg`, `cat.1.jpg` would merge more than 100 files into one.
    """

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]]) -> None:
        self.source_datapipe = source_datapipe

    def declare_traits(self) -> Traits:
        return Traits(fuses=lambda reader: getattr(reader, "_samples_by_shard", None), settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for shard, members in groupby(_split(items), itemgetter(0)):
            yield from _grouped(map(itemgetter(1), members), "", shard, REMEMBERED)
