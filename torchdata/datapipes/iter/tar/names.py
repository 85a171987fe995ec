"""From names in an archive to paths and sample keys."""

import os
import posixpath
from typing import Any


def folder_of(archive_path: str) -> str:
    """What goes before a member's name in its path."""
    return os.path.normpath(os.path.join(archive_path, "x"))[:-1]


def key_length(path: str) -> int:
    """Where the extension starts: at the first dot of the file's name. Hidden files have none."""
    start = max(path.rfind("/"), path.rfind("\\")) + 1
    dot = path.find(".", start)
    return dot if dot > start else len(path)


def split_names(names: list[str]) -> tuple[list[str], list[str]]:
    """The stems and the extensions of members' names. As in `tar -x`, no name leads out of the archive."""
    stems, extensions = [], []
    for name in names:
        cut = name.find(".")
        if cut <= 0 or "/" in name or "\\" in name:
            name = posixpath.normpath("/" + name).lstrip("/")
            cut = key_length(name)
        stems.append(name[:cut])
        extensions.append(name[cut:])
    return stems, extensions


class Visit:
    """One reading of one archive."""

    # The key of the last sample before damage, which may have had more members.
    cut_key: str | None = None


class TracedPath(str):
    """A member's path that tells `webdataset` what its text cannot, whatever stages lie between the two."""

    visit: Visit

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def traced(path: str, visit: Visit) -> TracedPath:
    result = TracedPath(path)
    result.visit = visit
    return result
