"""Pipes that list, open and save files, here or on a remote store."""

from torchdata.datapipes.iter.storage.hashing import HashChecker
from torchdata.datapipes.iter.storage.saver import Saver

__all__ = ["HashChecker", "Saver"]
