"""Rar archives."""

import functools
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.member import Chunks, Member, naming, read_and_close
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import can_seek, parent_of_members, unwrapped
from torchdata.datapipes._optional import require
from torchdata.datapipes.iter.archives.loader import Loader, files_of, missing_target


def _rarfile() -> Any:
    return require("rarfile", extra="rar", needed_by="RarArchiveLoader")


def _on_disk(stream: Any) -> tuple[Any, str]:
    """`stream` and its file's name, or else those of a temporary copy.

    Given a stream, rarfile would share its position between members, and copy all of it for each solid one.
    """
    file = unwrapped(stream)
    if type(file) in (io.BufferedReader, io.FileIO) and can_seek(file):
        with suppress(AttributeError, OSError):
            if isinstance(file.name, str) and os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
                return stream, os.path.abspath(file.name)
    copy = StreamWrapper(tempfile.NamedTemporaryFile(suffix=".rar"))  # noqa: SIM115
    with closing(stream):
        shutil.copyfileobj(stream, copy)
    copy.flush()
    return copy, copy.file_obj.name


def _open_rar(path: str, filename: str) -> Any:
    rarfile = _rarfile()
    blocks: list[Any] = []
    with naming(path, filename, "rar"):
        try:
            archive = rarfile.RarFile(filename, errors="strict", info_callback=blocks.append)
        except rarfile.NeedFirstVolume as error:
            message = f"Cannot read {shown(path)}: it is a later volume. Pass only the first, which leads to the rest."
            raise rarfile.NeedFirstVolume(message, error.current_volume) from None
        if archive.needs_password() and not archive.infolist():
            raise _encrypted(path)
        # rarfile stops quietly where a file is cut.
        if not blocks or blocks[-1].type != rarfile.RAR_BLOCK_ENDARC:
            raise rarfile.BadRarFile("it has no end marker. If a very old program wrote it, pack it again")
    return archive


def _encrypted(path: str) -> Exception:
    return _rarfile().PasswordRequired(
        f"Cannot read {shown(path)}: it is encrypted. Unpack it with its password first."
    )


def _content(archive: Any, path: str, entry: Any) -> Chunks:
    rarfile = _rarfile()
    if entry is None:
        raise missing_target(path)
    if entry.needs_password():
        raise _encrypted(path)
    try:
        yield from read_and_close(archive.open(entry))
    except rarfile.Error as error:
        # rarfile falls back on bsdtar, but puts "--" between "-f" and the archive, and then reports damage.
        setup = getattr(rarfile.CURRENT_SETUP, "setup", None)
        ran_bsdtar = setup is rarfile.BSDTAR_CONFIG and entry.compress_type != rarfile.RAR_M0
        if not (ran_bsdtar or isinstance(error, rarfile.RarCannotExec)):
            raise
        raise rarfile.RarCannotExec(
            f"Cannot read {shown(path)}: it is compressed, and no working program to unpack it was found. "
            "Install unrar, unar or 7z."
        ) from error


@functional_datapipe("load_from_rar")
class RarArchiveLoader(Loader):
    """Yields `(path, stream)` for each file in each rar archive. The path is the archive's, then the member's.

    >>> import io
    >>> archive = bytes.fromhex(
    ...     "526172211a070100c51a333203010000b39c1fe2140202030403"
    ...     "a48302f1866c7a000105312e7478746f6e6519b23a3503050000"
    ... )
    >>> members = IterableWrapper([("a.rar", io.BytesIO(archive))]).load_from_rar()
    >>> [(path, stream.read()) for path, stream in members]
    [('a.rar/1.txt', b'one')]

    It needs the `rar` extra and, for compressed members, one of the programs unrar, unar and 7z. Members can be read
    later and in any order. An archive that is not a local file is copied to one. A link gives its target's content.
    `length` is what `len` reports.
    """

    def __init__(self, datapipe: Iterable[tuple[str, Any]], *, length: int = -1) -> None:
        _rarfile()
        super().__init__(datapipe, length)

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        stream, filename = _on_disk(stream)
        with parent_of_members(stream) as source:
            archive = _open_rar(path, filename)
            entries = [(entry.filename, entry) for entry in archive.infolist() if not entry.is_dir()]
            content = functools.partial(_content, archive)
            # rarfile follows hard links by itself.
            for inner, entry in files_of(path, entries, lambda entry: entry.is_symlink(), content):
                member = Member(inner, functools.partial(content, inner, entry), pickles=True)
                yield inner, StreamWrapper(member, source, name=inner)
