"""Tar archives and WebDataset samples."""

from torchdata.datapipes.iter.tar.loader import TarArchiveLoader
from torchdata.datapipes.iter.tar.member import _TarMember
from torchdata.datapipes.iter.tar.samples import WebDataset
from torchdata.datapipes.iter.tar.shard import _TarShard
from torchdata.datapipes.iter.tar.sparse import _TarSparseFile
from torchdata.datapipes.iter.tar.spill import _TarBytes

# The private names appear in pickled members.
__all__ = ["TarArchiveLoader", "WebDataset", "_TarBytes", "_TarMember", "_TarShard", "_TarSparseFile"]
