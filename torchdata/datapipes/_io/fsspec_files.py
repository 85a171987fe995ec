"""Files on the file systems of fsspec: reading by range, listing and saving."""

import io
import os
import posixpath
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torchdata.datapipes._io.download import RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.remote_sources import RangedSource, RemoteSource, block_bytes
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._io.writing import draft_name, gathered, replacing, write_data

# File systems that show a file while it is written, and rename over another cheaply.
_RENAMING = frozenset({"memory", "sftp", "hdfs"})
# Where file systems keep what changes with a file's content, the surest first.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "created"),
)
_DEFAULT_REQUEST_BYTES = 8 << 20
_CHECK_EVERY_SECONDS = 10


def locate(url: Any, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system of `url`, and the path on it."""
    import fsspec

    # fsspec keeps one client for each set of options and each process.
    return fsspec.core.url_to_fs(os.fspath(url), **options)


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def forget_listing(fs: Any, path: str) -> None:
    """Drop what the file system remembers about `path`."""
    fs.invalidate_cache(path)
    fs.invalidate_cache(fs._parent(path))


def fresh_info(fs: Any, path: str) -> dict[str, Any]:
    forget_listing(fs, path)
    return dict(fs.info(path))


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[field]) for field in _VERSION_FIELDS if info.get(field) is not None), None)


class _Ranges:
    """Requests for the ranges of one file. `file` is that file, if it is open already."""

    def __init__(self, url: Any, options: Mapping[str, Any], size: int, file: Any) -> None:
        self._located = PerProcess(lambda: locate(url, options))
        self._size = size
        self._files = {} if file is None else {os.getpid(): file}
        weakref.finalize(self, _close_file, self._files).atexit = False
        self._next_check = time.monotonic() + _CHECK_EVERY_SECONDS
        fs, _ = self._located()
        # Only asynchronous file systems are known to be thread-safe. A wrapper is so only if what it wraps is.
        self.threads = bool(type(fs).async_impl and type(vars(fs).get("fs") or fs).async_impl)

    def get(self, start: int, stop: int | None) -> Reply:
        fs, path = self._located()
        stop = min(self._size if stop is None else stop, start + (block_bytes() or _DEFAULT_REQUEST_BYTES))
        if not self.threads:
            data = self._read(fs, path, start, stop)
            check = self._check_is_due() or len(data) < stop - start or stop == self._size
        elif stop - start == self._size:
            # All in one request cannot mix two versions. The extra byte shows whether the file has grown.
            data = fs.cat_file(path, start=0, end=stop + 1)
            check = len(data) != self._size
        else:
            data, check = fs.cat_file(path, start=start, end=stop), True
        # fsspec has no conditional read. If the version is the old one after the read, it was so during it.
        info = fresh_info(fs, path) if check else {}
        self._next_check = time.monotonic() + _CHECK_EVERY_SECONDS if check else self._next_check
        return Reply(io.BytesIO(data), start, start + len(data), info.get("size"), _version(info))

    def _check_is_due(self) -> bool:
        """Synchronous remote file systems, such as Hugging Face's, limit how often a file may be looked up."""
        from fsspec.spec import AbstractBufferedFile

        return not isinstance(self._files[os.getpid()], AbstractBufferedFile) or time.monotonic() >= self._next_check

    def _read(self, fs: Any, path: str, start: int, stop: int) -> bytes:
        # The file stays open between requests, since a member of an archive seeks by unpacking from its start.
        if os.getpid() not in self._files:
            self._files[os.getpid()] = fs.open(path, "rb", cache_type="none")
        try:
            file = self._files[os.getpid()]
            file.seek(start)
            return bytes(file.read(stop - start))
        except BaseException:
            _close_file(self._files)
            raise


def _close_file(files_by_process: dict[int, Any]) -> None:
    with suppress(Exception):
        files_by_process.pop(os.getpid()).close()


def ranged_source(url: Any, options: Mapping[str, Any], info: Mapping[str, Any], file: Any = None) -> RemoteSource:
    """The source of the file that `info` describes."""
    ranges = _Ranges(url, options, info["size"], file)
    remote = RemoteFile(Target(url, options, has_answered=True), ranges.get, info["size"], _version(info))
    return RangedSource(remote, threads=ranges.threads)


def names_in(fs: Any, path: str) -> list[str] | None:
    """The sorted paths in a folder as it is now, or None if `path` is a file."""
    fs.invalidate_cache()
    if fs.isfile(path):
        return None
    names = fs.ls(path, detail=False)
    # `isfile` answers False to any failure, but a listing of a file gives that file.
    if names == [path] and fs.info(path)["type"] == "file":
        return None
    # An object store lists the marker of a folder, an empty object named "folder/", among its files.
    return sorted({name for name in names if name.rstrip("/") != path.rstrip("/")})


def url_of(name: str, root: str, path: str) -> str:
    """The URL of `name`, which the file system listed in the folder `path`, whose URL is `root`."""
    links = root.split("::")
    # In a chain such as "simplecache::zip://folder::s3://bucket/a.zip", the first link with a path holds the folder.
    index = next((index for index, link in enumerate(links) if "://" in link), len(links) - 1)
    scheme, separator, rest = links[index].partition("://")
    if separator and "://" not in name:
        rest, folder = rest.rstrip("/"), path.strip("/")
        # Some file systems leave the host and the user out of their paths.
        host = rest.removesuffix(folder).rstrip("/") if rest.endswith(folder) else ""
        name = f"{scheme}://{host}/{name.lstrip('/')}" if host else f"{scheme}://{name}"
    links[index] = name
    return "::".join(links)


def save(url: Any, data: Any, mode: str, options: Mapping[str, Any], open_options: Mapping[str, Any]) -> None:
    """Write `data` to `url`, so that a failure leaves the earlier file wherever the store allows that."""
    from fsspec.core import get_compression

    fs, path = locate(url, options)
    arguments = dict(open_options)
    if "compression" in arguments:
        # A draft's name would not tell it.
        arguments["compression"] = get_compression(path, arguments["compression"])
    if "w" in mode and "file" in protocols_of(fs):
        with replacing(path) as draft, fs.open(draft, mode, **arguments) as file:
            write_data(file, data, mode, url)
    elif "w" in mode and protocols_of(fs) & _RENAMING:
        draft = posixpath.join(posixpath.dirname(path), draft_name())
        try:
            with fs.open(draft, mode, **arguments) as file:
                write_data(file, data, mode, url)
            fs.mv(draft, path)
        except BaseException:
            with suppress(OSError):
                fs.rm_file(draft)
            raise
    else:
        with gathered(data, mode, url) as whole:

            def upload() -> None:
                whole.seek(0)
                with fs.open(path, mode, **arguments) as file:
                    try:
                        write_data(file, whole, mode, url)
                    except BaseException:
                        _abandon_upload(file)
                        raise

            # Appending twice would not be the same as once.
            Target(url, options, open_options).call(upload) if "w" in mode else upload()


def _abandon_upload(file: Any) -> None:
    """Keep `close` from completing an object out of the parts sent so far."""
    from fsspec.spec import AbstractBufferedFile

    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    upload = getattr(binary, "fileobj", binary)
    if isinstance(upload, AbstractBufferedFile):
        with suppress(Exception):
            upload.discard()
        upload.closed = True
