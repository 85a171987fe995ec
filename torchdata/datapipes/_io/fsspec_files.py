"""Files on the file systems of fsspec: reading by range, listing and saving."""

import inspect
import io
import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torchdata.datapipes._io.download import RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._io.writing import draft_name, gathered, replacing, write_data

# File systems that show a file while it is written, and rename over another cheaply.
_RENAMING = frozenset({"memory", "sftp", "hdfs"})
# Where file systems keep what changes with a file's content, the surest first.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "created"),
)


def locate(url: Any, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system of `url`, and the path on it. fsspec keeps one for each set of options and each process."""
    import fsspec

    fs, path = fsspec.core.url_to_fs(os.fspath(url), **options)
    # By default gcsfs asks over gRPC what kind of bucket it has, and gRPC does not survive a fork.
    if type(fs).__name__ == "ExtendedGcsFileSystem" and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ:
        from gcsfs.core import GCSFileSystem

        fs = GCSFileSystem(**fs.storage_options)
    return fs, path


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def is_asynchronous(fs: Any) -> bool:
    """Only such file systems are known to be thread-safe. A wrapper is so only if what it wraps is."""
    return bool(type(fs).async_impl and type(vars(fs).get("fs") or fs).async_impl)


def forget_listing(fs: Any, path: str) -> None:
    for remembered in path, fs._parent(path):
        # Another thread may drop the same listing at the same time.
        with suppress(KeyError):
            fs.invalidate_cache(remembered)


class FsspecFile(RemoteFile):
    """The file at `url` as it is now. Making it costs one request."""

    def __init__(self, url: Any, options: Mapping[str, Any]) -> None:
        super().__init__(Target(url, options))
        self._located = PerProcess(lambda: locate(url, options))
        # It stays open between requests, since a member of an archive seeks by unpacking from its start.
        self._opened = PerProcess(lambda: self._located()[0].open(self._located()[1], "rb", cache_type="none"))
        fs, _ = self.target.call(self._located)
        self._pins = "gcs" in protocols_of(fs) and "generation" in inspect.signature(fs.url).parameters
        self.info, self.version = self.target.call(self._look_up)
        if self.info.get("type") == "directory":
            raise IsADirectoryError(f"Cannot read {self.target.name}, which is a folder. Name a file in it.")
        # The clients of Google and Azure undo a Content-Encoding, which they can do only for a whole file.
        encoding = getattr(self.info.get("content_settings"), "content_encoding", self.info.get("contentEncoding"))
        self.serves_ranges = encoding in ("", None, "identity") and self.info.get("size") is not None
        self.size, self.allows_threads = self.info["size"] if self.serves_ranges else None, is_asynchronous(fs)

    def _look_up(self) -> tuple[dict[str, Any], str | None]:
        fs, path = self._located()
        if self._pins:
            # gcsfs' `info` also lists the bucket, which is billed higher.
            bucket, key, generation = fs.split_path(path)
            found = fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True, generation=generation)
            info = {**found, "name": path, "size": int(found["size"]), "type": "file"}
        else:
            forget_listing(fs, path)
            info = dict(fs.info(path))
        return info, next((str(info[field]) for field in _VERSION_FIELDS if info.get(field) is not None), None)

    def request(self, start: int, stop: int | None) -> Reply:
        fs, path = self._located()
        pinned = {"generation": self.version} if self._pins else {}
        try:
            if stop is None or not self.serves_ranges:
                data = fs.cat_file(path, **pinned)
                return Reply(io.BytesIO(data), 0, None, len(data), self._look_up()[1])
            if start >= (stop := min(stop, self.info["size"])):
                data = b""
            elif self.allows_threads:
                data = fs.cat_file(path, start=start, end=stop, **pinned)
            else:
                self._opened().seek(start)
                data = self._opened().read(stop - start)
        except FileNotFoundError:
            if not pinned:
                raise
            # The generation is gone, so the file now has another version or none.
            return Reply(io.BytesIO(), start, start, None, None)
        # fsspec has no conditional read. If the version is the old one after the read, it was so during it.
        info, version = (self.info, self.version) if pinned else self._look_up()
        return Reply(io.BytesIO(data), start, start + len(data), info.get("size"), version)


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
        # Some file systems leave the host, the user or the account out of their paths.
        tail = name.lstrip("/").removeprefix(path.strip("/")).lstrip("/")
        is_complete = rest.strip("/") == path.strip("/") or scheme in ("file", "local")
        name = f"{scheme}://{name}" if is_complete else f"{scheme}://{rest.rstrip('/')}/{tail}"
    links[index] = name
    return "::".join(links)


def save(url: Any, data: Any, mode: str, options: Mapping[str, Any], open_options: Mapping[str, Any]) -> None:
    """Write `data` to `url`, so that a failure leaves the earlier file wherever the store allows that."""
    from fsspec.core import get_compression

    fs, path = locate(url, options)
    arguments = dict(open_options)
    if "compression" in arguments:
        # "infer" goes by the suffix, which the name of a draft lacks.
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
