"""Turns one input stream into members, a batch at a time."""

import os
import sys
import tarfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.compression import compression_of, unpack
from torchdata.datapipes._io.formats import HEAD_BYTES, what_it_is
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.sources import read_ahead_bytes, source_of
from torchdata.datapipes._io.streams import can_seek, is_text, parent_of_members
from torchdata.datapipes.iter.tar.headers import (
    LISTING_BYTES,
    Archive,
    Header,
    Listing,
    in_member,
    is_plain_header,
    listing_of,
    padded,
    read_listing,
    read_whole,
    split_names,
    unreadable,
)
from torchdata.datapipes.iter.tar.local import Index, _TarShard, local_shard
from torchdata.datapipes.iter.tar.member import Source, _TarBytes, _TarMember, _TarSparseFile
from torchdata.datapipes.iter.tar.read_ahead import ReadAhead
from torchdata.datapipes.iter.tar.streamed import (
    LazyContent,
    SpillFile,
    StreamedArchive,
    buffered_listing,
    content_of,
)

# For each compression, its name in a mode of `tarfile.open`.
MODE_NAMES = {None: "tar", "gzip": "gz", "bz2": "bz2", "xz": "xz", "zstd": "zst"}
# So that `buffered_listing` finds many members. Damage in these bytes is still reported only once it is reached.
_BUFFER_BYTES = 1 << 18


class ShardInfo:
    """What is learnt about an archive while it is read. An archive that is read twice has two of these."""

    def __init__(self, path: str) -> None:
        self.path = path
        # What goes before a member's name in its path.
        self.folder = os.path.normpath(os.path.join(path, "x"))[:-1]
        # The key of the last sample before damage, which may have had more members.
        self.cut_key: str | None = None
        # False once it is known that a reader cannot start at every member.
        self.is_seekable = True
        # A hash of a local file's place and version, and of the part of it that is read.
        self.identity: int | None = None


class Batch(NamedTuple):
    stems: Sequence[str]
    extensions: Sequence[str]
    # Each member as a stream; from `ArchiveReader.offsets`, the offset at which it begins.
    members: list[Any]


def _unwrapped(stream: Any) -> Any:
    # The exact type, since a subclass may change what is read.
    while type(stream) is StreamWrapper:
        stream = stream.file_obj
    return stream


def _batch(folder: str, listing: Listing, sources: Iterable[Source], offsets: Iterable[int]) -> Batch:
    spans: Any = zip(sources, listing.sizes, offsets, strict=False)
    if listing.sparse:
        (source, _, offset), (size, extents) = next(spans), listing.sparse
        spans = [(_TarSparseFile(source, offset, extents), size, 0)]
    datas = map(listing.kept.get, listing.offsets) if listing.kept else repeat(None)
    members = list(map(_TarMember, repeat(folder), spans, listing.stems, listing.extensions, datas))
    return Batch(listing.stems, listing.extensions, members)


def _with_members(path: str, listings: Iterator[Listing]) -> Iterator[Listing]:
    """The listings that hold members. Of the others, the first link and the end may give a warning."""
    warned = False
    for listing in listings:
        if listing.stems:
            yield listing
        elif listing.warning and (listing.end is None or not warned):
            warned = True
            warnings.warn(f"The tar archive {path} {listing.warning}", stacklevel=1)


def _head_of(archive: Archive) -> bytes:
    head = archive.pread(HEAD_BYTES, 0)
    if len(head) < HEAD_BYTES:
        # Raises if the stream has failed, and not ended.
        archive.pread(1, len(head))
    return head


