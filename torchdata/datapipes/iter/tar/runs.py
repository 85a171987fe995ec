"""Lists an archive a few members at a time."""

import tarfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchdata.datapipes.iter.tar.headers import Header, check_end, extents_of, is_end, read_header
from torchdata.datapipes.iter.tar.names import split_names
from torchdata.datapipes.iter.tar.scan import scan
from torchdata.datapipes.iter.tar.source import Archive, cut_short, in_member


class Run(NamedTuple):
    """Regular files that follow each other; or one sparse file, one link, or the end of the archive."""

    # The offset of the next header, or None at the end.
    end: int | None
    # What global PAX headers have set by then.
    defaults: dict[str, str]
    stems: Sequence[str] = ()
    extensions: Sequence[str] = ()
    # Where each member's data is stored, and how much of it.
    offsets: Sequence[int] = ()
    sizes: Sequence[int] = ()
    # A sparse file's full size and extents.
    sparse: tuple[int, list[tuple[int, int]]] | None = None
    # Completes the sentence "The tar archive PATH ...".
    warning: str | None = None
    # Each member's data, in place of `offsets`, if it has been read already.
    contents: Sequence[bytes] = ()


def run_of(archive: Archive, header: Header) -> Run:
    """The run of one member of any type."""
    info, end, defaults = header
    if info.islnk() or info.issym():
        warning = (
            f"holds links, which are skipped. The first is {info.name!r}, a link to {info.linkname!r}. "
            "To store their contents, make the archive with `tar --dereference --hard-dereference`."
        )
        return Run(end, defaults, warning=warning)
    if not info.isreg():
        return Run(end, defaults)
    extents = extents_of(info)
    stored = info.size if extents is None else sum(length for _, length in extents)
    if info.offset_data + stored > archive.size:
        raise in_member(cut_short(archive, info.offset_data, f"the member {info.name!r}"), info.name)
    sparse = None if extents is None else (info.size, extents)
    return Run(end, defaults, *split_names([info.name]), [info.offset_data], [stored], sparse)


def read_run(
    archive: Archive, pread: Callable[[int, int], bytes], offset: int, defaults: dict[str, str], count: int
) -> Run:
    """The run of at most `count` members at `offset`. `pread` is the quickest way to read the archive.

    With a count above 1 a header may be read twice, so that members come before the damage that follows them.
    """
    names: list[str] = []
    offsets: list[int] = []
    sizes: list[int] = []
    while len(names) < count:
        if not defaults:
            offset = scan(pread, offset, archive.size, count - len(names), names, offsets, sizes)
            if len(names) == count:
                break
        try:
            if is_end(archive, offset):
                if names:
                    break
                return Run(None, defaults, warning=check_end(archive, offset))
            header = read_header(archive, offset, defaults)
            single = run_of(archive, header)
        except tarfile.ReadError:
            if names:
                break
            raise
        if single.sparse or single.warning:
            if names:
                break
            return single
        if single.stems:
            names.append(header.info.name)
            offsets += single.offsets
            sizes += single.sizes
        offset, defaults = header.end, header.defaults
    return Run(offset, defaults, *split_names(names), offsets, sizes)
