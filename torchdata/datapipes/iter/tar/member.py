"""The stream that `load_from_tar` yields for each member."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Protocol

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.iter.tar.headers import unreadable


class Source(Protocol):
    """Where a member's bytes are."""

    def read_exactly(self, size: int, offset: int) -> bytes: ...


# A source, and the size and offset of the member's bytes in it.
Span = tuple[Source, int, int]

_MAX_BUFFER_BYTES = 1 << 16
# What a closed member refers to.
_NOTHING: Any = (None, 0, 0)


class _TarBytes:
    """A member in memory."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _TarBytes, (self._data,)

    def read_exactly(self, size: int, offset: int) -> bytes:
        return self._data[offset : offset + size]


class MissingTarget:
    """A link whose file is not to be had. Reading it is an error, so an archive is of use to those who do not."""

    def __init__(self, path: str, reason: str) -> None:
        self._path, self._reason = path, reason

    def read_exactly(self, size: int, offset: int) -> bytes:
        raise unreadable(self._path, offset, self._reason)


class _TarSparseFile:
    """The file whose `extents`, each a start and a length, are stored end to end from `offset` in `source`."""

    def __init__(self, source: Source, offset: int, extents: list[tuple[int, int]]) -> None:
        self._source = source
        self._extents = extents
        self._stored_at = list(accumulate((length for _, length in extents), initial=offset))

    def read_exactly(self, size: int, offset: int) -> bytes:
        data = bytearray(size)
        # The first extent that ends after `offset`.
        for number in range(bisect_right(self._extents, offset, key=sum), len(self._extents)):
            start, length = self._extents[number]
            low, high = max(start, offset), min(start + length, offset + size)
            if low >= high:
                break
            part = self._source.read_exactly(high - low, self._stored_at[number] + low - start)
            data[low - offset : high - offset] = part
        return bytes(data)


class _Window(io.RawIOBase):
    mode = "rb"

    def __init__(self, name: str, span: Span, position: int) -> None:
        self.name = name
        self._source, self._size, self._offset = span
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        # Kept inside the member, as tarfile's members do.
        self._position = min(max((0, self._position, self._size)[whence] + offset, 0), self._size)
        return self._position

    def _take(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        data = self._source.read_exactly(size, self._offset + self._position) if size else b""
        self._position += size
        return data

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._take(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._source = _NOTHING[0]
        super().close()


class _TarMember(StreamWrapper):
    """A complete binary file over a span of bytes.

    Most members are read whole or not at all, so the file object behind the wrapper is made only when it is needed.
    """

    # Shuffle buffers hold many members, and each further object that one owns costs a cache miss when it leaves.
    __slots__ = ("_extension", "_folder", "_offset", "_size", "_source", "_stem", "_unread")

    # The defaults spare each member the cost of `StreamWrapper.__init__`.
    child_counter = 0
    parent_stream = None
    close_on_last_child = False
    closed = False
    _file: io.BufferedReader | None = None

    def __init__(self, folder: str, span: Span, stem: str = "", extension: str = "", data: bytes | None = None) -> None:
        """The name is its three parts joined, however it is split. `data` is the span's bytes, if they are at hand."""
        self._folder, self._stem, self._extension = folder, stem, extension
        self._source, self._size, self._offset = span
        # For as long as nothing has touched the member: its data, or else True.
        self._unread: bytes | bool = data or True

    @property
    def name(self) -> str:
        return f"{self._folder}{self._stem}{self._extension}"

    @name.setter
    def name(self, name: str) -> None:
        self._folder, self._stem, self._extension = name, "", ""

    @property
    def _span(self) -> Span:
        return self._source, self._size, self._offset

    # Reference counts release all that a member holds. A finalizer cannot be disinherited, and this one runs in C.
    __del__ = tuple  # type: ignore[assignment]

    def read(self, size: int | None = -1) -> bytes:
        if size == -1 and (data := self._unread):
            if data is True:
                data = self._source.read_exactly(self._size, self._offset)
            self._unread = False
            return data
        return self.file_obj.read(size)

    def getvalue(self) -> bytes:
        """The whole member, as from `io.BytesIO`: the position neither matters nor moves."""
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        if isinstance(data := self._unread, bytes):
            return data
        source, size, offset = self._span
        return source.read_exactly(size, offset)

    @property
    def file_obj(self) -> io.BufferedReader:  # type: ignore[override]
        if self._file is None:
            window = _Window(self.name, self._span, 0 if self._unread else self._span[1])
            self._file, self._unread = io.BufferedReader(window, min(window._size + 1, _MAX_BUFFER_BYTES)), False
            if self.closed:
                self._file.close()
        return self._file

    def __getattr__(self, name: str) -> Any:
        # Libraries probe objects for special names, which is no reason to make the file.
        if name.startswith("_") or not hasattr(io.BufferedReader, name):
            raise AttributeError(f"a tar member has no attribute {name!r}")
        return getattr(self.file_obj, name)

    def close(self) -> None:  # type: ignore[override]
        self.closed, self._unread = True, False
        self._source, self._size, self._offset = _NOTHING
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> "_TarMember":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        # Not the file itself, which a generator that delegates to it would close at a `break`.
        return iter(self.file_obj.readline, b"")

    def __repr__(self) -> str:
        return f"StreamWrapper<{shown_key(self.name)},{'closed' if self.closed else f'{self._span[1]} bytes'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._unread:
            return _TarMember, (self.name, self._span)
        return _TarMember, (self.name, self._span), {"position": None if self.closed else self.file_obj.tell()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["position"] is None:
            self.close()
        else:
            self.file_obj.seek(state["position"])


class CopiedMember(_TarMember):
    """A member that has its own bytes, and pickles as any other.

    It is made for every member of an indexed shard, so it has no `__init__` in Python. Its maker sets `_stem` and
    `_extension`, which together are the whole name, and sets both `_data` and `_unread` to the bytes.
    """

    __slots__ = ("_data",)
    _data: bytes
    _folder = ""
    __init__: Any = object.__init__

    @property
    def _span(self) -> Span:
        return _TarBytes(self._data), len(self._data), 0

    def close(self) -> None:  # type: ignore[override]
        self._data = b""
        super().close()


# pandas and others tell binary files from text files this way.
io.BufferedIOBase.register(_TarMember)
