"""Tar archives and WebDataset samples."""

from torchdata.datapipes.iter.tar.loader import TarArchiveLoader
from torchdata.datapipes.iter.tar.local import _TarShard
from torchdata.datapipes.iter.tar.member import _TarBytes, _TarMember, _TarSparseFile
from torchdata.datapipes.iter.tar.samples import WebDataset

# The private names appear in pickled members.
__all__ = ["TarArchiveLoader", "WebDataset", "_TarBytes", "_TarMember", "_TarShard", "_TarSparseFile"]
