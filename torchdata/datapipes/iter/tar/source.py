"""Reading by position, which is how everything in this package gets its bytes."""

import tarfile
from typing import Protocol


class Source(Protocol):
    """Where a member's bytes are."""

    def read_exactly(self, size: int, offset: int) -> bytes: ...


class Archive(Protocol):
    """The bytes of an uncompressed tar."""

    # As the user knows it.
    path: str
    # `sys.maxsize` until it is known.
    size: int

    def pread(self, size: int, offset: int) -> bytes:
        """Fewer bytes than asked for mean that the next read gives none, or raises the reason."""


def unreadable(path: str, offset: int, reason: object) -> tarfile.ReadError:
    return tarfile.ReadError(f"Cannot read the tar archive {path} at offset {offset}: {reason}")


def cut_short(archive: Archive, offset: int, inside: str) -> tarfile.ReadError:
    reason = f"it ends after {archive.size} bytes, inside {inside}. Download or write it again."
    return unreadable(archive.path, offset, reason)


def in_member(error: tarfile.ReadError, name: str) -> tarfile.ReadError:
    """Note on `error` that it lies in this member's data, which shows whether the sample before it is whole."""
    error.member_name = name  # type: ignore[attr-defined]
    return error


def read_whole(archive: Archive, size: int, offset: int, inside: str) -> bytes:
    """Exactly `size` bytes, which are what `inside` says."""
    data = archive.pread(size, offset)
    while len(data) < size:
        more = archive.pread(size - len(data), offset + len(data))
        if not more:
            raise cut_short(archive, offset, inside)
        data += more
    return data
