"""Writes TFRecord files byte by byte, so that the reader is checked against the format and not against itself."""

import struct

from support.archives import varint


def _field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def _feature(values):
    if not values:
        return b""
    if isinstance(values[0], bytes):
        return _field(1, b"".join(_field(1, value) for value in values))
    if isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(3, _field(1, b"".join(map(varint, values))))


def _map(entries):
    return b"".join(_field(1, _field(1, name.encode()) + _field(2, value)) for name, value in entries.items())


def example(context, sequences=None):
    out = _field(1, _map({name: _feature(values) for name, values in context.items()}))
    if sequences is not None:
        steps = {name: b"".join(_field(1, _feature(step)) for step in steps) for name, steps in sequences.items()}
        out += _field(2, _map(steps))
    return out


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_bytes(*records, checksum=checksum):
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + checksum(part) for part in parts)
