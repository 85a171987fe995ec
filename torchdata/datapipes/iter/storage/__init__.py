"""Listing, reading and saving files, local and remote."""

from torchdata.datapipes.iter.storage.ais import AISFileLister, AISFileLoader
from torchdata.datapipes.iter.storage.by_fsspec import FSSpecFileLister, FSSpecFileOpener, FSSpecSaver
from torchdata.datapipes.iter.storage.by_iopath import IoPathFileLister, IoPathFileOpener, IoPathSaver
from torchdata.datapipes.iter.storage.hashing import HashChecker
from torchdata.datapipes.iter.storage.huggingface import HuggingFaceHubReader
from torchdata.datapipes.iter.storage.online import GDriveReader, HttpReader, OnlineReader
from torchdata.datapipes.iter.storage.s3 import S3FileLister, S3FileLoader
from torchdata.datapipes.iter.storage.saver import Saver

__all__ = [
    "AISFileLister",
    "AISFileLoader",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "GDriveReader",
    "HashChecker",
    "HttpReader",
    "HuggingFaceHubReader",
    "IoPathFileLister",
    "IoPathFileOpener",
    "IoPathSaver",
    "OnlineReader",
    "S3FileLister",
    "S3FileLoader",
    "Saver",
]
