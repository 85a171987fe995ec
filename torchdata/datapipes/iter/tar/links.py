"""Finds the files that the links in an archive lead to."""

import posixpath
from bisect import bisect
from collections.abc import Mapping
from typing import TypeVar

from torchdata.datapipes.iter.tar.headers import Archive, Listing, listings_of, normalized

T = TypeVar("T")

# As in Linux. It ends a loop of links.
_MOST_LINKS_IN_A_ROW = 40


def followed(symlinks: Mapping[str, str], files: Mapping[str, T]) -> dict[str, T | None]:
    """For each symbolic link's name, its file, or None if the archive lacks it. Links to its folders are left out."""
    names, found = sorted(files) if symlinks else [], {}
    for link in symlinks:
        name = link
        for _ in range(_MOST_LINKS_IN_A_ROW):
            if name in symlinks:
                name = posixpath.normpath(posixpath.join(posixpath.dirname(name), symlinks[name]))
        at = bisect(names, name + "/")
        if name != "." and not (at < len(names) and names[at].startswith(name + "/")):
            found[link] = files.get(name)
    return found


def link_targets(archive: Archive) -> dict[int | None, Listing | None]:
    """The same for all links of a tar, by the offset at which the link's header ends."""
    files: dict[str, Listing] = {}
    symlinks: dict[str, str] = {}
    symlink_at: dict[int | None, str] = {}
    targets: dict[int | None, Listing | None] = {}
    for listing in listings_of(archive):
        for single in listing.singles():
            if single.link is None:
                files[single.name] = single
            elif not single.is_hard:
                symlinks[single.name], symlink_at[single.end] = single.link, single.name
            # A hard link means the file that has had its target's name so far.
            elif found := files.get(normalized(single.link)):
                files[single.name] = targets[single.end] = found
            else:
                targets[single.end] = None
    by_name = followed(symlinks, files)
    return targets | {end: by_name[name] for end, name in symlink_at.items() if name in by_name}
