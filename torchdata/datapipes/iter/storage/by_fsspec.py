"""Lists, opens and saves files on any file system that fsspec knows."""

import io
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.writing import destination, draft_name, gathered, replacing, write_data, write_mode
from torchdata.datapipes.iter.storage.listing import Masks, matches, roots_pipe
from torchdata.datapipes.iter.storage.opening import opened
from torchdata.datapipes.utils.lengths import SameLength

# File systems that show a file while it is written, and rename over another cheaply.
_RENAMING = frozenset({"memory", "sftp", "hdfs"})
_OPTIONS = ("kwargs_for_connection", "kwargs_for_open")


def _locate(url: Any, options: dict[str, Any]) -> tuple[Any, str]:
    import fsspec

    # fsspec keeps one client for each set of options and each process.
    return fsspec.core.url_to_fs(os.fspath(url), **options)


@functional_datapipe("list_files_by_fsspec")
class FSSpecFileLister(Stage[str]):
    """Yield the URLs in each folder of `root`, sorted; a file is yielded as given. `kwargs` go to the file system.

    >>> _ = list(IterableWrapper([("memory://notes/a.txt", ""), ("memory://notes/b.csv", "")]).save_by_fsspec())
    >>> list(FSSpecFileLister("memory://notes", masks="*.txt"))
    ['memory:///notes/a.txt']

    `masks` are glob patterns for the path or the file name. A folder's subfolders are listed, but not entered.
    """

    input_name = "datapipe"
    _unlisted = _OPTIONS

    def __init__(self, root: Any, masks: Masks = "", **kwargs: Any) -> None:
        self.datapipe = roots_pipe(root)
        self.masks = masks
        self.kwargs_for_connection = kwargs

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in map(os.fspath, items):
            with Redaction(root, self.kwargs_for_connection):
                fs, path = _locate(root, self.kwargs_for_connection)
                names = None if fs.isfile(path) else sorted(fs.ls(path, detail=False))
            if names is None:
                yield root
            else:
                yield from (_url_of(name, root, path) for name in names if matches(name, self.masks))


def _url_of(name: str, root: str, path: str) -> str:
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


@functional_datapipe("open_files_by_fsspec")
class FSSpecFileOpener(SameLength[tuple[str, StreamWrapper]]):
    """Yield `(url, stream)` for each URL. `kwargs` go to the file system and `kwargs_for_open` to its `open`.

    >>> urls = IterableWrapper([("memory://greeting", "hello")]).save_by_fsspec()
    >>> [(url, stream.read()) for url, stream in urls.open_files_by_fsspec("rb")]
    [('memory://greeting', b'hello')]
    """

    _unlisted = _OPTIONS

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.mode = mode
        self.kwargs_for_open = kwargs_for_open or {}
        self.kwargs_for_connection = kwargs

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for url in items:
            redaction = Redaction(url, self.kwargs_for_connection, self.kwargs_for_open)
            with redaction:
                fs, path = _locate(url, self.kwargs_for_connection)
            stream = opened(partial(fs.open, path, **self.kwargs_for_open), self.mode, redaction)
            # The file system of an archive closes its files when it is dropped.
            vars(stream)["_file_system"] = fs
            yield url, stream


@functional_datapipe("save_by_fsspec")
class FSSpecSaver(SameLength[str]):
    """Write each `(name, data)` pair to the URL `filepath_fn(name)`, or `name`, and yield that URL.

    >>> list(IterableWrapper([("a", b"data")]).save_by_fsspec("wb", "memory://saved/{}.bin".format))
    ['memory://saved/a.bin']

    The data is text, bytes or a stream; if it fails, the store is left as it was. `kwargs` go to the file system and
    `kwargs_for_open` to its `open`.
    """

    _unlisted = _OPTIONS

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.mode = mode if mode.startswith(("a", "x")) else write_mode(mode)
        self.filepath_fn = filepath_fn
        self.kwargs_for_open = kwargs_for_open or {}
        self.kwargs_for_connection = kwargs

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for item in items:
            url, data = destination(item, self.filepath_fn, self)
            with Redaction(url, self.kwargs_for_connection, self.kwargs_for_open):
                self._save(url, data)
            yield url

    def _save(self, url: Any, data: Any) -> None:
        from fsspec.core import get_compression

        fs, path = _locate(url, self.kwargs_for_connection)
        options = dict(self.kwargs_for_open)
        if "compression" in options:
            # A draft's name would not tell it.
            options["compression"] = get_compression(path, options["compression"])
        protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        if "w" in self.mode and "file" in protocols:
            with replacing(path) as draft, fs.open(draft, self.mode, **options) as file:
                write_data(file, data, self.mode, url)
        elif "w" in self.mode and protocols & _RENAMING:
            draft = posixpath.join(posixpath.dirname(path), draft_name())
            try:
                with fs.open(draft, self.mode, **options) as file:
                    write_data(file, data, self.mode, url)
                fs.mv(draft, path)
            except BaseException:
                with suppress(OSError):
                    fs.rm_file(draft)
                raise
        else:
            with gathered(data, self.mode, url) as whole, fs.open(path, self.mode, **options) as file:
                try:
                    write_data(file, whole, self.mode, url)
                except BaseException:
                    _abandon_upload(file)
                    raise


def _abandon_upload(file: Any) -> None:
    """Keep `close` from completing an object out of the parts sent so far."""
    from fsspec.spec import AbstractBufferedFile

    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    upload = getattr(binary, "fileobj", binary)
    if isinstance(upload, AbstractBufferedFile):
        with suppress(Exception):
            upload.discard()
        upload.closed = True
