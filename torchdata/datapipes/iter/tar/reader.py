"""Turns one input stream into members, a batch at a time."""

import gzip
import os
import re
import tarfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import repeat
from typing import Any, NamedTuple

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.compression import unpack_bz2, unpack_xz
from torchdata.datapipes._io.member import Chunks
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek, is_text, parent_of_members
from torchdata.datapipes._optional import require
from torchdata.datapipes.iter.tar.headers import (
    Archive,
    Header,
    Listing,
    in_member,
    listing_of,
    read_listing,
    split_names,
    unreadable,
)
from torchdata.datapipes.iter.tar.local import Index, _TarShard, local_shard
from torchdata.datapipes.iter.tar.member import Source, _TarBytes, _TarMember, _TarSparseFile
from torchdata.datapipes.iter.tar.streamed import (
    LazyContent,
    SpillFile,
    StreamedArchive,
    StreamedFile,
    buffered_listing,
    content_of,
)

# By the names that `tarfile` gives them in a mode.
_SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00|\x5d\x00\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
COMPRESSIONS = ("tar", *_SIGNATURES)
# zstandard puts no bound on what one call returns, and a kilobyte unpacks to 32 MiB at most.
_ZSTD_READ_BYTES = 1024


def compression_of(block: bytes) -> str:
    """One of `COMPRESSIONS`, given the first 512 bytes."""
    for name, signature in _SIGNATURES.items():
        if re.match(signature, block):
            try:
                # A member's name can look like a signature.
                tarfile.TarInfo.frombuf(block, "ascii", "replace")
            except tarfile.HeaderError:
                return name
    return "tar"


def _unpack_zstd(source: Any, zstandard: Any) -> Chunks:
    # zstandard's own stream reader takes a frame that is cut short for a whole one.
    decompressor, rest = zstandard.ZstdDecompressor(), b""
    frame: Any = None
    while data := rest or source.read(_ZSTD_READ_BYTES):
        frame, rest = frame or decompressor.decompressobj(), b""
        if chunk := frame.decompress(data):
            yield chunk
        if frame.eof:
            frame, rest = None, frame.unused_data
    if frame is not None:
        raise EOFError("the compressed data ends early")


def unpacker(compression: str, source: Any, path: str) -> Callable[[int], bytes]:
    """A function that gives the next decompressed bytes of `source`, for a `StreamedArchive`."""
    if compression == "gz":
        file = gzip.GzipFile(fileobj=source, mode="rb")
        # Unlike `read`, this hands over the sound bytes before a cut.
        return lambda size: file.read1(CHUNK_BYTES)
    if compression == "zst":
        chunks = _unpack_zstd(source, require("zstandard", extra="zstd", needed_by=f"load_from_tar, for {path},"))
    else:
        chunks = unpack_bz2(source) if compression == "bz2" else unpack_xz(source)
    return lambda size: next(chunks, b"")


class ShardInfo:
    """What is learnt about one archive while it is read. An archive that is read twice has two of these."""

    def __init__(self, path: str) -> None:
        self.path = path
        # What goes before a member's name in its path.
        self.folder = os.path.normpath(os.path.join(path, "x"))[:-1]
        # The key of the last sample before damage, which may have had more members.
        self.cut_key: str | None = None


# So that `buffered_listing` finds many members. Damage in these bytes is still reported only once it is reached.
_UNPACK_AHEAD = 1 << 18


class Batch(NamedTuple):
    stems: Sequence[str]
    extensions: Sequence[str]
    members: list[_TarMember]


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
    members = [
        _TarMember(f"{folder}{s}{e}", span) for s, e, span in zip(listing.stems, listing.extensions, spans, strict=True)
    ]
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


def _streamed_listings(archive: StreamedArchive, opened: tarfile.TarFile | None) -> Iterator[Listing]:
    listing = Listing(0, {})
    if opened is not None:
        # Still at 0 if the first header was the end marker.
        first = opened.next() if opened.offset else None
        if first is None:
            return
        yield (listing := listing_of(archive, Header(first, opened.offset, dict(opened.pax_headers or {}))))
    while listing.end is not None:
        ready = None if listing.defaults else buffered_listing(archive, listing.end)
        yield (listing := ready or read_listing(archive, archive.pread, listing.end, listing.defaults, 1))


