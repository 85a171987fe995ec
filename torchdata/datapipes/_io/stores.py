"""Opens, lists and writes the files of any store, chosen by the URL.

HTTP goes through requests, and its `storage_options` are the arguments of `requests.get`. S3 goes through boto3, or
through s3fs if boto3 is missing or an option is known only to s3fs. All else goes through fsspec.

Any thread may call these functions. A missing file is a `FileNotFoundError`, and a refusal a `PermissionError`.
"""

import copy
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from torchdata.datapipes._io import fsspec_files, s3_client
from torchdata.datapipes._io.download import FileChanged, RemoteFile
from torchdata.datapipes._io.download import RangesIgnored as RangesIgnored
from torchdata.datapipes._io.http_client import HttpFile, new_session
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import Redaction, shown
from torchdata.datapipes._io.remote_sources import RemoteSource
from torchdata.datapipes._io.retries import Target, file_error
from torchdata.datapipes._optional import require

T = TypeVar("T")
Options = Mapping[str, Any] | None

# Clients are kept by their settings. Files are kept too, which saves repeating a redirect or a look-up for each range.
_clients: dict[str, Any] = {}
_files: dict[str, RemoteFile] = {}


class Part(NamedTuple):
    """Some bytes of a file, with the length of the whole file and a value that changes whenever the file does."""

    data: bytes
    # Both are None where the store does not tell them.
    size: int | None
    version: str | None


def read_range(
    location: str, options: Options, start: int, stop: int, version: str | None = None, *, is_checked: bool = False
) -> Part:
    """The bytes from `start` to `stop`, fetched on this thread. Fewer come back only at the end of the file.

    Raises `FileChanged` if `version` is given and the file now has another, and `RangesIgnored`, without downloading
    the file, if its store serves no ranges. If the caller checks the bytes itself, a server's replica with another
    version may serve them.
    """
    if "://" not in location:
        with open(location, "rb") as local:
            local.seek(start)
            data = local.read(max(min(stop, os.fstat(local.fileno()).st_size) - start, 0))
            status = os.fstat(local.fileno())
        part = Part(data, status.st_size, str(status.st_mtime))
    else:
        with file_errors():
            file = _files.get(repr((location, options, version))) if version else None
            file = file or remote_file(location, options, _kept(_clients, f"http {options}", PerProcess(new_session)))
            if is_checked and type(file) is HttpFile:
                file, version = copy.copy(file), None
                file.version = None
            file.version = file.version or version
            part = Part(file.read_range(start, stop), file.size, file.version)
        # An S3 file knows nothing that is worth keeping, and its client depends on the environment.
        if file.allows_threads and not isinstance(file, s3_client.S3File):
            _kept(_files, repr((location, options, file.version)), file, 4096)
    if version not in (None, part.version):
        raise FileChanged(f"{shown(location)} has changed while it was being read.")
    return part


def open_source(url: str, storage_options: Options = None, first_bytes: int = 1) -> RemoteSource:
    """The file at `url` as it is now. One request opens it, and more is fetched only when it is announced or read."""
    with file_errors():
        return RemoteSource.open(remote_file(os.fspath(url), storage_options), first_bytes)


def remote_file(url: str, options: Options, session: PerProcess[Any] | None = None) -> RemoteFile:
    options = options or {}
    if _is_http(url):
        return HttpFile(url, options, session)
    if (client := _s3(url, options)) is not None:
        return s3_client.S3File(client, url)
    if url.startswith("hf://") and not url.startswith("hf://buckets/"):
        return _hub_file(url, options, session)
    return fsspec_files.FsspecFile(url, options)


def _hub_file(url: str, options: Mapping[str, Any], session: PerProcess[Any] | None) -> HttpFile:
    """The Hub's file system lists a folder to open a file, and asks the Hub anew for each range. Both are limited."""
    hub = require("huggingface_hub", extra="huggingface", needed_by=f"Reading {shown(url)}")
    # One for all threads, since each would ask the Hub whether the repository exists.
    fs = _kept(_clients, f"hf {options}", PerProcess(lambda: hub.HfFileSystem(**options)))()
    place = Target(url, options).call(fs.resolve_path, url)
    revision = {"repo_type": place.repo_type, "revision": place.revision, "endpoint": fs.endpoint}
    headers = hub.utils.build_hf_headers(token=fs.token)
    return HttpFile(hub.hf_hub_url(place.repo_id, place.path_in_repo, **revision), {"headers": headers}, session)


def list_urls(folder: str, storage_options: Options = None) -> list[str]:
    """The sorted URLs of the files that are directly in `folder` now. A missing folder has none."""
    return _matching(os.fspath(folder).rstrip("/") + "/", "*", storage_options or {})


