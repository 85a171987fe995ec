"""Fast path: takes the small members that a forward-only archive has in its buffer all at once."""

from torchdata.datapipes.iter.tar import spill
from torchdata.datapipes.iter.tar.forward import ForwardArchive
from torchdata.datapipes.iter.tar.names import split_names
from torchdata.datapipes.iter.tar.runs import Run
from torchdata.datapipes.iter.tar.scan import scan

_MAX_MEMBERS = 256


def buffered_run(archive: ForwardArchive, offset: int) -> Run | None:
    """The members from `offset` on that need no further read, with their contents, if there are any."""
    buffer, start = archive.buffered(offset)
    names: list[str] = []
    starts: list[int] = []
    sizes: list[int] = []
    # A larger member belongs in the spill file.
    limit = min(len(buffer), start + spill.PAGE_BYTES)
    end = scan(lambda size, at: buffer[at : at + size], start, limit, _MAX_MEMBERS, names, starts, sizes)
    contents = [buffer[at : at + size] for at, size in zip(starts, sizes, strict=True)]
    return Run(offset + end - start, {}, *split_names(names), sizes=sizes, contents=contents) if names else None
