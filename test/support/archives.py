"""Files and streams for the tests of archives and records."""

import io
import struct
import zipfile
import zlib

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


class Endless(io.RawIOBase):
    """A stream of `start` and then `piece` again and again. Reading more than `budget` bytes fails the test."""

    def __init__(self, start, piece, budget=1 << 22):
        self._next, self._piece, self._budget = start, piece, budget

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self._next + self._piece * ((len(buffer) - len(self._next)) // len(self._piece) + 1)
        buffer[:], self._next = data[: len(buffer)], data[len(buffer) :]
        self._budget -= len(buffer)
        assert self._budget > 0, "no limit stopped the reader"
        return len(buffer)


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


def rar4_bytes(members, method=0x30, end=True, links=()):
    """An archive in the format of RAR 1.5 to 4. Members are stored, whatever `method` claims; None is a folder."""

    def block(kind, flags, body):
        header = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    out = b"Rar!\x1a\x07\x00" + block(0x73, 0, bytes(6))
    for name, content in members.items():
        data, name = content or b"", name.encode()
        mode = 0o120777 if name.decode() in links else 0o100644
        fields = (len(data), len(data), 3, zlib.crc32(data), 0x50210000, 29, method, len(name), mode)
        out += block(0x74, 0x80E0 if content is None else 0x8000, struct.pack("<IIBIIBBHI", *fields) + name) + data
    return out + (block(0x7B, 0, b"") if end else b"")


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def rar5_bytes(members):
    """An archive in the format of RAR 5, with stored members. None is a folder, and (type, target) a redirection."""

    def block(*numbers, tail=b""):
        header = b"".join(map(varint, numbers)) + tail
        header = varint(len(header)) + header
        return struct.pack("<I", zlib.crc32(header)) + header

    out = b"Rar!\x1a\x07\x01\x00" + block(1, 0, 0)
    for name, content in members.items():
        if isinstance(content, tuple):
            record = bytes([5, content[0], 0, len(content[1])]) + content[1].encode()
            extra = varint(len(record)) + record
            out += block(2, 1, len(extra), 0, 0, 0o120777, 0, 1, len(name), tail=name.encode() + extra)
            continue
        data, name = content or b"", name.encode()
        tail = struct.pack("<I", zlib.crc32(data)) + b"\x00\x01" + varint(len(name)) + name
        out += block(2, 2, len(data), 5 if content is None else 4, len(data), 0o100644, tail=tail) + data
    return out + block(5, 0, 0)