class Shard:
    """One archive's stream, of which the bytes from `start` to `stop` are to be read."""

    def __init__(self, path: str, stream: Any, start: int = 0, stop: int | None = None) -> None:
        self.info, self.stream = ShardInfo(path), stream
        self._path, self._start, self._stop = shown(path), start, stop
        self._local: _TarShard | None = None
        self._read_ahead: ReadAhead | None = None
        # How far the file has been read, as it is stored. That depends on neither timing nor the cache.
        self.position = 0
        # The file's size. It is `sys.maxsize` if its store does not tell, and None for a stream of unknown origin.
        self.size: int | None = None

    def will_need(self) -> None:
        """Start fetching the first bytes, before the archive's turn has come."""
        if source := source_of(self.stream):
            source.will_need(0, read_ahead_bytes() // 2)
        # The same error is met again, and raised, in its turn.
        with suppress(OSError, ValueError):
            self._find_local(_unwrapped(self.stream))
        if self._read_ahead is not None:
            self._read_ahead.will_need(0, LISTING_BYTES)

    def stop_reading_ahead(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()
        self._local = self._read_ahead = None

    def _find_local(self, file: Any) -> None:
        if self._local is None and (local := local_shard(self._path, file)):
            self._read_ahead = ReadAhead(local.descriptor(), min(local.size, self._stop or local.size))
            self._local, self.size = local, local.size
            self.info.identity = hash((local.location, local.stamp, self._start, self._stop))

    def open(self, index: Index, mode: str | None) -> tuple[_TarShard | StreamedArchive, Iterator[Listing]]:
        """The uncompressed archive, and those of its listings that hold members."""
        path, file = self._path, _unwrapped(self.stream)
        if isinstance(file, tarfile.TarFile):
            opened, file, mode = file, _unwrapped(file.fileobj), None
            if not can_seek(file):
                # Its first header cannot be read again.
                streamed = StreamedArchive(path, file.read, file.tell())
                return streamed, _with_members(path, self._streamed_listings(streamed, opened))
            file.seek(0)
        if getattr(file, "closed", False):
            raise ValueError(f"load_from_tar got {path} already closed. Open it anew for each pass.")
        if not hasattr(file, "read") or is_text(file):
            raise TypeError(
                f"load_from_tar needs a binary stream, but {path} came with a {type(file).__name__}. "
                "Open files with open_files(mode='b')."
            )
        self._find_local(file)
        archive = self._local or self._streamed(file)
        if self._start == 0 and self._stop != 0:
            archive = self._unpacked(archive, file, mode)
        if isinstance(archive, _TarShard):
            return archive, _with_members(path, self._local_listings(archive, index))
        return archive, _with_members(path, self._streamed_listings(archive))

    def _streamed(self, file: Any) -> StreamedArchive:
        if self._start:
            file.seek(self._start)
        archive = partial(StreamedArchive, self._path, position=self._start, stop=self._stop)
        # `read1` gives what is at hand, where a large `read` would wait for more, and lose it all if the stream fails.
        # But one from a base class would bypass what a subclass does in `read`.
        owner = next((cls for cls in type(file).__mro__ if "read" in vars(cls)), object)
        has_read1 = "read1" in vars(owner) and "read" not in getattr(file, "__dict__", ())
        read = file.read1 if has_read1 else file.read
        if source := source_of(file):
            self.size = sys.maxsize if source.size is None else source.size
            # Full buffers, so that `position` does not depend on how the bytes happen to arrive.
            return archive(read, ahead=_BUFFER_BYTES, fills=True)
        return archive(read, ahead=_BUFFER_BYTES if has_read1 else 0)

    def _unpacked(
        self, archive: _TarShard | StreamedArchive, file: Any, mode: str | None
    ) -> _TarShard | StreamedArchive:
        """`archive` without its compression, if it has one. A file of another known format is refused by name."""
        path, head = self._path, _head_of(archive)
        if mode is None and is_plain_header(head):
            return archive
        compression = compression_of(head)
        found = MODE_NAMES.get(compression, compression)
        if compression:
            if self._stop is not None:
                raise unreadable(path, 0, "it is compressed, so it cannot be read in parts. Index it again.")
            self.info.is_seekable = False
            read = archive.pread if isinstance(archive, StreamedArchive) else lambda size, _: file.read(size)
            chunks = unpack(_PackedFile(self, read), compression, path)
            archive = StreamedArchive(
                f"{path} (decompressed)", lambda size: next(chunks, b""), ahead=_BUFFER_BYTES, fills=True
            )
            head = _head_of(archive)
        if head and (reason := what_it_is(head, "tar")):
            raise unreadable(archive.path, 0, f"it is not a tar archive: {reason}")
        # Every tar header has NULs.
        if head and head.isascii() and b"\0" not in head:
            reason = "it is not a tar archive: it begins with text, as an error message does. Look at its contents."
            raise unreadable(archive.path, 0, reason)
        if mode not in (None, found):
            raise unreadable(path, 0, f"its format is {found!r}, but `mode` asks for {mode!r}. Use mode='r:*'.")
        return archive

    def wait_for(self, offset: int, size: int) -> None:
        if (read_ahead := self._read_ahead) is not None:
            read_ahead.wait_for(offset, size)

    def _local_listings(self, shard: _TarShard, index: Index) -> Iterator[Listing]:
        # Also where the index spares reading the headers: the members will be read, in whatever order.
        self.wait_for(self._start, LISTING_BYTES)
        for listing in index.listings(shard, self._start, self._stop):
            self.position = listing.end or self.position
            yield listing
            self.wait_for(self.position, LISTING_BYTES)

    def _streamed_listings(self, archive: StreamedArchive, opened: tarfile.TarFile | None = None) -> Iterator[Listing]:
        listing, is_packed = Listing(self._start, {}), not self.info.is_seekable
        if opened is not None:
            # Still at 0 if the first header was the end marker.
            first = opened.next() if opened.offset else None
            if first is None:
                return
            yield (listing := listing_of(archive, Header(first, opened.offset, dict(opened.pax_headers or {}))))
        while (offset := listing.end) is not None:
            ready = None if listing.defaults else buffered_listing(archive, offset)
            listing = ready or read_listing(archive, archive.pread, offset, listing.defaults, 1, self._stop)
            if not is_packed:
                self.position = listing.end or offset
            yield listing


class _PackedFile:
    """The compressed bytes of a `Shard`, for an unpacker."""

    def __init__(self, owner: Shard, pread: Callable[[int, int], bytes]) -> None:
        self._owner, self._pread = owner, pread

    def read(self, size: int) -> bytes:
        owner = self._owner
        owner.wait_for(owner.position, size)
        data = self._pread(size, owner.position)
        owner.position += len(data)
        return data


class ArchiveReader:
    """Reads archives. `mode` is the compression to insist on, if any, as a value of `MODE_NAMES`.

    With `on_skip`, damage ends an archive with a warning and a call of `on_skip`. With `eager`, no member is given out
    before all its bytes are there.
    """

    def __init__(
        self, index: Index, spill: SpillFile, *, mode: str | None, on_skip: Callable[[], None] | None, eager: bool
    ) -> None:
        self._index, self._spill, self._mode, self._on_skip, self._eager = index, spill, mode, on_skip, eager

    def _content(self, archive: Archive, listing: Listing) -> Source:
        name = listing.stems[0] + listing.extensions[0]
        try:
            content = content_of(archive, listing.offsets[0], listing.sizes[0], name, self._spill)
            if self._eager and isinstance(content, LazyContent):
                content.detach()
        except tarfile.ReadError as error:
            in_member(error, name)
            raise
        return content

    def batches(self, shard: Shard) -> Generator[Batch, None, None]:
        """The members in `shard`, whose stream is closed as soon as nothing needs it."""
        batches = self._batches(shard)
        return batches if self._on_skip is None else _until_damage(shard.info, batches, self._on_skip)

    def offsets(self, shard: Shard) -> Generator[Batch, None, None]:
        """The same with offsets in place of members, so that nothing is kept. The stream stays open."""
        batches = self._offsets(shard)
        return batches if self._on_skip is None else _until_damage(shard.info, batches, self._on_skip)

    def _offsets(self, shard: Shard) -> Generator[Batch, None, None]:
        archive, listings = shard.open(self._index, self._mode)
        start = 0
        for listing in listings:
            # A reader that started later would miss the global PAX header.
            shard.info.is_seekable &= not listing.defaults
            ends = [offset + size for offset, size in zip(listing.offsets, listing.sizes, strict=True)]
            if isinstance(archive, StreamedArchive) and not listing.contents and listing.sizes[0]:
                name = listing.stems[0] + listing.extensions[0]
                try:
                    read_whole(archive, 1, ends[0] - 1, f"the member {name!r}")
                except tarfile.ReadError as error:
                    raise in_member(error, name) from error.__cause__
            yield Batch(listing.stems, listing.extensions, [start, *map(padded, ends[:-1])])
            start = listing.end or 0

    def _batches(self, shard: Shard) -> Generator[Batch, None, None]:
        folder = shard.info.folder
        cleanup = ExitStack()
        cleanup.enter_context(parent_of_members(shard.stream))
        # The member that has yet to take all its bytes from the stream.
        lazy: weakref.ref[LazyContent] | None = None
        try:
            archive, listings = shard.open(self._index, self._mode)
            if isinstance(archive, _TarShard):
                cleanup.close()
                for listing in listings:
                    yield _batch(folder, listing, repeat(archive), listing.offsets)
                return
            for listing in listings:
                if listing.contents:
                    yield _batch(folder, listing, map(_TarBytes, listing.contents), repeat(0))
                    continue
                content: Any = self._content(archive, listing)
                if isinstance(content, LazyContent) and not self._eager:
                    lazy = weakref.ref(content)
                batch, content = _batch(folder, listing, [content], [0]), None
                yield batch
                # From here on only the consumer can hold the member.
                batch.members.clear()
                content, lazy = lazy and lazy(), None
                if content:
                    content.detach()
        finally:
            shard.stop_reading_ahead()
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
