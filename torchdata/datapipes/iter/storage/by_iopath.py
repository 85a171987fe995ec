"""Lists, opens and saves files through an iopath `PathManager`."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import T_co
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._io.retries import Target
from torchdata.datapipes._io.writing import destination, gathered, replacing, write_data, write_mode
from torchdata.datapipes._optional import require
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.storage.clients import ClientStage
from torchdata.datapipes.iter.storage.listing import Masks, matches, roots_pipe
from torchdata.datapipes.iter.storage.opening import read_mode, redacted
from torchdata.datapipes.utils.lengths import SameLength


class _IoPathStage(ClientStage[T_co]):
    _unlisted = ("pathmgr",)

    def __init__(self, pathmgr: Any, handler: Any) -> None:
        self._module("file_io")
        self._given_manager = pathmgr
        self._handlers: list[Any] = []
        if handler is not None:
            self.register_handler(handler, allow_override=True)

    @property
    def pathmgr(self) -> Any:
        return self._client()

    @pathmgr.setter
    def pathmgr(self, manager: Any) -> None:
        self._given_manager, self._connected = manager, None

    def register_handler(self, handler: Any, allow_override: bool = False) -> None:
        """Let the iopath `PathHandler` serve the paths that start with its prefixes."""
        self.pathmgr.register_handler(handler, allow_override=allow_override)
        self._handlers.append(handler)

    def _module(self, name: str) -> Any:
        return require(f"iopath.common.{name}", extra="iopath", needed_by=type(self).__name__)

    def _connect(self) -> Any:
        if self._given_manager is not None:
            return self._given_manager
        file_io = self._module("file_io")
        handlers = [file_io.HTTPURLHandler(), file_io.OneDrivePathHandler()]
        if importlib.util.find_spec("boto3") is not None:
            # Its default is a profile named "saml", which few people have.
            handlers.append(self._module("s3").S3PathHandler(profile=None))
        manager = file_io.PathManager()
        for handler in handlers + self._handlers:
            manager.register_handler(handler, allow_override=True)
        return manager


@functional_datapipe("list_files_by_iopath")
class IoPathFileLister(_IoPathStage[str], sized=False):
    """Yield the paths in each folder of `root`, sorted; a file is yielded as given.

    >>> _ = list(IterableWrapper([("notes/a.txt", ""), ("notes/b.csv", "")]).save_to_disk())
    >>> list(IoPathFileLister("notes", masks="*.txt"))
    ['notes/a.txt']

    `masks` are glob patterns for the file name. The default `pathmgr` knows local, HTTP, OneDrive and S3 paths;
    `handler` is added to it.
    """

    input_name = "datapipe"

    def __init__(self, root: Any, masks: Masks = "", *, pathmgr: Any = None, handler: Any = None) -> None:
        super().__init__(pathmgr, handler)
        self.datapipe = roots_pipe(root)
        self.masks = masks

    def declare_traits(self) -> Traits:
        return Traits(lists=True, settings={})

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for root in map(os.fspath, items):
            paths = Target(root).call(self._paths_in, root)
            yield from [root] if paths is None else (path for name, path in paths if matches(name, self.masks))

    def _paths_in(self, root: str) -> list[tuple[str, str]] | None:
        """The name and the path of each thing in a folder, or None if `root` is a file."""
        if not root.startswith("s3://"):
            if self.pathmgr.isfile(root):
                return None
            return [(name, os.path.join(root, name)) for name in sorted(self.pathmgr.ls(root))]
        if not root.endswith("/") and root.count("/") > 2 and self.pathmgr.isfile(root):
            return None
        # iopath's S3 handler takes a prefix, and gives whole keys, with the folder's own marker among them.
        folder = root.rstrip("/") + "/"
        prefix = folder.split("/", 3)[3]
        names = sorted({key.removeprefix(prefix) for key in self.pathmgr.ls(folder)} - {""})
        return [(name, folder + name) for name in names]


@functional_datapipe("open_files_by_iopath")
class IoPathFileOpener(_IoPathStage[tuple[str, StreamWrapper]], SameLength[tuple[str, StreamWrapper]]):
    """Yield `(path, stream)` for each path. `pathmgr` and `handler` are as in `IoPathFileLister`.

    >>> paths = IterableWrapper([("a.txt", "hello")]).save_to_disk()
    >>> [(path, stream.read()) for path, stream in paths.open_files_by_iopath()]
    [('a.txt', 'hello')]
    """

    def __init__(
        self, source_datapipe: IterDataPipe, mode: str = "r", pathmgr: Any = None, handler: Any = None
    ) -> None:
        super().__init__(pathmgr, handler)
        self.source_datapipe = source_datapipe
        self.mode = mode

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, opens=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for path in items:
            target = Target(path)
            file = target.call(self.pathmgr.open, os.fspath(path), read_mode(self.mode))
            yield path, redacted(file, target)


@functional_datapipe("save_by_iopath")
class IoPathSaver(_IoPathStage[str], SameLength[str]):
    """Write each `(name, data)` pair to `filepath_fn(name)`, or `name`, and yield that path.

    >>> list(IterableWrapper([("a", "text")]).save_by_iopath(filepath_fn="out/{}.txt".format))
    ['out/a.txt']

    A local file gets its name only once it is whole, and then replaces any earlier one. `pathmgr` and `handler` are as
    in `IoPathFileLister`.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        pathmgr: Any = None,
        handler: Any = None,
    ) -> None:
        super().__init__(pathmgr, handler)
        self.source_datapipe = source_datapipe
        self.mode = mode if mode.startswith(("a", "x")) else write_mode(mode)
        self.filepath_fn = filepath_fn

    def declare_traits(self) -> Traits:
        return Traits(writes=True)

    def process_items(self, items: Iterable[Any]) -> Iterator[str]:
        for item in items:
            path, data = destination(item, self.filepath_fn, self)
            with Redaction(path):
                self._save(os.fspath(path), data)
            yield path

    def _save(self, path: str, data: Any) -> None:
        if "://" not in path:
            path = self.pathmgr.get_local_path(path)
            if "w" in self.mode:
                with replacing(path) as draft, open(draft, self.mode) as file:
                    return write_data(file, data, self.mode, path)
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with gathered(data, self.mode, path) as whole, self.pathmgr.open(path, self.mode) as file:
            write_data(file, whole, self.mode, path)
