"""Turns paths, folders, globs, URLs and brace patterns into a list of shards."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.stores import glob_urls, list_urls
from torchdata.datapipes.iter.items.shard_names import Pattern
from torchdata.datapipes.iter.shards.index import split_location

Location = str | os.PathLike[str]

MAX_SHARDS = 5_000_000
TAR_SUFFIXES = (
    *(".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.lzma", ".tar.zst", ".tar.zstd", ".tar.lz4"),
    *(".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
)
_THREAD_SAFE = {"http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "webhdfs"}
_WILDCARD = re.compile(r"[*?[]")


def is_local(location: str) -> bool:
    return "://" not in location


def is_http(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def allows_threads(location: str) -> bool:
    """Whether several threads may use the client of this store at once, as they may not with FTP or SFTP."""
    return is_local(location) or location.partition("://")[0].lower() in _THREAD_SAFE


def options_for(location: str, shard: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """`options` if `location` is in the store of `shard`. They may hold credentials, which no other host should get."""
    parts = 3 if is_http(location) else 1
    return options if not is_local(location) and location.split("/")[:parts] == shard.split("/")[:parts] else {}


def patterns_in(shards: Any, pipe: str = "TarSamples") -> list[str]:
    """The `shards` argument of the pipe named `pipe`, as a list of strings."""
    if isinstance(shards, (str, os.PathLike)):
        shards = [shards]
    if not isinstance(shards, Iterable) or isinstance(shards, bytes):
        raise TypeError(f"{pipe}' `shards` must be a path or URL, or a list of them, not {type(shards).__name__}.")
    patterns = []
    for pattern in shards:
        if not isinstance(pattern, (str, os.PathLike)):
            raise TypeError(f"{pipe}' `shards` must hold paths or URLs, but has a {type(pattern).__name__}.")
        patterns.append(text := os.fsdecode(pattern))
        if not text or "\0" in text:
            raise ValueError(f"{pipe}' `shards` has a name that is empty or holds a null character.")
        if text.startswith("pipe:"):
            raise ValueError(f"{pipe} runs no `pipe:` commands. Give it URLs, such as s3://bucket/train/.")
        _check_number(len(patterns), pipe)
    # A set has another order in each process.
    return sorted(patterns) if isinstance(shards, (set, frozenset)) else patterns


def _check_number(count: int, pipe: str) -> None:
    if count > MAX_SHARDS:
        raise ValueError(f"{pipe} takes at most {MAX_SHARDS:,} shards, but `shards` stands for more.")


def find_shards(
    patterns: list[str], options: Mapping[str, Any], suffixes: tuple[str, ...] = TAR_SUFFIXES, pipe: str = "TarSamples"
) -> list[str]:
    """The shards in the order given. Those of one folder or glob are sorted by name.

    A folder is listed for the files that end in one of `suffixes`, which are in lower case, with the most usual first.
    Each folder and glob must find a shard, but of globs that differ only in their suffix, one is enough.
    """
    shards: list[str] = []
    for text in patterns:
        names: Iterable[str] = [text]
        if ("{" in text or "::" in text) and not (is_local(text) and os.path.exists(text)):
            names = pattern = Pattern(text)
            _check_number(len(shards) + pattern.count(), pipe)
        empty, found = [], set()
        for name in names:
            files = _shards_at(name, options, suffixes, pipe)
            shards += files
            if not files:
                empty.append(name)
            elif _WILDCARD.search(name):
                found.add(_without_suffix(name))
        for name in empty:
            if _without_suffix(name) not in found:
                raise FileNotFoundError(
                    f"{pipe} finds no shards at {shown(name)}. Of a folder it takes the files named like "
                    f"0{suffixes[0]}. For subfolders or other names, give a glob such as 'data/**/*{suffixes[0]}'."
                )
        _check_number(len(shards), pipe)
    if not shards:
        raise ValueError(f"{pipe}' `shards` is empty.")
    return shards


def _without_suffix(name: str) -> str:
    return re.sub(r"(?:\.[A-Za-z]\w*)+\Z", "", name)


def _shards_at(name: str, options: Mapping[str, Any], suffixes: tuple[str, ...], pipe: str) -> list[str]:
    if name.startswith(("~", "file://")):
        name = os.path.expanduser(name.removeprefix("file://"))
    is_glob = _WILDCARD.search(name) is not None
    if not is_glob and name.lower().endswith(suffixes):
        return [name]
    if is_http(name):
        if not (file_name := split_location(name)[1]) or "*" in file_name:
            raise ValueError(
                f"{pipe} cannot list {shown(name)}, since HTTP has no listings. "
                f"Name the shards, as in https://host/train-{{000..127}}{suffixes[0]}."
            )
        return [name]
    files = _local_files(name, is_glob) if is_local(name) else _remote_files(name, is_glob, options)
    if files is None:
        return [name]
    if not is_glob or name.endswith("*") or os.path.isdir(name):
        files = [file for file in files if file.lower().endswith(suffixes)]
    # Hidden files include the `._0.tar` that macOS writes, and shards that are still being written.
    return sorted(file for file in files if not split_location(file)[1].startswith("."))


def _local_files(name: str, is_glob: bool) -> list[str] | None:
    """The files in a folder or that match a glob, or None if `name` can only be one file."""
    if os.path.isdir(name):
        paths = [os.path.join(name, entry) for entry in os.listdir(name)]
    elif is_glob and not os.path.exists(name):
        paths = glob.glob(name, recursive=True)
    else:
        return None
    # A listing tells which of its entries are folders, which spares a network mount a request for each shard.
    folders = set()
    for parent in set(map(os.path.dirname, paths)):
        with os.scandir(parent or ".") as entries:
            folders |= {(parent, entry.name) for entry in entries if entry.is_dir()}
    # A broken link stays, so that it is an error and not a missing shard.
    return [path for path in paths if os.path.split(path) not in folders and not path.endswith(os.sep)]


def _remote_files(name: str, is_glob: bool, options: Mapping[str, Any]) -> list[str] | None:
    may_be_a_file = "*" not in name and not name.endswith("/")
    try:
        files = glob_urls(name, options) if is_glob else []
        if not files and "*" not in name:
            files = [file for file in list_urls(name, options) if file != name]
    except PermissionError:
        # Permission to read is enough for a file.
        if may_be_a_file:
            return None
        raise
    return None if may_be_a_file and not files else files
