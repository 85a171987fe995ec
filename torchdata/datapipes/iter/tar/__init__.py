"""Tar archives and WebDataset samples."""

from torchdata.datapipes.iter.tar.loader import TarArchiveLoader
from torchdata.datapipes.iter.tar.local import _TarShard
from torchdata.datapipes.iter.tar.member import _TarBytes, _TarMember, _TarSparseFile
from torchdata.datapipes.iter.tar.samples import WebDataset
from torchdata.datapipes.iter.tar.shard import ReadHistory, ShardScan, scan_shard, shard_samples

# The private names appear in pickled members.
__all__ = [
    "ReadHistory",
    "ShardScan",
    "TarArchiveLoader",
    "WebDataset",
    "_TarBytes",
    "_TarMember",
    "_TarShard",
    "_TarSparseFile",
    "scan_shard",
    "shard_samples",
]
