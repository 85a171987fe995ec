"""Files and streams for the tests of archives and records."""

import io
import zipfile

from torchdata.datapipes.iter import IterableWrapper


def opened(folder, files, mode="b", **options):
    """A pipe that opens `files`, a dict of names and bytes, written to `folder`."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return IterableWrapper([str(folder / name) for name in files]).open_files(mode, **options)


class Trickle(io.RawIOBase):
    """A stream that cannot seek and gives at most `step` bytes at a time, like a socket."""

    def __init__(self, data, step=3):
        self._data, self._step = io.BytesIO(data), step

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._step])


def given(path, stream):
    """A pipe of one item. Bytes become a seekable stream."""
    return IterableWrapper([(path, io.BytesIO(stream) if isinstance(stream, bytes) else stream)], deepcopy=False)


def contents(pipe):
    return [(path, stream.read()) for path, stream in pipe]


def zip_bytes(members, compression=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()
