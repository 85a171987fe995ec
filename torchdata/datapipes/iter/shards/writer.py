"""Writes samples to WebDataset tar shards, each with its index."""

import glob
import multiprocessing
import os
import posixpath
import re
import string
import sys
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import takewhile
from typing import IO, Any, NamedTuple

from torch.utils.data import functional_datapipe

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.compression import compressor
from torchdata.datapipes._io.redaction import shown, shown_key
from torchdata.datapipes._io.stores import glob_urls, open_source
from torchdata.datapipes._ranks import rank_and_world_size, worker_and_count
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.shards.format import Count, Scan
from torchdata.datapipes.iter.shards.index import ShardIndex, crc32, index_location, keys_location
from torchdata.datapipes.iter.shards.indexing import draft_of, save_index
from torchdata.datapipes.iter.shards.locations import is_http, is_local
from torchdata.datapipes.iter.tar.headers import MAX_NAME_CHARACTERS, is_meta_name
from torchdata.datapipes.utils.arguments import as_bound
from torchdata.datapipes.utils.encoding import encode_sample, is_metadata
from torchdata.datapipes.utils.extensions import COMPRESSION_OF_EXTENSION, Handlers, checked_handlers

_COMPRESSIONS = COMPRESSION_OF_EXTENSION | {"tgz": "gzip", "tbz2": "bz2", "txz": "xz", "tzst": "zstd", "zstd": "zstd"}
_UP_TO_ARCHIVE = re.compile(r"(?is).*\.(?:tar(?:\.\w+)?|tgz|tbz2?|txz|tzst|zip|rar)/")
_URL = re.compile(r"\w[\w+.:-]+:/")
_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)
# Fixed, so that the same samples give the same bytes. It is the start of 2000, since GNU tar warns of the year 1970.
_MODIFIED = 946_684_800
_COMPARE_BYTES = 1 << 22


class _Sample(NamedTuple):
    # Its members' names without their extensions. None for a sample without a key.
    stem: str | None
    members: dict[str, bytes]


def _stem_of(key: Any) -> str:
    """A key less the archive that it came from, and so less any credentials."""
    text = str(key).replace("\\", "/")
    is_url = _URL.match(text)
    # A URL's query may hold slashes, so then only the last part is known to come from the member's name.
    if (archive := _UP_TO_ARCHIVE.match(text)) and not (is_url and "?" in text):
        text = text[archive.end() :]
    elif is_url:
        text = text.rpartition("/")[2]
    stem = posixpath.normpath("/" + text).lstrip("/")
    name = stem.rpartition("/")[2]
    if not name or "." in name or "\0" in stem:
        raise ValueError(
            f"save_to_shards cannot name a sample {shown_key(key)!r}. Readers end a key at the first dot of a file's "
            "name, so the last part of `__key__` must not be empty or hold a dot. Replace dots, say with '_'."
        )
    return stem


def _members_of(fields: Mapping[str, Any]) -> dict[str, bytes]:
    key = shown_key(fields.get("__key__"))
    members = {"." + name.removeprefix("."): data for name, data in fields.items() if not is_metadata(name)}
    if not members:
        raise ValueError(f"save_to_shards got the sample {key!r} with no field to store. Filter it out.")
    # The webdataset library reads extensions in lower case.
    distinct = {name.lower() for name in members if name != "." and not re.search(r"[/\\\0]", name)}
    if len(distinct) < len(names := [name for name in fields if not is_metadata(name)]):
        raise ValueError(
            f"save_to_shards cannot store the fields {names} of sample {key!r}. They become extensions, so they must "
            "hold no slash, and differ in more than letter case and a leading dot."
        )
    return members


def _blocks_of(stem: str, members: dict[str, bytes]) -> list[bytes]:
    blocks: list[bytes] = []
    for extension, data in members.items():
        # Readers pass over a top folder named like `__meta__`, unless "./" comes before it.
        info = tarfile.TarInfo(f"./{name}" if is_meta_name(name := stem + extension) else name)
        if len(info.name) > MAX_NAME_CHARACTERS:
            raise ValueError(
                f"The name {info.name[:80]!r}... has more than {MAX_NAME_CHARACTERS} characters. Shorten its key."
            )
        info.size, info.mtime = len(data), _MODIFIED
        blocks += info.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % tarfile.BLOCKSIZE)
    return blocks


