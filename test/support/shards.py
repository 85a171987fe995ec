"""Writes tar shards in which each member's bytes follow from its name."""

import io
import os
import tarfile
from pathlib import Path


def payload(name, size=600):
    """The bytes of the member with this name or path."""
    text = os.fsencode(os.path.basename(name)) + b"\n"
    return (text * (size // len(text) + 1))[:size]


def tar_bytes(members, mode="w", mtime=0, **options):
    """An archive of `members`, each a name or a (name, bytes) pair. `options` go to `tarfile.open`."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode, **options) as tar:
        for member in members:
            name, data = (member, payload(member)) if isinstance(member, str) else member
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), mtime
            tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


def write_tar(path, members, mode="w", **options):
    """Write `tar_bytes(members, ...)` to `path`, and return that as a string."""
    Path(path).write_bytes(tar_bytes(members, mode, **options))
    return str(path)


def sample_keys(shard, samples):
    """The keys in shard number `shard`, without its path: "002-00000", "002-00001" and so on."""
    return [f"{shard:03}-{sample:05}" for sample in range(samples)]


def write_shards(folder, shards, samples, extensions=(".jpg", ".json"), compression=""):
    """Write WebDataset shards "shard-000.tar" and so on, of `samples` samples each. Returns their paths."""
    suffix = f".{compression}" if compression else ""
    return [
        write_tar(
            Path(folder) / f"shard-{shard:03}.tar{suffix}",
            [key + extension for key in sample_keys(shard, samples) for extension in extensions],
            f"w:{compression}",
        )
        for shard in range(shards)
    ]


def checked_key(sample):
    """The sample's key without its shard's path, once each member has been read and found right."""
    key = os.path.basename(sample["__key__"])
    members = {extension: stream.read() for extension, stream in sample.items() if extension != "__key__"}
    assert members
    assert members == {extension: payload(key + extension) for extension in members}
    return key
