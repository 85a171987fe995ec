"""Recreates the two conditions of meta-pytorch/data#1161, either of which this package otherwise avoids."""

import io
import tarfile

from support.shards import tar_bytes
from torchdata.dataloader2.utils import process_reset_fn


def tarfile_member(data):
    archive = tarfile.open(fileobj=io.BytesIO(tar_bytes([("member", data)])))  # noqa: SIM115
    return archive.extractfile("member")


def with_tarfile_members(sample):
    """Our tar members pickle. Those of `tarfile`, which torchdata 0.9.0 yields, do not."""
    return {name: value if name == "__key__" else tarfile_member(value.read()) for name, value in sample.items()}


def reset_with_full_buffer(datapipe, info, seed_generator):
    """Our loader empties a shuffle buffer before it resets the graph. This fills it and resets once more."""
    running = iter(datapipe)
    next(running)
    return process_reset_fn(datapipe, info, seed_generator)
