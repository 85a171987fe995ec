from support.contract import Case
from support.shards import write_shards
from torchdata.datapipes.iter import TarSamples


def samples(request, compression="", **options):
    paths = write_shards(request.getfixturevalue("tmp_path"), shards=2, samples=3, compression=compression)
    return TarSamples(paths, **options)


CASES = [
    Case("iter.TarSamples", samples, length=6),
    Case("iter.TarSamples", lambda request: samples(request, "gz", shuffle=True), length=6, ordered=False),
]
