"""Turns one input stream into members, a batch at a time."""

import tarfile
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Any, NamedTuple

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.streams import can_seek, is_text, parent_of_members
from torchdata.datapipes.iter.tar.buffered import buffered_run
from torchdata.datapipes.iter.tar.compression import compression_of, unpacker
from torchdata.datapipes.iter.tar.forward import ForwardArchive, ForwardFile
from torchdata.datapipes.iter.tar.headers import Header
from torchdata.datapipes.iter.tar.index import Index
from torchdata.datapipes.iter.tar.member import _TarMember
from torchdata.datapipes.iter.tar.names import folder_of
from torchdata.datapipes.iter.tar.runs import Run, read_run, run_of
from torchdata.datapipes.iter.tar.shard import _TarShard, local_shard
from torchdata.datapipes.iter.tar.source import Archive, Source, in_member, unreadable
from torchdata.datapipes.iter.tar.sparse import _TarSparseFile
from torchdata.datapipes.iter.tar.spill import LazyContent, SpillFile, _TarBytes, content_of

# So that `buffered_run` finds many members. Damage in these bytes is still reported only once it is reached.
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


def _batch(folder: str, run: Run, sources: Iterable[Source], offsets: Iterable[int]) -> Batch:
    spans: Any = zip(sources, run.sizes, offsets, strict=False)
    if run.sparse:
        (source, _, offset), (size, extents) = next(spans), run.sparse
        spans = [(_TarSparseFile(source, offset, extents), size, 0)]
    members = [_TarMember(f"{folder}{s}{e}", span) for s, e, span in zip(run.stems, run.extensions, spans, strict=True)]
    return Batch(run.stems, run.extensions, members)


def _with_members(path: str, runs: Iterator[Run]) -> Iterator[Run]:
    """The runs that hold members. Of the others, the first link and the end may give a warning."""
    warned = False
    for run in runs:
        if run.stems:
            yield run
        elif run.warning and (run.end is None or not warned):
            warned = True
            warnings.warn(f"The tar archive {path} {run.warning}", stacklevel=1)


def _forward_runs(archive: ForwardArchive, opened: tarfile.TarFile | None) -> Iterator[Run]:
    run = Run(0, {})
    if opened is not None:
        # Still at 0 if the first header was the end marker.
        first = opened.next() if opened.offset else None
        if first is None:
            return
        yield (run := run_of(archive, Header(first, opened.offset, dict(opened.pax_headers or {}))))
    while run.end is not None:
        ready = None if run.defaults else buffered_run(archive, run.end)
        yield (run := ready or read_run(archive, archive.pread, run.end, run.defaults, 1))


class ArchiveReader:
    """Reads the archives of one pass.

    `compression` is the one to insist on, if any. With `eager`, no member is given out before all its bytes are there.
    """

    def __init__(self, index: Index, compression: str | None, eager: bool) -> None:
        self._index, self._compression, self._eager = index, compression, eager
        self._spill = SpillFile()

    def _open(self, path: str, stream: Any) -> tuple[_TarShard | ForwardArchive, tarfile.TarFile | None]:
        """The uncompressed archive, and the `TarFile` that has taken its first header if that cannot be read again."""
        file, expected = _unwrapped(stream), self._compression
        if isinstance(file, tarfile.TarFile):
            opened, file, expected = file, _unwrapped(file.fileobj), None
            if not can_seek(file):
                return ForwardArchive(path, file.read, file.tell()), opened
            file.seek(0)
        if getattr(file, "closed", False):
            raise ValueError(f"load_from_tar got {path} already closed. Open it anew for each pass.")
        if not hasattr(file, "read") or is_text(file):
            raise TypeError(
                f"load_from_tar needs a binary stream, but {path} came with a {type(file).__name__}. "
                "Open files with open_files(mode='b')."
            )
        archive = local_shard(path, file) or ForwardArchive(path, file.read)
        found = compression_of(archive.pread(tarfile.BLOCKSIZE, 0))
        if expected not in (None, found):
            raise unreadable(path, 0, f"its format is {found!r}, but `mode` asks for {expected!r}. Use mode='r:*'.")
        if found == "tar":
            return archive, None
        packed = ForwardFile(archive) if isinstance(archive, ForwardArchive) else file
        return ForwardArchive(f"{path} (decompressed)", unpacker(found, packed, path), ahead=_UNPACK_AHEAD), None

    def _content(self, archive: Archive, run: Run) -> Source:
        name = run.stems[0] + run.extensions[0]
        try:
            content = content_of(archive, run.offsets[0], run.sizes[0], name, self._spill)
            if self._eager and isinstance(content, LazyContent):
                content.detach()
        except tarfile.ReadError as error:
            in_member(error, name)
            raise
        return content

    def batches(self, path: str, stream: Any) -> Generator[Batch, None, None]:
        """The members in `stream`, which is closed as soon as nothing needs it."""
        folder, path = folder_of(path), shown(path)
        cleanup = ExitStack()
        cleanup.enter_context(parent_of_members(stream))
        # The member that has yet to take all its bytes from the stream.
        lazy: weakref.ref[LazyContent] | None = None
        try:
            archive, opened = self._open(path, stream)
            if isinstance(archive, _TarShard):
                cleanup.close()
                for run in _with_members(path, self._index.runs(archive)):
                    yield _batch(folder, run, repeat(archive), run.offsets)
                return
            for run in _with_members(path, _forward_runs(archive, opened)):
                if run.contents:
                    yield _batch(folder, run, map(_TarBytes, run.contents), repeat(0))
                    continue
                content: Any = self._content(archive, run)
                if isinstance(content, LazyContent) and not self._eager:
                    lazy = weakref.ref(content)
                batch, content = _batch(folder, run, [content], [0]), None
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
