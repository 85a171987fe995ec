"""Zip archives."""

import functools
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.member import Chunks, Member, naming, random_access, read_and_close
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import read_up_to
from torchdata.datapipes.iter.archives.loader import Loader, files_of, missing_target

_ENTRY_MARK = b"PK\x03\x04"
_DIRECTORY_MARK = b"PK\x01\x02"
_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_MADE_ON_WINDOWS = 0
# `zipfile` lets through the errors of whatever trips over the damage, and callers catch BadZipFile.
_SIGNS_OF_DAMAGE = (EOFError, UnicodeDecodeError, OverflowError, struct.error, zlib.error)


def open_zip(path: str, stream: Any) -> zipfile.ZipFile:
    with naming(path, stream, "zip"):
        stream.seek(0)
        starts_with_entry = read_up_to(stream, len(_ENTRY_MARK)) == _ENTRY_MARK
        try:
            archive = zipfile.ZipFile(stream)
        except _SIGNS_OF_DAMAGE as error:
            raise zipfile.BadZipFile(error) from error
        entries = archive.infolist()
        # `zipfile` does not count entries, so a wrong length in one swallows those that follow.
        if entries and any(
            _DIRECTORY_MARK in field for field in (entries[-1].comment, entries[-1].orig_filename.encode())
        ):
            raise zipfile.BadZipFile("its list of members is damaged")
        # What is left of a truncated archive may end in the directory of a zip stored inside it.
        if starts_with_entry and not any(entry.header_offset == 0 for entry in entries):
            raise zipfile.BadZipFile("its list of members is missing or incomplete")
    return archive


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not (name.isascii() or entry.flag_bits & _UTF8_NAME_FLAG):
        # macOS and Info-ZIP write UTF-8 without saying so. Names in the old code page are hardly ever valid UTF-8.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/") if entry.create_system == _MADE_ON_WINDOWS else name


def _is_file(name: str, entry: zipfile.ZipInfo) -> bool:
    is_macos_metadata = name.startswith("__MACOSX/") and name.rpartition("/")[2].startswith("._")
    return not is_macos_metadata and (entry.file_size > 0 or not name.endswith("/"))


def _is_link(entry: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(entry.external_attr >> 16)


def _content(archive: zipfile.ZipFile, path: str, entry: zipfile.ZipInfo | None) -> Chunks:
    if entry is None:
        raise missing_target(path)
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise RuntimeError(
            f"Cannot read {shown(path)}: it is encrypted. `decompress()` yields the ZipFile, which takes a password."
        )
    try:
        yield from read_and_close(archive.open(entry))
    except NotImplementedError as error:
        raise NotImplementedError(
            f"Cannot read {shown(path)}: {error} (method {entry.compress_type}). Pack it again with plain deflate."
        ) from error
    except _SIGNS_OF_DAMAGE as error:
        raise zipfile.BadZipFile(error) from error


@functional_datapipe("load_from_zip")
class ZipArchiveLoader(Loader):
    """Yields `(path, stream)` for each file in each zip archive. The path is the archive's, then the member's.

    >>> import zipfile
    >>> with zipfile.ZipFile("a.zip", "w") as archive:
    ...     archive.writestr("train/1.txt", "one")
    >>> [(path, stream.read()) for path, stream in IterableWrapper(["a.zip"]).open_files("b").load_from_zip()]
    [('a.zip/train/1.txt', b'one')]

    Members can be read later and in any order; the archive closes with the last of them. An archive that cannot seek
    is copied first, because its list of members is at the end. A link gives its target's content. `length` is what
    `len` reports.
    """

    def _members(self, path: str, stream: Any) -> Iterator[tuple[str, StreamWrapper]]:
        with random_access(stream) as source:
            archive = open_zip(path, source)
            named = [(_name(entry), entry) for entry in archive.infolist()]
            entries = [(name, entry) for name, entry in named if _is_file(name, entry)]
            content = functools.partial(_content, archive)
            for inner, entry in files_of(path, entries, _is_link, content):
                inner = os.path.normpath(inner)
                start = functools.partial(content, inner, entry)
                member = Member(inner, start, size=entry and entry.file_size, pickles=True)
                yield inner, StreamWrapper(member, source, name=inner)
