"""Opens, lists and writes the files of any store, chosen by the URL.

| URL | Client | `storage_options` |
|---|---|---|
| `http://`, `https://` | requests | The arguments of `requests.get` |
| `s3://` | boto3, or s3fs if boto3 is missing or an option is only known to s3fs | Those of s3fs |
| Any other, and local paths | fsspec | Those of the file system |

All of these functions may be called from any thread, retry as `retries` says, and keep credentials out of errors. A
missing file is a `FileNotFoundError`, and a refusal a `PermissionError`.
"""

import importlib.util
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import IO, Any, NamedTuple

from torchdata.datapipes._io import fsspec_files, s3_client
from torchdata.datapipes._io.download import Download, RemoteFile, Reply
from torchdata.datapipes._io.http_client import HttpClient, _reply
from torchdata.datapipes._io.redaction import Redaction, public_name
from torchdata.datapipes._io.remote_sources import RemoteSource, block_bytes
from torchdata.datapipes._io.retries import Target, status_of
from torchdata.datapipes._io.sources import ByteSource
from torchdata.datapipes._optional import require

Options = Mapping[str, Any] | None

_HTTP_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
_MOST_S3_CLIENTS = 8
# Making a client takes a tenth of a second, which is too long for each file.
_s3_clients: dict[str, s3_client.S3Client] = {}
_http_clients: dict[str, HttpClient] = {}


class Part(NamedTuple):
    """Some bytes of a file, with the length of the whole file and a value that changes whenever the file does."""

    data: bytes
    # Both are None where the store does not tell them.
    size: int | None
    version: str | None


class FileChanged(ConnectionError):
    """The file is no longer the version that was being read."""


class RangesIgnored(OSError):
    """The server answers a request for a range with the whole file, which `open_source` can read as a stream."""


def read_range(location: str, options: Options, start: int, stop: int, version: str | None = None) -> Part:
    """The bytes from `start` to `stop`, fetched on this thread. Fewer come back only at the end of the file.

    Raises `FileChanged` if `version` is given and the file now has another, and `RangesIgnored`, without downloading
    the file, if its server serves no ranges.
    """
    if not 0 <= start < stop:
        raise ValueError(f"Cannot read {public_name(location)} from byte {start} to {stop}.")
    part = _read_range(os.fspath(location), options or {}, start, stop)
    if version is not None and part.version not in (None, version):
        raise FileChanged(f"{public_name(location)} has changed while it was being read.")
    return part


def _read_range(url: str, options: Mapping[str, Any], start: int, stop: int) -> Part:
    if "://" not in url:
        with open(url, "rb") as local:
            local.seek(start)
            data = local.read(max(min(stop, os.fstat(local.fileno()).st_size) - start, 0))
            status = os.fstat(local.fileno())
        return Part(data, status.st_size, str(status.st_mtime))
    if _is_http(url):
        http = _http_clients.setdefault(repr(options), HttpClient(options.get("timeout"), options))

        def get(start: int, stop: int | None) -> Reply:
            try:
                raw = http.get(url, {"Range": f"bytes={start}-{(stop or 0) - 1}"}).raw
            except OSError as error:
                if status_of(error) != 416:
                    raise
                return Reply(io.BytesIO(), start, start, None, None)
            return _reply(raw) or Reply(raw, 0, None, None, None)

        with file_errors():
            first = get(start, stop)
    elif (client := _s3(url, options)) is not None:
        get = partial(client._get, *_bucket_and_key(url))  # type: ignore[assignment]
        first = client._call(url, partial(get, start, stop))
    else:
        with closing(_open(url, options, probe=True)) as source:
            return Part(source.pread(stop - start, start), source.size, source.version)
    if first.stop is None and (start or first.size is None or first.size > stop):
        first.body.close()
        raise RangesIgnored(f"The server of {public_name(url)} does not serve ranges.")
    file = RemoteFile(Target(url, options, has_answered=True), get, first.size, first.version)
    end = min(stop, first.size) if first.size is not None else first.stop
    with closing(Download(file, start, end, first)) as download:
        return Part(b"".join(iter(download.read, b"")), first.size, first.version)


def open_source(url: str, storage_options: Options = None) -> ByteSource:
    """The file at `url` as it is now. Opening costs one request, and nothing is fetched until it is announced or read.

    Read it forwards: a read lets go of what was fetched before its offset.
    """
    return _open(os.fspath(url), storage_options or {}, probe=True)


def serves_ranges(source: ByteSource) -> bool:
    """False where reaching an offset means downloading all that lies before it, and `will_need` does nothing."""
    return bool(getattr(source, "serves_ranges", True))


def read_object(url: str, storage_options: Options = None) -> bytes:
    """All of a small file."""
    with closing(_open(os.fspath(url), storage_options or {}, probe=False)) as source:
        return source.pread(sys.maxsize, 0)


def list_urls(folder: str, storage_options: Options = None) -> list[str]:
    """The sorted URLs of the files that are directly in `folder` now. A missing folder has none."""
    return _matching(os.fspath(folder).rstrip("/") + "/", "*", storage_options or {})


def glob_urls(pattern: str, storage_options: Options = None) -> list[str]:
    """The sorted URLs of the files that fit `pattern` now. `*`, `?` and `[]` stay within a folder; `**` does not."""
    pattern = os.fspath(pattern)
    fixed = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    return _matching(fixed, pattern[len(fixed) :], storage_options or {})