class ArchiveReader:
    """Reads the archives of one pass.

    `compression` is the one to insist on, if any. With `on_skip`, damage is a warning that ends the archive and calls
    `on_skip`, and no member is given out before all its bytes are there.
    """

    def __init__(self, index: Index, compression: str | None, on_skip: Callable[[], None] | None) -> None:
        self._index, self._compression, self._on_skip = index, compression, on_skip
        self._spill = SpillFile()

    def _open(self, path: str, stream: Any) -> tuple[_TarShard | StreamedArchive, tarfile.TarFile | None]:
        """The uncompressed archive, and the `TarFile` that has taken its first header if that cannot be read again."""
        file, expected = _unwrapped(stream), self._compression
        if isinstance(file, tarfile.TarFile):
            opened, file, expected = file, _unwrapped(file.fileobj), None
            if not can_seek(file):
                return StreamedArchive(path, file.read, file.tell()), opened
            file.seek(0)
        if getattr(file, "closed", False):
            raise ValueError(f"load_from_tar got {path} already closed. Open it anew for each pass.")
        if not hasattr(file, "read") or is_text(file):
            raise TypeError(
                f"load_from_tar needs a binary stream, but {path} came with a {type(file).__name__}. "
                "Open files with open_files(mode='b')."
            )
        archive = local_shard(path, file) or StreamedArchive(path, file.read)
        found = compression_of(archive.pread(tarfile.BLOCKSIZE, 0))
        if expected not in (None, found):
            raise unreadable(path, 0, f"its format is {found!r}, but `mode` asks for {expected!r}. Use mode='r:*'.")
        if found == "tar":
            return archive, None
        packed = StreamedFile(archive) if isinstance(archive, StreamedArchive) else file
        return StreamedArchive(f"{path} (decompressed)", unpacker(found, packed, path), ahead=_UNPACK_AHEAD), None

    def _content(self, archive: Archive, listing: Listing) -> Source:
        name = listing.stems[0] + listing.extensions[0]
        try:
            content = content_of(archive, listing.offsets[0], listing.sizes[0], name, self._spill)
            if self._on_skip and isinstance(content, LazyContent):
                content.detach()
        except tarfile.ReadError as error:
            in_member(error, name)
            raise
        return content

    def batches(self, shard: ShardInfo, stream: Any) -> Generator[Batch, None, None]:
        """The members in `stream`, which is closed as soon as nothing needs it."""
        batches = self._batches(shard, stream)
        return batches if self._on_skip is None else _until_damage(shard, batches, self._on_skip)

    def _batches(self, shard: ShardInfo, stream: Any) -> Generator[Batch, None, None]:
        folder, path = shard.folder, shown(shard.path)
        cleanup = ExitStack()
        cleanup.enter_context(parent_of_members(stream))
        # The member that has yet to take all its bytes from the stream.
        lazy: weakref.ref[LazyContent] | None = None
        try:
            archive, opened = self._open(path, stream)
            if isinstance(archive, _TarShard):
                cleanup.close()
                for listing in _with_members(path, self._index.listings(archive)):
                    yield _batch(folder, listing, repeat(archive), listing.offsets)
                return
            for listing in _with_members(path, _streamed_listings(archive, opened)):
                if listing.contents:
                    yield _batch(folder, listing, map(_TarBytes, listing.contents), repeat(0))
                    continue
                content: Any = self._content(archive, listing)
                if isinstance(content, LazyContent) and not self._on_skip:
                    lazy = weakref.ref(content)
                batch, content = _batch(folder, listing, [content], [0]), None
                yield batch
                # From here on only the consumer can hold the member.
                batch.members.clear()
                content, lazy = lazy and lazy(), None
                if content:
                    content.detach()
        finally:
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
