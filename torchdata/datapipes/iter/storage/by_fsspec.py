"""Lists, opens and saves files on any file system that fsspec knows."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.download import RemoteFile
from torchdata.datapipes._io.fsspec_files import (
    FsspecFile,
    forget_listing,
    is_asynchronous,
    locate,
    names_in,
    save,
    url_of,
)
from torchdata.datapipes._io.http_client import HttpFile, new_session
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.remote_sources import RemoteSource
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._io.sources import SourceStream
from torchdata.datapipes._io.stores import file_errors, remote_file
from torchdata.datapipes._io.writing import destination, write_mode
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.storage.listing import Masks, matches, roots_pipe
from torchdata.datapipes.iter.storage.opening import DEFAULT_MOST_FAILURES, SkippingOpener, read_mode, redacted
from torchdata.datapipes.utils.lengths import SameLength

_OPTIONS = ("kwargs_for_connection", "kwargs_for_open")
# Any other option of `open`, such as `cache_type` or `compression`, says how the user wants fsspec to read.
_TEXT_OPTIONS = frozenset({"encoding", "errors", "newline"})


@functional_datapipe("list_files_by_fsspec")
class FSSpecFileLister(Stage[str], sized=False):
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

    def declare_traits(self) -> Traits:
        return Traits(lists=True, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in map(os.fspath, items):
            target = Target(root, self.kwargs_for_connection)
            fs, path = target.call(locate, root, self.kwargs_for_connection)
            names = target.call(names_in, fs, path)
            if names is None:
                yield root
            else:
                yield from (url_of(name, root, path) for name in names if matches(name, self.masks))


@functional_datapipe("open_files_by_fsspec")
class FSSpecFileOpener(SkippingOpener):
    """Yield `(url, stream)` for each URL. `kwargs` go to the file system and `kwargs_for_open` to its `open`.

    >>> urls = IterableWrapper([("memory://greeting", "hello")]).save_by_fsspec()
    >>> [(url, stream.read()) for url, stream in urls.open_files_by_fsspec("rb")]
    [('memory://greeting', b'hello')]

    Files on object stores are fetched ahead in parallel ranges, with retries, unless `kwargs_for_open` sets more than
    how to decode text. With `skip_on_error`, a file that cannot be opened is a warning, until
    `max_consecutive_failures` in a row.
    """

    _unlisted = _OPTIONS

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        skip_on_error: bool = False,
        max_consecutive_failures: int = DEFAULT_MOST_FAILURES,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.mode = mode
        self.kwargs_for_open = kwargs_for_open or {}
        self.kwargs_for_connection = kwargs
        self._set_skipping(skip_on_error, max_consecutive_failures)

    def _opener(self) -> Callable[[Any], tuple[Any, StreamWrapper]]:
        return partial(self._open, PerProcess(new_session))

    def _open(self, session: PerProcess[Any], url: Any) -> tuple[Any, StreamWrapper]:
        options, mode = self.kwargs_for_connection, read_mode(self.mode)
        target = Target(url, options, self.kwargs_for_open)
        is_plain = mode in ("r", "rt", "rb") and self.kwargs_for_open.keys() <= _TEXT_OPTIONS
        with file_errors():
            fs, path = target.call(locate, url, options)
            remote = _remote_file(os.fspath(url), fs, options, session) if is_plain else None
            if remote is None:
                file = target.call(_open_fresh, fs, path, mode, self.kwargs_for_open)
                if is_plain and _reads_by_range(file, fs):
                    file.close()
                    remote = FsspecFile(url, options)
            if remote is None:
                wrapper = redacted(file, target)
            else:
                stream = _stream_like_fsspecs(remote, fs, path)
                wrapper = StreamWrapper(stream if mode == "rb" else io.TextIOWrapper(stream, **self.kwargs_for_open))
        # The file system of an archive closes its files when it is dropped.
        vars(wrapper)["_file_system"] = fs
        return url, wrapper


def _remote_file(url: str, fs: Any, options: dict[str, Any], session: PerProcess[Any]) -> RemoteFile | None:
    """The file at `url`, if it is on a web server or an object store."""
    if url.startswith("hf://"):
        return remote_file(url, options, session)
    if type(fs).__module__ == "fsspec.implementations.http":
        # Any other option is one of aiohttp's.
        return HttpFile(url, options, session) if fs.storage_options.keys() <= {"headers"} else None
    return FsspecFile(url, options) if is_asynchronous(fs) else None


def _open_fresh(fs: Any, path: str, mode: str, options: dict[str, Any]) -> Any:
    # A size from an earlier listing would cut a file that has grown since.
    forget_listing(fs, path)
    return fs.open(path, mode, **options)


def _reads_by_range(file: Any, fs: Any) -> bool:
    from fsspec.spec import AbstractBufferedFile

    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    return isinstance(binary, AbstractBufferedFile) and binary.fs is fs and isinstance(binary.size, int)


def _stream_like_fsspecs(file: RemoteFile, fs: Any, path: str) -> SourceStream:
    """A stream with the attributes that callers read from fsspec's own files."""
    source = RemoteSource.open(file)
    stream = source.stream(can_seek=True, copy_limit=None if source.serves_ranges else 0)
    details = getattr(file, "info", {"name": path, "size": source.size, "type": "file"})
    vars(stream).update(fs=fs, path=path, size=source.size, mode="rb", details=details, info=lambda: details)
    vars(stream)["full_name"] = fs.unstrip_protocol(path)
    return stream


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

    def declare_traits(self) -> Traits:
        return Traits(writes=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for item in items:
            url, data = destination(item, self.filepath_fn, self)
            with Redaction(url, self.kwargs_for_connection, self.kwargs_for_open):
                save(url, data, self.mode, self.kwargs_for_connection, self.kwargs_for_open)
            yield url
