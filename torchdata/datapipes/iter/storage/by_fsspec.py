"""Lists, opens and saves files on any file system that fsspec knows."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import Stage
from torchdata.datapipes._io.fsspec_files import forget_listing, locate, names_in, ranged_source, save, url_of
from torchdata.datapipes._io.http_client import HttpClient
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._io.source_streams import SourceStream
from torchdata.datapipes._io.stores import file_errors
from torchdata.datapipes._io.writing import destination, write_mode
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.iter.storage.listing import Masks, matches, roots_pipe
from torchdata.datapipes.iter.storage.opening import DEFAULT_MOST_FAILURES, SkippingOpener, read_mode, redacted
from torchdata.datapipes.utils.lengths import SameLength

_OPTIONS = ("kwargs_for_connection", "kwargs_for_open")
# Any other option of `open`, such as `cache_type` or `compression`, says how the user wants fsspec to read.
_TEXT_OPTIONS = frozenset({"encoding", "errors", "newline"})
# What callers read from fsspec's own files.
_FILE_ATTRIBUTES = ("fs", "path", "size", "mode", "details", "info", "full_name")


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
            with target.redaction:
                fs, path = target.call(partial(locate, root, self.kwargs_for_connection))
                names = target.call(partial(names_in, fs, path))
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
        return partial(self._open, HttpClient(None, self.kwargs_for_connection))

    def _open(self, http: HttpClient, url: Any) -> tuple[Any, StreamWrapper]:
        target, mode = Target(url, self.kwargs_for_connection, self.kwargs_for_open), read_mode(self.mode)
        with target.redaction:
            fs, path = target.call(partial(locate, url, self.kwargs_for_connection))
            plain = mode in ("r", "rt", "rb") and self.kwargs_for_open.keys() <= _TEXT_OPTIONS
            is_http = type(fs).__module__ == "fsspec.implementations.http"
            stream = None
            if plain and is_http and fs.storage_options.keys() <= {"headers"}:
                # fsspec's own files do not tell whether the server serves ranges.
                with file_errors():
                    source = http.open(path)
                stream = SourceStream(source, seekable=True, copy_limit=None if source.serves_ranges else 0)
                vars(stream).update(fs=fs, path=path, size=source.size)
            else:
                file = target.call(partial(_open_fresh, fs, path, mode, self.kwargs_for_open))
                if plain and not is_http:
                    stream = _reading_ahead(url, self.kwargs_for_connection, fs, file)
            if stream is None:
                wrapper = redacted(file, target.redaction)
            else:
                wrapper = StreamWrapper(stream if mode == "rb" else io.TextIOWrapper(stream, **self.kwargs_for_open))
        # The file system of an archive closes its files when it is dropped.
        vars(wrapper)["_file_system"] = fs
        return url, wrapper


def _open_fresh(fs: Any, path: str, mode: str, options: dict[str, Any]) -> Any:
    # A size from an earlier listing would cut a file that has grown since.
    forget_listing(fs, path)
    return fs.open(path, mode, **options)


def _reading_ahead(url: Any, options: dict[str, Any], fs: Any, file: Any) -> SourceStream | None:
    """A stream to take the place of `file`, if that is one that fsspec fetches by range and does not cache."""
    from fsspec.spec import AbstractBufferedFile

    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    if not isinstance(binary, AbstractBufferedFile) or binary.fs is not fs or not isinstance(binary.size, int):
        return None
    try:
        info = binary.details
    except NotImplementedError:
        return None
    if binary is not file:
        file.detach()
    stream = SourceStream(ranged_source(url, options, {**info, "size": binary.size}, binary), seekable=True)
    vars(stream).update({name: getattr(binary, name) for name in _FILE_ATTRIBUTES if hasattr(binary, name)})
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

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for item in items:
            url, data = destination(item, self.filepath_fn, self)
            with Redaction(url, self.kwargs_for_connection, self.kwargs_for_open):
                save(url, data, self.mode, self.kwargs_for_connection, self.kwargs_for_open)
            yield url
