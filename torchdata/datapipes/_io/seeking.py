"""Makes a stream cheap to seek in, for formats whose index is at the end."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.member import Member
from torchdata.datapipes._io.streams import CHUNK_BYTES, can_seek, parent_of_members, read_up_to, unwrapped

_SPOOL_IN_MEMORY_BYTES = 1 << 24
# Modules whose files seek backwards by unpacking again from the start.
_SLOW_TO_SEEK = (Member.__module__, "zipfile", "gzip", "bz2", "lzma")


def _spooled(stream: Any) -> StreamWrapper:
    """A seekable copy of the rest of `stream`, in memory while it is small."""
    # SpooledTemporaryFile is not a whole file object before Python 3.11.
    head = read_up_to(stream, _SPOOL_IN_MEMORY_BYTES)
    if len(head) < _SPOOL_IN_MEMORY_BYTES:
        return StreamWrapper(io.BytesIO(head))
    copy = StreamWrapper(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(head)
    shutil.copyfileobj(stream, copy, CHUNK_BYTES)
    copy.seek(0)
    return copy


@contextmanager
def random_access(stream: Any) -> Iterator[StreamWrapper]:
    """Like `parent_of_members`, but of a copy where `stream` cannot seek cheaply."""
    if not can_seek(stream) or type(unwrapped(stream)).__module__ in _SLOW_TO_SEEK:
        with closing(stream):
            stream = _spooled(stream)
    with parent_of_members(stream) as parent:
        yield parent
