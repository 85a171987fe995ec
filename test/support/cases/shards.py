import pyarrow
import pyarrow.parquet

from support.contract import Case
from support.shards import write_shards
from torchdata.datapipes.iter import IterableWrapper, JsonlSamples, Mix, ParquetSamples, TarSamples


def samples(request, compression="", **options):
    paths = write_shards(request.getfixturevalue("tmp_path"), shards=2, samples=3, compression=compression)
    return TarSamples(paths, **options)


def rows(request, kind):
    path = request.getfixturevalue("tmp_path") / "rows"
    path.write_text('{"n": 1}\n{"n": 2}\n')
    if kind is ParquetSamples:
        pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2]}), path)
    return kind(path)


CASES = [
    Case("iter.JsonlSamples", lambda request: rows(request, JsonlSamples), length=2),
    Case("iter.ParquetSamples", lambda request: rows(request, ParquetSamples), length=2),
    Case("iter.Mix", lambda request: Mix({"a": (samples(request), 1)}, epoch_size=6), length=6),
    Case("iter.Windows", lambda request: samples(request).batch(2).in_windows(3), length=4),
    Case("iter.SequencePacker", lambda request: IterableWrapper([[1, 2, 3], [4]]).pack_sequences(2)),
    Case("iter.LengthBatcher", lambda request: IterableWrapper(["a", "bb"]).batch_by_length(2), ordered=False),
    Case("iter.TarSamples", samples, length=6),
    Case("iter.TarSamples", lambda request: samples(request, "gz", shuffle=True), length=6, ordered=False),
]
