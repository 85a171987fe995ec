"""Turns one input stream into members, a batch at a time."""

import os
import sys
import tarfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, repeat
from operator import add
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.compression import unpack
from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.sources import read_ahead_bytes, source_of
from torchdata.datapipes._io.streams import can_seek, is_text, parent_of_members
from torchdata.datapipes.iter.tar.headers import (
    LISTING_BYTES,
    Archive,
    Header,
    Listing,
    compression_of_tar,
    in_member,
    is_plain_header,
    listing_of,
    listings_of,
    padded,
    split_names,
    unreadable,
)
from torchdata.datapipes.iter.tar.links import link_targets
from torchdata.datapipes.iter.tar.local import Known, ReadHistory, _TarShard, local_shard
from torchdata.datapipes.iter.tar.member import MissingTarget, Source, _TarBytes, _TarMember, _TarSparseFile
from torchdata.datapipes.iter.tar.read_ahead import ReadAhead
from torchdata.datapipes.iter.tar.streamed import CopiedArchive, LazyContent, SourceFile, StreamedArchive, content_of

# For each compression, its name in a mode of `tarfile.open`.
MODE_NAMES = {None: "tar", "gzip": "gz", "bz2": "bz2", "xz": "xz", "lzma": "xz", "zstd": "zst"}
# A stream is read this far ahead, to list many members at a time. Damage there is reported only once it is reached.
_BUFFER_BYTES = 1 << 18


class ShardInfo:
    """What grouping members into samples needs to know of an archive. One that is read twice has two of these."""

    def __init__(self, path: str, known: Known | None = None) -> None:
        # What goes before a member's name in its path.
        self.folder = os.path.normpath(os.path.join(path, "x"))[:-1]
        self.known = known or Known()
        # The key of the last sample before damage, which may have had more members.
        self.cut_key: str | None = None


class Batch(NamedTuple):
    stems: Sequence[str]
    extensions: Sequence[str]
    # Each member as a stream; in a scan, the offset at which it begins.
    members: list[Any]


def _batch(folder: str, listing: Listing, sources: Iterable[Source], offsets: Iterable[int]) -> Batch:
    spans: Any = zip(sources, listing.sizes, offsets, strict=False)
    if listing.sparse:
        (source, _, offset), (size, extents) = next(spans), listing.sparse
        spans = [(_TarSparseFile(source, offset, extents), size, 0)]
    datas = map(listing.kept.get, listing.offsets) if listing.kept else repeat(None)
    members = list(map(_TarMember, repeat(folder), spans, listing.stems, listing.extensions, datas))
    return Batch(listing.stems, listing.extensions, members)


def _head_of(archive: Archive) -> bytes:
    head = archive.pread(HEAD_BYTES, 0)
    if len(head) < HEAD_BYTES:
        # Raises if the stream has failed, and not ended.
        archive.pread(1, len(head))
    return head


def _gathered(listings: Iterable[Listing]) -> Iterator[Listing]:
    """One listing for each member, with those of a sample together, in the order in which the samples begin."""
    samples: dict[str, list[Listing]] = {}
    for listing in listings:
        for single in listing.singles():
            samples.setdefault(single.stems[0].replace("\\", "/"), []).append(single)
    for singles in samples.values():
        yield from singles


