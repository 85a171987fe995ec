from functools import partial

from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper


def path_in(folder, name):
    return str(folder / name)


def fetch(name):
    return name, name.encode()


def on_disk(request):
    path_fn = partial(path_in, request.getfixturevalue("tmp_path"))
    return IterableWrapper(["a", "b", "c"]).on_disk_cache(path_fn).map(fetch).end_caching(same_filepath_fn=True)


def chained(request):
    return on_disk(request).on_disk_cache("{}.copy".format).open_files("b").end_caching(same_filepath_fn=True)


CASES = [
    Case("iter.InMemoryCacheHolder", lambda request: IterableWrapper(range(5)).in_memory_cache(), length=5),
    Case("iter.OnDiskCacheHolder", on_disk),
    Case("iter.EndOnDiskCacheHolder", chained),
]
