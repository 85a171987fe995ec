import bz2
import gzip
import lzma

import pytest

from support.archives import opened, rar5_bytes, zip_bytes
from support.contract import Case


def files(request, suffix, pack):
    return opened(request.getfixturevalue("tmp_path"), {f"{name}{suffix}": pack(name.encode()) for name in "ab"})


def zip_of(data):
    return zip_bytes({"1.txt": data, "2.txt": data * 2})


def rars(request):
    pytest.importorskip("rarfile")
    return files(request, ".rar", lambda data: rar5_bytes({"1.txt": data, "2.txt": data * 2})).load_from_rar()


CASES = [
    Case("iter.RarArchiveLoader", rars),
    Case("iter.ZipArchiveLoader", lambda request: files(request, ".zip", zip_of).load_from_zip()),
    Case("iter.Bz2FileLoader", lambda request: files(request, ".bz2", bz2.compress).load_from_bz2(2), length=2),
    Case("iter.XzFileLoader", lambda request: files(request, ".xz", lzma.compress).load_from_xz()),
    Case("iter.Decompressor", lambda request: files(request, ".gz", gzip.compress).decompress()),
    Case("iter.Extractor", lambda request: files(request, "", gzip.compress).extract("gzip")),
]