class _Shard:
    """A tar that is being written."""

    def __init__(self, file: IO[bytes], location: str, number: int) -> None:
        compression = _COMPRESSIONS.get(location.rpartition(".")[2].lower())
        self._file, self._number = file, number
        self._compressor = compressor(compression) if compression else None
        # For each sample's name, the checksum of all that is stored before it.
        self._stems: dict[str, int] = {}
        self._stored_bytes = self._tar_bytes = self._checksum = 0
        self.offsets: list[int] = []

    def _write(self, data: bytes) -> None:
        self._tar_bytes += len(data)
        self._store(self._compressor.compress(data) if self._compressor else data)

    def _store(self, data: bytes) -> None:
        self._stored_bytes += self._file.write(data)
        self._checksum = crc32(data, self._checksum)

    def add(self, sample: _Sample, max_bytes: int) -> bool:
        """Write `sample`, unless the shard has no room for it. The first sample always goes in."""
        stem = sample.stem or f"{self._number:06d}_{len(self.offsets):06d}"
        # Readers would merge samples of one name. In a folder, the later one keeps its own name.
        while stem in self._stems:
            stem = f"{len(self.offsets)}/{stem}"
        blocks = _blocks_of(stem, sample.members)
        if self.offsets and self._tar_bytes + sum(map(len, blocks)) + len(_END_MARKER) > max_bytes:
            return False
        self._stems[stem] = self._checksum
        self.offsets.append(self._tar_bytes)
        for block in blocks:
            self._write(block)
        return True

    def finish(self) -> Scan:
        self._write(_END_MARKER)
        if self._compressor:
            self._store(self._compressor.flush())
        count = Count(len(self.offsets), self._stored_bytes, int(not self._compressor), self._tar_bytes, self._checksum)
        checksums = [*self._stems.values(), self._checksum][1:]
        return Scan(ShardIndex(count, self.offsets, checksums) if count.unit else ShardIndex(count), list(self._stems))


def _checked_pattern(pattern: Any) -> str:
    if not isinstance(pattern, (str, os.PathLike)):
        raise TypeError(f"save_to_shards' `pattern` must be a path or URL, but got {type(pattern).__name__}.")
    text = os.path.expanduser(os.fsdecode(pattern))
    try:
        is_numbered = len({text.format(number) for number in (0, 1, 10**9, 10**9 + 1)}) == 4
    except (ValueError, LookupError, AttributeError, TypeError):
        is_numbered = False
    if not is_numbered:
        raise ValueError(
            "save_to_shards' `pattern` needs one place for the shard's number, as in 'train-{:06d}.tar', but got "
            f"{shown(text)!r}."
        )
    if is_http(text) or text.startswith("pipe:"):
        raise ValueError(
            "save_to_shards cannot write to HTTP or to a `pipe:` command. Give a local path or a store's URL, such as "
            "'s3://bucket/train-{:06d}.tar'."
        )
    return text


