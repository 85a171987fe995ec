"""Zip, rar and compressed files."""

from torchdata.datapipes.iter.archives.decompressor import CompressionType, Decompressor, Extractor
from torchdata.datapipes.iter.archives.rar_loader import RarArchiveLoader
from torchdata.datapipes.iter.archives.single_files import Bz2FileLoader, XzFileLoader
from torchdata.datapipes.iter.archives.zip_loader import ZipArchiveLoader

__all__ = [
    "Bz2FileLoader",
    "CompressionType",
    "Decompressor",
    "Extractor",
    "RarArchiveLoader",
    "XzFileLoader",
    "ZipArchiveLoader",
]
