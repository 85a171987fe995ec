"""Writes data to files, so that a local one appears whole or not at all."""

import errno
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from torchdata.datapipes._io.pairs import is_pair
from torchdata.datapipes._io.redaction import shown

_CHUNK_BYTES = 1 << 20
_GATHERED_IN_MEMORY_BYTES = 32 << 20
# How a file system says that it has no rename, as Mountpoint for S3 does.
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
# A file that can be written but not replaced: one that is mounted into a container, or another user's in /tmp.
_NOT_REPLACEABLE = (errno.EBUSY, errno.EXDEV, errno.EPERM)

_devices_without_rename: set[int] = set()


def write_mode(mode: str) -> str:
    """`mode` as `open` takes it: "b" and "t" are short for "wb" and "wt"."""
    if not isinstance(mode, str) or not re.fullmatch("[bt]?", mode.replace("w", "", 1).replace("+", "", 1)):
        raise ValueError(f"`mode` must be 'wb' for bytes or 'w' for text, but got {mode!r}.")
    return mode if "w" in mode else "w" + mode


def destination(item: Any, filepath_fn: Callable[[Any], Any] | None, stage: object) -> tuple[Any, Any]:
    """The path and the data of an item that is to be saved."""
    if not is_pair(item):
        raise TypeError(f"{type(stage).__name__} needs (name, data) pairs, but got a {type(item).__name__}.")
    name, data = item
    return checked_path(name if filepath_fn is None else filepath_fn(name), stage), data


def checked_path(path: Any, stage: object) -> Any:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(
            f"{type(stage).__name__} needs one path for each item, but got a {type(path).__name__}. "
            "Pass a `filepath_fn` that returns a string."
        )
    return path


def chunks_of(data: Any) -> Iterator[Any]:
    """The pieces of a string, a buffer, a stream, or an iterable of strings or buffers."""
    if hasattr(data, "read"):
        while chunk := data.read(_CHUNK_BYTES):
            yield chunk
    elif isinstance(data, Iterable) and not isinstance(data, str) and not _is_buffer(data):
        yield from data
    else:
        yield data


def write_data(file: IO[Any], data: Any, mode: str, path: Any) -> None:
    binary = "b" in mode
    for chunk in chunks_of(data):
        if not (_is_buffer(chunk) if binary else isinstance(chunk, str)):
            raise TypeError(
                f"Cannot write {type(chunk).__name__} data to {shown(path)} in mode {mode!r}. "
                "Use mode='wb' for bytes and mode='w' for text."
            )
        file.write(chunk)


def _is_buffer(data: Any) -> bool:
    try:
        memoryview(data).release()
    except TypeError:
        return False
    return True


def draft_name() -> str:
    """A name for an unfinished file: hidden, unique, and short however long the final name is."""
    return f".torchdata-{os.urandom(8).hex()}.tmp"


def is_draft(path: str) -> bool:
    return re.fullmatch(r"\.torchdata-[0-9a-f]{16}\.tmp", os.path.basename(path)) is not None


class Draft:
    """A place to write a local file, beside its final name so that publishing is one rename."""

    def __init__(self, final: str | os.PathLike[str]) -> None:
        # Through links, as `open` goes.
        self._final = os.path.realpath(final)
        if os.path.isdir(self._final):
            raise IsADirectoryError(f"Cannot save a file as {final}, which is a folder. Give it another path.")
        folder = os.path.dirname(self._final)
        os.makedirs(folder, exist_ok=True)
        self.path = os.path.join(folder, draft_name())

    def publish(self) -> None:
        with suppress(OSError):
            shutil.copymode(self._final, self.path)
        try:
            os.replace(self.path, self._final)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            advice = "Its file system cannot rename files, which is needed to publish them whole. Choose a local folder"
            raise OSError(error.errno, advice, self._final) from error

    def discard(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)


@contextmanager
def replacing(final: str | os.PathLike[str]) -> Iterator[str]:
    """A path to write to, whose file replaces `final` if the block succeeds: by a rename, or else by a copy."""
    if os.path.exists(final) and not os.path.isfile(final) and not os.path.isdir(final):
        # A device or a named pipe must stay what it is.
        yield os.fspath(final)
        return
    draft = Draft(final)
    device = os.stat(os.path.dirname(draft.path)).st_dev
    if device in _devices_without_rename:
        # A draft on such a mount would be uploaded, downloaded and uploaded again.
        with tempfile.TemporaryDirectory() as folder:
            yield (path := os.path.join(folder, draft_name()))
            _copy_in_place(path, final)
        return
    try:
        yield draft.path
        try:
            draft.publish()
        except OSError as error:
            if error.errno in _NO_RENAME:
                _devices_without_rename.add(device)
            elif error.errno not in _NOT_REPLACEABLE:
                raise
            _copy_in_place(draft.path, final)
    finally:
        try:
            draft.discard()
        except OSError as error:
            warnings.warn(f"Cannot remove the temporary file {draft.path}: {error.strerror}.", stacklevel=1)


def _copy_in_place(draft: str, final: str | os.PathLike[str]) -> None:
    with open(draft, "rb") as source:
        target = open(final, "wb")  # noqa: SIM115
        try:
            with target:
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
        except BaseException:
            # A short file would pass for a whole one.
            with suppress(OSError):
                os.unlink(os.path.realpath(final))
            raise


@contextmanager
def gathered(data: Any, mode: str, path: Any) -> Iterator[IO[Any]]:
    """All of `data`, read and checked, for a store on which opening a file already replaces it."""
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogatepass", "newline": ""}
    options = {"mode": "w+b"} if "b" in mode else {"mode": "w+", **text}
    with tempfile.SpooledTemporaryFile(_GATHERED_IN_MEMORY_BYTES, **options) as copy:
        write_data(copy, data, mode, path)
        copy.seek(0)
        yield copy
