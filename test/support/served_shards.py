"""Shards on a loopback server that counts the bytes that are asked of it."""

import copy
import re
from pathlib import Path

from support.http_server import Resource, http_server
from support.shards import checked_key, sample_keys, write_tar


def keys(pipe):
    return [checked_key(sample) for sample in pipe]


def share(pipe, shares, number):
    pipe = copy.deepcopy(pipe)
    pipe.apply_sharding(shares, number)
    return pipe


def write_counted(folder, counts, extensions=(".jpg", ".json")):
    """Write "0.tar" and so on, with these numbers of samples. Returns all their keys."""
    for shard, count in enumerate(counts):
        write_tar(Path(folder, f"{shard}.tar"), [key + ext for key in sample_keys(shard, count) for ext in extensions])
    return [key for shard, count in enumerate(counts) for key in sample_keys(shard, count)]


def serve_folder(request, folder, **options):
    """A server with the files that are in `folder` now. `options` go to each `Resource`."""
    server = http_server(request)
    for path in Path(folder).rglob("*"):
        if path.is_file():
            server.add(f"/{path.relative_to(folder)}", Resource(path.read_bytes(), **options))
    return server


def take_bytes_asked(server):
    """The bytes of existing files that were asked for since the last call, but for the single byte that opens one."""
    total = 0
    for path, headers in zip(server.requests, server.request_headers, strict=True):
        if resource := server.routes.get(path.partition("?")[0]):
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "bytes=0-")).groups()
            size = len(resource.body[int(first) : int(last) + 1 if last else None])
            total += size if size > 1 else 0
    del server.requests[:], server.request_headers[:]
    return total
