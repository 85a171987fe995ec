"""Groups members into samples: the `webdataset` pipe, and a quicker loop for the members of one archive."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.pairs import type_names
from torchdata.datapipes._io.redaction import shown, shown_key
from torchdata.datapipes._traits import Traits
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


# How many samples `SampleCheck` remembers. Once it is full, it forgets the second quarter of them.
_REMEMBERED = 1 << 14
# More members than this, each with a dot inside its extension, were probably meant to be as many samples.
_MOST_DOTTED_MEMBERS = 9
# So were more members than this in any case.
_MOST_MEMBERS = 1000
_MOST_CHECKED_SHARDS = 1 << 16


class Checked:
    """The kinds of warning that a pipe has given, and a hash for each version of a shard that needs no more checks."""

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self.shards: set[int] = set()


class SampleCheck:
    """Warns of samples that are probably not what their maker meant. `warned` has the warnings already given."""

    def __init__(self, warned: set[str]) -> None:
        self._warned = warned
        self._warned_folder: str | None = None
        # For the hash of each key, that of its extensions.
        self._seen: dict[int, int] = {}

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)

    def repeated(self, key: str, extension: str) -> None:
        """Note that a member has come twice in a row."""
        # The second sample of this key is explained by the warning below.
        self._seen.pop(hash(key), None)
        folder, _, name = (key + extension).rpartition("/")
        if folder != self._warned_folder:
            self._warned_folder = folder
            warnings.warn(
                f"webdataset got {name!r} twice in {shown(folder)}. Each repeated member starts another sample with "
                "the same key. Give the members of an archive distinct names.",
                stacklevel=1,
            )

    def look_at(self, sample: dict[str, Any]) -> None:
        seen, extensions = self._seen, hash(tuple(sample))
        # With the same extensions it is a whole sample again, as when files are listed twice.
        if seen.setdefault(hash(sample["__key__"]), extensions) != extensions:
            self._warn_once(
                "split",
                f"webdataset got more files of {shown_key(sample['__key__'])!r} after those of other samples, so "
                "samples fall apart. The files of a sample must be neighbours: write the shard with "
                "`tar --sort=name`. A sample's name ends at the first dot of its files' names.",
            )
        if len(seen) >= _REMEMBERED:
            for key in list(islice(seen, _REMEMBERED // 4, _REMEMBERED // 2)):
                del seen[key]
        if len(sample) > _MOST_DOTTED_MEMBERS + 1:
            names = list(sample)[1:]
            if len(names) > _MOST_MEMBERS or all(name.count(".") > 1 for name in names):
                self._warn_once(
                    "merged",
                    f"webdataset made one sample, {shown_key(sample['__key__'])!r}, of {len(names)} files "
                    f"({names[0]!r}, {names[1]!r}, ...), since a sample's name ends at the first dot. If they are "
                    "separate samples, rename them, as from cat.1.jpg to cat_1.jpg.",
                )


def samples_of(
    shard: ShardInfo, batches: Generator[Batch, None, None], checked: Checked
) -> Generator[dict[str, Any], None, None]:
    """What `webdataset` makes of one archive's members, but quicker, since their names are already split."""
    folder, check = shard.folder.replace("\\", "/"), SampleCheck(checked.warned)
    sample: dict[str, Any] = {}
    sample_stem, is_new = None, True
    with closing(batches):
        for batch in batches:
            is_new = shard.identity not in checked.shards
            for stem, extension, member in zip(*batch, strict=True):
                if not extension:
                    continue
                if stem == sample_stem or (stem := stem.replace("\\", "/")) == sample_stem:
                    if extension not in sample:
                        sample[extension] = member
                        continue
                    check.repeated(folder + stem, extension)
                    yield sample
                elif sample:
                    if is_new:
                        check.look_at(sample)
                    yield sample
                sample, sample_stem = {"__key__": folder + stem, extension: member}, stem
    if is_whole(sample, shard):
        if is_new:
            check.look_at(sample)
        yield sample
    if shard.identity is not None and len(checked.shards) < _MOST_CHECKED_SHARDS:
        checked.shards.add(shard.identity)


@functional_datapipe("webdataset")
class WebDataset(Stage[dict[str, Any]], sized=False):
    """Groups neighbouring (path, value) pairs whose paths differ only in their extension into one dictionary.

    >>> files = [("s.tar/cat.jpg", "picture"), ("s.tar/cat.seg.png", "mask"), ("s.tar/dog.jpg", "photo")]
    >>> list(IterableWrapper(files).webdataset())
    [{'__key__': 's.tar/cat', '.jpg': 'picture', '.seg.png': 'mask'}, {'__key__': 's.tar/dog', '.jpg': 'photo'}]

    The extension starts at the first dot of the file's name. Files without one are ignored, and so are hidden files,
    such as the `._cat.jpg` that macOS adds. A path that comes twice starts another sample, with a warning. After
    `load_from_tar(on_error="warn")`, a sample that damage may have cut is dropped.

    It warns once if the files of a sample are not neighbours, and once if names such as `cat.0.jpg`, `cat.1.jpg`
    merge many files into one sample.
    """

    _run_state = ("_warned",)
    _warned: set[str] | None = None

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]]) -> None:
        self.source_datapipe = source_datapipe

    def declare_traits(self) -> Traits:
        return Traits(fuses=lambda reader: getattr(reader, "_samples_by_shard", None), settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
        sample: dict[str, Any] = {}
        sample_key = sample_shard = None
        self._warned = warned = self._warned or set()
        check = SampleCheck(warned)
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
                    check.repeated(key, extension)
                    yield sample
                elif is_whole(sample, sample_shard):
                    check.look_at(sample)
                    yield sample
                if shard is not sample_shard:
                    check = SampleCheck(warned)
                sample, sample_key, sample_shard = {"__key__": key}, key, shard
            sample[extension] = value
        if is_whole(sample, sample_shard):
            check.look_at(sample)
            yield sample
