from support.contract import Case
from support.shards import write_shards
from torchdata.datapipes.iter import IterableWrapper


def members(request, compression="", **options):
    paths = write_shards(request.getfixturevalue("tmp_path"), shards=2, samples=3, compression=compression)
    return IterableWrapper(paths).open_files("b").load_from_tar(**options)


CASES = [
    Case("iter.TarArchiveLoader", members),
    Case("iter.TarArchiveLoader", lambda request: members(request, "gz", length=12, on_error="warn"), length=12),
    Case("iter.WebDataset", lambda request: members(request).webdataset()),
]