@functional_datapipe("save_to_shards")
class ShardSaver(Stage[str]):
    """Writes samples to WebDataset tar shards, and yields each shard's path once it is whole.

    >>> samples = IterableWrapper([{"__key__": f"{n}", ".txt": "a cat", ".cls": n} for n in range(5)])
    >>> list(samples.save_to_shards("train-{:06d}.tar", max_samples=3))
    ['train-000000.tar', 'train-000001.tar']

    Samples are dicts as `webdataset()` or `decode_sample` gives them, and `encode_sample` encodes their fields. Each
    shard gets an index for `TarSamples`. Ranks and workers take turns at the numbers, so no two write one name.

    Args:
        pattern: a path or URL with a place for the shard's number. Suffixes such as `.gz` and `.zst` compress.
        max_bytes: the most that a shard may hold before compression. A larger sample gets a shard of its own.
        max_samples: the most samples in a shard.
        handlers: maps extensions to functions that turn a value into bytes.
        overwrite: whether to replace an older data set at `pattern`, once all of the input has been read. It needs a
            single writing process. Otherwise an old shard that differs or is left over is a `FileExistsError`.
        storage_options: for the client of the store.
    """

    _unlisted = ("pattern", "storage_options")
    # The rank and world size of the process that last pickled this pipe. A spawned worker has no process group.
    _rank = (0, 1)

    def __init__(
        self,
        source_datapipe: Iterable[Mapping[str, Any]],
        pattern: str | os.PathLike[str],
        *,
        max_bytes: float | None = 2**30,
        max_samples: int | None = None,
        handlers: Handlers | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.pattern = _checked_pattern(pattern)
        self.max_bytes = as_bound("save_to_shards", "max_bytes", float("inf") if max_bytes is None else max_bytes)
        self.max_samples = None if max_samples is None else as_bound("save_to_shards", "max_samples", max_samples)
        self.handlers = checked_handlers("save_to_shards", handlers)
        self.overwrite = overwrite
        self.storage_options = dict(storage_options or {})

    def declare_traits(self) -> Traits:
        return Traits(numbers=True, writes=True, functions=tuple(filter(None, self.handlers.values())))

    def _rank_and_world_size(self) -> tuple[int, int]:
        live = rank_and_world_size()
        return live if live[1] > 1 or multiprocessing.parent_process() is None else self._rank

    def __getstate__(self) -> Any:
        self._rank = self._rank_and_world_size()
        return super().__getstate__()

    def _numbers(self) -> range:
        # A number's remainder is its rank, so ranks with different numbers of workers do not meet either.
        (rank, world_size), (worker, workers) = self._rank_and_world_size(), worker_and_count()
        return range(worker * world_size + rank, sys.maxsize, workers * world_size)

    def _samples(self, items: Iterable[Any]) -> Iterator[_Sample]:
        for item in items:
            fields = encode_sample(item, self.handlers)
            key = fields.get("__key__")
            yield _Sample(None if key is None else _stem_of(key), _members_of(fields))

    def _exists(self, location: str) -> bool:
        if is_local(location):
            return os.path.exists(location)
        try:
            open_source(location, self.storage_options).close()
        except (FileNotFoundError, PermissionError):
            # A store that only lets us write refuses to say.
            return False
        return True

    def _old_numbers(self) -> set[int]:
        """Those of this process's numbers that an earlier run has written."""
        parts = list(string.Formatter().parse(self.pattern))
        wildcard = "".join(glob.escape(text) + "*" * (field is not None) for text, field, *_ in parts)
        found, numbers = set(), self._numbers()
        with suppress(PermissionError, FileNotFoundError):
            found = set(glob.glob(wildcard) if is_local(self.pattern) else glob_urls(wildcard, self.storage_options))
        digits = (re.match(r" *\d+", name[len(parts[0][0]) :]) for name in found)
        listed = {int(match[0]) for match in digits if match and self.pattern.format(int(match[0])) in found}
        # A store may refuse to list, and a pattern may not be decimal. Asking for each number finds all before a gap.
        asked = takewhile(lambda number: number in listed or self._exists(self.pattern.format(number)), numbers)
        return {number for number in (*listed, *asked) if number in numbers}

    def _may_replace(self) -> bool:
        # One of several writers cannot know whether another still reads the old shards, or will fail.
        return self.overwrite and self._numbers().step == 1

    def _in_the_way(self, location: str, problem: str) -> FileExistsError:
        remedy = "Delete the old shards or choose another `pattern`"
        if not self.overwrite:
            remedy += ", or pass `overwrite=True`"
        elif not self._may_replace():
            remedy += ", since `overwrite=True` cannot replace them safely from several workers or ranks"
        return FileExistsError(f"{shown(location)} {problem}. {remedy}.")

    def _refuse_to_replace(self, location: str, draft: str) -> None:
        """Equal content is no loss, so a job that was interrupted can simply be run again."""
        if self._may_replace() or not self._exists(location):
            return
        with closing(open_source(location, self.storage_options)) as old, open(draft, "rb") as new:
            size = os.path.getsize(draft)
            offsets = range(0, size, _COMPARE_BYTES)
            if old.size == size and all(old.pread(_COMPARE_BYTES, at) == new.read(_COMPARE_BYTES) for at in offsets):
                return
        raise self._in_the_way(location, "exists, and holds other data than save_to_shards would write")

    @contextmanager
    def _written(self, number: int, first: _Sample, samples: Iterator[_Sample]) -> Iterator[_Sample | None]:
        """Write one shard, and publish it as the block ends. Gives the sample that it had no room for, if any."""
        location = self.pattern.format(number)
        waiting: _Sample | None = first
        with draft_of(location, self.storage_options) as draft:
            with open(draft, "wb") as file:
                shard = _Shard(file, location, number)
                while waiting is not None and shard.add(waiting, self.max_bytes):
                    waiting = None if len(shard.offsets) == self.max_samples else next(samples, None)
                scan = shard.finish()
            self._refuse_to_replace(location, draft)
            # Many shards may wait here, and a compressor can hold a hundred megabytes.
            del shard, first
            yield waiting
        save_index(index_location(location), scan, self.storage_options)

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        numbers, samples, waiting = iter(self._numbers()), self._samples(items), None
        old, paths = self._old_numbers(), []
        # The input may be the old data set itself, so its shards stay until the input has ended without an error.
        replaces = bool(old) and self._may_replace()
        with ExitStack() as drafts:
            while (waiting := waiting or next(samples, None)) is not None:
                waiting = drafts.enter_context(self._written(number := next(numbers), waiting, samples))
                old.discard(number)
                paths.append(self.pattern.format(number))
                if not replaces:
                    drafts.close()
                    yield paths.pop()
            left_over = [self.pattern.format(number) for number in sorted(old)]
            # We delete nothing from a store. An empty input is more likely a mistake than a wish to delete all shards.
            if left_over and not (replaces and paths and is_local(self.pattern)):
                raise self._in_the_way(left_over[0], "is left from an earlier run, and would pass for a new shard")
        for location in left_over:
            for path in location, index_location(location), keys_location(index_location(location)):
                with suppress(FileNotFoundError):
                    os.remove(path)
        yield from paths