def glob_urls(pattern: str, storage_options: Options = None) -> list[str]:
    """The sorted URLs of the files that fit `pattern` now. `*`, `?` and `[]` stay within a folder; `**` does not."""
    pattern = os.fspath(pattern)
    fixed = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    return _matching(fixed, pattern[len(fixed) :], storage_options or {})


def publish_file(url: str, path: str, options: Mapping[str, Any]) -> None:
    """Store the local file at `path`, so that `url` appears whole or not at all."""
    if _is_http(url):
        raise ValueError(f"Cannot write {shown(url)}: HTTP is only for reading. Write to the store behind it.")
    if (client := _s3(url, options)) is not None:
        client.upload(url, path)
    else:
        with Redaction(url, options), open(path, "rb") as file:
            fsspec_files.save(url, file, "wb", options, {})


@contextmanager
def file_errors() -> Iterator[None]:
    """Turns the errors of clients that mean a missing or forbidden file into Python's own."""
    try:
        yield
    except Exception as error:
        if (kind := file_error(error)) is None or isinstance(error, kind):
            raise
        raise kind(str(error)) from error


def _matching(fixed: str, pattern: str, options: Mapping[str, Any]) -> list[str]:
    """The files whose URLs are `fixed`, taken as it stands, and then something that fits `pattern`."""
    if re.fullmatch("s3://[^/]*", fixed):
        raise ValueError(f"The bucket's name cannot be a pattern, as it is in {shown(fixed + pattern)!r}.")
    if _is_http(fixed):
        raise ValueError(f"Cannot list {shown(fixed)}: HTTP has no listings. Name the files, as in {{00..99}}.")
    if (client := _s3(fixed, options)) is not None:
        urls = client.urls(fixed, recursive="/" in pattern or "**" in pattern)
        return [url for url in urls if _fits(url[len(fixed) :].split("/"), pattern.split("/"))]
    # In a chain such as "zip://*.tar::s3://bucket/a.zip", the pattern ends with its link.
    pattern, separator, outer = pattern.partition("::")
    cut = fixed.rfind("/") + 1
    root, stem = (fixed[:cut] or ".") + separator + outer, fixed[cut:]
    target = Target(root, options)
    with file_errors():
        fs, folder = target.call(fsspec_files.locate, root, options)
        fs.invalidate_cache()
        names = target.call(_files_under, fs, folder, None if "**" in pattern else pattern.count("/") + 1)
    start = len(folder.strip("/"))
    tails = {name: name.lstrip("/")[start:].lstrip("/") for name in names if not name.endswith("/")}
    return sorted(
        fsspec_files.url_of(name, root, folder)
        for name, tail in tails.items()
        if tail and tail.startswith(stem) and _fits(tail[len(stem) :].split("/"), pattern.split("/"))
    )


def _files_under(fs: Any, folder: str, depth: int | None) -> list[str]:
    try:
        if depth != 1 and fsspec_files.is_asynchronous(fs):
            # An object store lists all subfolders at once.
            return list(fs.find(folder, maxdepth=depth))
        # Unlike `find`, this does not take a failed listing for an empty one.
        entries = fs.ls(folder, detail=True)
    except FileNotFoundError:
        return []
    names = [entry["name"] for entry in entries if entry["type"] != "directory"]
    for entry in entries if depth != 1 else ():
        if entry["type"] == "directory" and entry["name"].strip("/") != folder.strip("/"):
            names += _files_under(fs, entry["name"], depth and depth - 1)
    return names


def _fits(parts: list[str], patterns: list[str]) -> bool:
    if patterns and patterns[0] == "**":
        rest = patterns[1:] or ["*"]
        return any(_fits(parts[skipped:], rest) for skipped in range(len(parts)))
    if not parts or not patterns:
        return not parts and not patterns
    return fnmatchcase(parts[0], patterns[0]) and _fits(parts[1:], patterns[1:])


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _s3(url: str, options: Mapping[str, Any]) -> s3_client.S3Client | None:
    """The boto3 client for `url`, or None if it is for fsspec."""
    if not url.startswith("s3://"):
        return None
    unknown = sorted(options.keys() - s3_client.OPTIONS)
    if (unknown or importlib.util.find_spec("boto3") is None) and importlib.util.find_spec("s3fs") is not None:
        return None
    require("boto3", extra="s3", needed_by=f"Reading {shown(url)}")
    if unknown:
        raise ValueError(f"The S3 `storage_options` {unknown} need s3fs. boto3 takes {sorted(s3_client.OPTIONS)}.")
    settings = [item for item in os.environ.items() if item[0].startswith(("AWS_", "S3_", "TORCHDATA_"))]
    return _kept(_clients, f"s3 {options} {settings}", s3_client.S3Client(dict(options)))


def _kept(values: dict[str, T], key: str, new: T, most: int = 8) -> T:
    """What `values` has for `key`, or else `new`, which is added. A full dictionary is emptied first."""
    if len(values) >= most and key not in values:
        values.clear()
    return values.setdefault(key, new)