class Shard:
    """One archive's stream.

    `mode` is the compression to insist on, if any, as a value of `MODE_NAMES`. With `on_skip`, damage ends the archive
    with a warning and a call of `on_skip`. With `eager`, no member is given out before all its bytes are there. With
    `gather`, the members of a sample come together, wherever they are stored.
    """

    def __init__(
        self,
        path: str,
        stream: Any,
        history: ReadHistory | None = None,
        *,
        mode: str | None = None,
        on_skip: Callable[[], None] | None = None,
        eager: bool = False,
        gather: bool = False,
    ) -> None:
        self._path, self._stream = shown(path), stream
        self._mode, self._on_skip, self._eager, self._gather = mode, on_skip, eager, gather
        self._take(stream)
        self.info = ShardInfo(path, history.of(self._local) if history and self._local else None)
        # How far the file has been read, as it is stored. That depends on neither timing nor the cache.
        self.position = 0
        # False once it is known that a reader cannot start at every member.
        self.is_seekable = not gather
        # How far a scan has come in the uncompressed archive.
        self.scanned = 0

    def _take(self, file: Any) -> None:
        # The exact type, since a subclass may change what is read.
        while type(file) is StreamWrapper:
            file = file.file_obj
        self._file = file
        self._local = local = local_shard(self._path, file)
        self._read_ahead = local and ReadAhead(local.descriptor(), local.size)
        # The file's size. It is `sys.maxsize` if its store does not tell, and None for a stream of unknown origin.
        self.size = local.size if local else None
        # Where the archive begins in the stream, if that can seek.
        self._origin = 0 if local else None

    def will_need(self) -> None:
        """Start fetching the first bytes, before the archive's turn has come."""
        if source := source_of(self._stream):
            source.will_need(0, read_ahead_bytes() // 2)
        if self._read_ahead:
            self._read_ahead.will_need(0, LISTING_BYTES)

    def _wait_for(self, size: int) -> None:
        if self._read_ahead:
            self._read_ahead.wait_for(self.position, size)

    def close(self) -> None:
        """For a shard whose turn never comes."""
        if self._read_ahead:
            self._read_ahead.close()
        if hasattr(self._stream, "close"):
            self._stream.close()

    def _open(self) -> tuple[Archive, Iterable[Listing]]:
        """The uncompressed archive, and its listings."""
        if isinstance(opened := self._file, tarfile.TarFile):
            if can_seek(opened.fileobj):
                opened.fileobj.seek(0)
                self._mode = None
                self._take(opened.fileobj)
            else:
                # Its first header cannot be read again. The offset is still 0 if that was the end marker.
                streamed = StreamedArchive(self._path, opened.fileobj.read, opened.fileobj.tell())
                if not (first := opened.offset and opened.next()):
                    return streamed, ()
                listing = listing_of(streamed, Header(first, opened.offset, dict(opened.pax_headers or {})))
                return streamed, chain([listing], streamed.listings(listing))
        archive = self._unpacked(self._local or self._streamed())
        if isinstance(archive, _TarShard):
            return archive, self._followed(self.info.known.listings(archive))
        if self._gather:
            return (copy := CopiedArchive(archive)), listings_of(copy)
        listings = archive.listings(Listing(0, {}))
        return archive, self._followed(listings) if self.is_seekable else listings

    def _followed(self, listings: Iterable[Listing]) -> Iterator[Listing]:
        """The listings of a plain archive, with `position` and read-ahead keeping up with them."""
        # Also where the headers are remembered: the members will be read, in whatever order.
        self._wait_for(LISTING_BYTES)
        for listing in listings:
            self.position = listing.end or self.position
            yield listing
            self._wait_for(LISTING_BYTES)

    def _streamed(self) -> StreamedArchive:
        file = self._file
        if getattr(file, "closed", False):
            raise ValueError(f"load_from_tar got {self._path} already closed. Open it anew for each pass.")
        if not hasattr(file, "read") or is_text(file):
            raise TypeError(
                f"load_from_tar needs a binary stream, but {self._path} came with a {type(file).__name__}. "
                "Open files with open_files(mode='b')."
            )
        self._origin = file.tell() if can_seek(file) else None
        # `read1` gives what is at hand, where a large `read` would wait for more, and lose it all if the stream fails.
        # But one from a base class would bypass what a subclass does in `read`.
        owner = next((cls for cls in type(file).__mro__ if "read" in vars(cls)), object)
        has_read1 = "read1" in vars(owner) and "read" not in getattr(file, "__dict__", ())
        if source := source_of(file):
            self.size = sys.maxsize if source.size is None else source.size
        read, ahead = file.read1 if has_read1 else file.read, _BUFFER_BYTES if has_read1 or source else 0
        # Full buffers from a source, so that `position` does not depend on how the bytes happen to arrive.
        return StreamedArchive(self._path, read, ahead=ahead, fills=bool(source))

    def _unpacked(self, stored: _TarShard | StreamedArchive) -> _TarShard | StreamedArchive:
        """`stored` without its compression, if it has one. A file of another known format is refused by name."""
        path, archive, head = self._path, stored, _head_of(stored)

        def read(size: int) -> bytes:
            self._wait_for(size)
            self.position += len(data := stored.pread(size, self.position))
            return data

        if compression := compression_of_tar(head):
            self.is_seekable = False
            chunks = unpack(SimpleNamespace(read=read), compression, path)
            archive = StreamedArchive(
                f"{path} (decompressed)", lambda size: next(chunks, b""), ahead=_BUFFER_BYTES, fills=True
            )
            head = _head_of(archive)
        if head and not is_plain_header(head) and (reason := what_it_is(head, "tar")):
            raise unreadable(archive.path, 0, f"it is not a tar archive: {reason}")
        # Every tar header has NULs.
        if head and head.isascii() and b"\0" not in head:
            reason = "it is not a tar archive: it begins with text, as an error message does. Look at its contents."
            raise unreadable(archive.path, 0, reason)
        if self._mode not in (None, found := MODE_NAMES.get(compression, compression)):
            raise unreadable(path, 0, f"its format is {found!r}, but `mode` asks for {self._mode!r}. Use mode='r:*'.")
        return archive

    def _link_targets(self, archive: Archive) -> tuple[Archive, dict[int | None, Listing | None] | None]:
        """An archive in which the targets of the links can be read, and where they are, if there is such a one."""
        if not isinstance(archive, StreamedArchive):
            return archive, link_targets(archive)
        # The targets have gone by, so the archive is read again from its start.
        with ExitStack() as stack:
            if source := source_of(again := self._file):
                again = SourceFile(source)
            elif self._origin is not None:
                stack.callback(again.seek, again.tell())
                again.seek(self._origin)
            else:
                return archive, None
            copy, _ = Shard(self._path, again, gather=True)._open()
            return copy, link_targets(copy)

    def _files(self, archive: Archive, listings: Iterable[Listing]) -> Iterator[tuple[Any, Listing]]:
        """Each listing that has members, with what holds their bytes. A link stands for its target."""
        links = None
        for listing in _gathered(listings) if self._gather else listings:
            if listing.link is None:
                if listing.stems:
                    yield archive, listing
                continue
            self.is_seekable = False
            try:
                holder, targets = links = links or self._link_targets(archive)
            except tarfile.ReadError as error:
                # Damage further on ends the archive at its first link, whose target may lie beyond the damage.
                raise in_member(error, listing.name) from error.__cause__
            if target := targets and targets.get(listing.end):
                yield holder, target._replace(stems=listing.stems, extensions=listing.extensions)
            elif targets is None or listing.end in targets:
                why = "which a stream that cannot seek has no way to reach" if targets is None else "which it lacks"
                reason = (
                    f"{listing.name!r} is a link to {listing.link!r}, {why}. To store files in place of links, make "
                    "the archive with `tar --dereference --hard-dereference`."
                )
                if self._eager and listing.extensions[0]:
                    raise in_member(unreadable(self._path, listing.offsets[0], reason), listing.name)
                yield MissingTarget(self._path, reason), listing._replace(sizes=[1])

    def batches(self, *, scan: bool = False) -> Generator[Batch, None, None]:
        """The members, or for a `scan` their offsets. The stream is closed as soon as nothing needs it."""
        batches = self._batches(scan)
        return batches if self._on_skip is None else _until_damage(self.info, batches, self._on_skip)

    def _batches(self, scan: bool) -> Generator[Batch, None, None]:
        cleanup, folder = ExitStack(), self.info.folder
        cleanup.enter_context(parent_of_members(self._stream))
        # The member that has yet to take all its bytes from the stream.
        lazy: weakref.ref[LazyContent] | None = None
        try:
            archive, listings = self._open()
            if archive is self._local:
                cleanup.close()
            for holder, listing in self._files(archive, listings):
                if scan:
                    # A reader that started later would miss the global PAX header.
                    self.is_seekable &= not listing.defaults
                    starts = [self.scanned, *map(padded, map(add, listing.offsets[:-1], listing.sizes))]
                    yield Batch(listing.stems, listing.extensions, starts)
                    self.scanned = max(self.scanned, listing.end or 0)
                elif isinstance(holder, (_TarShard, MissingTarget)):
                    yield _batch(folder, listing, repeat(holder), listing.offsets)
                elif listing.contents:
                    yield _batch(folder, listing, map(_TarBytes, listing.contents), repeat(0))
                else:
                    content: Any = content_of(holder, listing, eager=self._eager or holder is not archive)
                    lazy = weakref.ref(content) if isinstance(content, LazyContent) and not self._eager else None
                    batch, content = _batch(folder, listing, [content], [0]), None
                    yield batch
                    # From here on only the consumer can hold the member.
                    batch.members.clear()
                    content, lazy = lazy and lazy(), None
                    if content:
                        content.detach()
        finally:
            if self._read_ahead:
                self._read_ahead.close()
            self._local = None
            if held := lazy and lazy():
                # A pass that stops early does not wait for a large member: the member takes the stream over.
                weakref.finalize(held, cleanup.close)
            else:
                cleanup.close()


def _until_damage(
    shard: ShardInfo, batches: Generator[Batch, None, None], on_skip: Callable[[], None]
) -> Generator[Batch, None, None]:
    last = None
    try:
        with closing(batches):
            for batch in batches:
                stems = [stem for stem, extension in zip(batch.stems, batch.extensions, strict=True) if extension]
                last = stems[-1] if stems else last
                yield batch
    except tarfile.ReadError as error:
        on_skip()
        message = f"{error} The rest of it is skipped."
        (stem,), (extension,) = split_names([getattr(error, "member_name", "")])
        next_sample_began = extension and stem != last
        if last and not next_sample_began:
            shard.cut_key = (shard.folder + last).replace("\\", "/")
            message += f" The last sample before the damage, {last!r}, may lack members."
        warnings.warn(message, stacklevel=1)