def publish_file(url: str, data: bytes | os.PathLike[str] | str, storage_options: Options = None) -> None:
    """Store `data`, which is the content or the path of a local file, so that `url` appears whole or not at all."""
    url, options = os.fspath(url), storage_options or {}

    def open_data() -> IO[bytes]:
        return io.BytesIO(data) if isinstance(data, bytes) else open(data, "rb")

    if _is_http(url):
        raise ValueError(f"Cannot write {public_name(url)}: HTTP is only for reading. Write to the store behind it.")
    if (client := _s3(url, options)) is not None:
        client.upload(url, *_bucket_and_key(url), open_data)
    else:
        with Redaction(url, options), open_data() as file:
            fsspec_files.save(url, file, "wb", options, {})


@contextmanager
def file_errors() -> Iterator[None]:
    """Turns the HTTP errors that mean a missing or forbidden file into Python's own."""
    try:
        yield
    except OSError as error:
        if (kind := _HTTP_ERRORS.get(status_of(error) or 0)) is None:
            raise
        raise kind(str(error)) from error


def _open(url: str, options: Mapping[str, Any], *, probe: bool) -> RemoteSource:
    if _is_http(url):
        with file_errors():
            return HttpClient(options.get("timeout"), options).open(url, probe=probe)
    if (client := _s3(url, options)) is not None:
        return client.open(url, *_bucket_and_key(url), 1 if probe else block_bytes())
    target = Target(url, options)
    with target.redaction:
        info = target.call(lambda: fsspec_files.fresh_info(*fsspec_files.locate(url, options)))
        if info.get("type") == "directory":
            raise IsADirectoryError(f"Cannot read {target.name}, which is a folder. Name a file in it.")
        if info.get("size") is None:
            raise OSError(f"Cannot read {target.name} by range, since its file system does not tell its size.")
        return fsspec_files.ranged_source(url, options, info)


def _matching(fixed: str, pattern: str, options: Mapping[str, Any]) -> list[str]:
    """The files whose URLs are `fixed`, taken as it stands, and then something that fits `pattern`."""
    if _is_http(fixed):
        raise ValueError(f"Cannot list {public_name(fixed)}: HTTP has no listings. Name the files, as in {{00..99}}.")
    if (client := _s3(fixed, options)) is not None:
        bucket, prefix = _bucket_and_key(fixed, needs_key=False)
        keys = client.keys(fixed, bucket, prefix, recursive="/" in pattern or "**" in pattern)
        return [f"s3://{bucket}/{key}" for key in keys if _fits(key[len(prefix) :].split("/"), pattern.split("/"))]
    # In a chain such as "zip://*.tar::s3://bucket/a.zip", the pattern ends with its link.
    pattern, separator, outer = pattern.partition("::")
    cut = fixed.rfind("/") + 1
    root, stem = (fixed[:cut] or ".") + separator + outer, fixed[cut:]
    target = Target(root, options)
    with target.redaction:
        fs, folder = target.call(partial(fsspec_files.locate, root, options))
        fs.invalidate_cache()
        depth = None if "**" in pattern else pattern.count("/") + 1
        names = target.call(partial(_files_under, fs, folder, depth))
    start = len(folder.strip("/"))
    tails = {name: name.lstrip("/")[start:].lstrip("/") for name in names if not name.endswith("/")}
    return sorted(
        fsspec_files.url_of(name, root, folder)
        for name, tail in tails.items()
        if tail and tail.startswith(stem) and _fits(tail[len(stem) :].split("/"), pattern.split("/"))
    )


def _files_under(fs: Any, folder: str, depth: int | None) -> list[str]:
    if depth != 1:
        return list(fs.find(folder, maxdepth=depth))
    try:
        # Unlike `find`, this does not take a failed listing for an empty one.
        return [entry["name"] for entry in fs.ls(folder, detail=True) if entry["type"] != "directory"]
    except FileNotFoundError:
        return []


def _fits(parts: list[str], patterns: list[str]) -> bool:
    if patterns and patterns[0] == "**":
        rest = patterns[1:] or ["*"]
        return any(_fits(parts[skipped:], rest) for skipped in range(len(parts)))
    if not parts or not patterns:
        return not parts and not patterns
    return fnmatchcase(parts[0], patterns[0]) and _fits(parts[1:], patterns[1:])


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _bucket_and_key(url: str, *, needs_key: bool = True) -> tuple[str, str]:
    match = re.fullmatch(r"(?s)s3://([\w.-]+)/(.*)", url)
    if match is None or (needs_key and not match[2]):
        raise ValueError(f"An S3 URL has the form s3://BUCKET/KEY, but got {public_name(url)!r}.")
    return match[1], match[2]


def _s3(url: str, options: Mapping[str, Any]) -> s3_client.S3Client | None:
    """The boto3 client for `url`, or None if it is for fsspec."""
    if not url.startswith("s3://"):
        return None
    unknown = sorted(options.keys() - s3_client.OPTIONS)
    if (unknown or importlib.util.find_spec("boto3") is None) and importlib.util.find_spec("s3fs") is not None:
        return None
    require("boto3", extra="s3", needed_by=f"Reading {public_name(url)}")
    if unknown:
        raise ValueError(f"The S3 `storage_options` {unknown} need s3fs. boto3 takes {sorted(s3_client.OPTIONS)}.")
    settings = repr((options, [item for item in os.environ.items() if item[0].startswith(("AWS_", "S3_"))]))
    if len(_s3_clients) >= _MOST_S3_CLIENTS and settings not in _s3_clients:
        _s3_clients.clear()
    return _s3_clients.setdefault(settings, s3_client.S3Client(dict(options)))
