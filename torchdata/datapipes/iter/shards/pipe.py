"""The sharded sources, one for each format."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchdata.datapipes.iter.shards.jsonl_format import JsonlFormat
from torchdata.datapipes.iter.shards.locations import Location
from torchdata.datapipes.iter.shards.parquet_format import ParquetFormat
from torchdata.datapipes.iter.shards.shard_set import _ShardSet
from torchdata.datapipes.iter.shards.source import ShardedSource
from torchdata.datapipes.iter.shards.subsets import _Subset
from torchdata.datapipes.iter.shards.tar_format import TarFormat


class TarSamples(ShardedSource):
    """Yields the samples of WebDataset tar shards, shuffled and split evenly between ranks and workers.

    >>> import io, tarfile
    >>> with tarfile.open("train-0.tar", "w") as tar:
    ...     for name in "cat.txt", "dog.txt":
    ...         info = tarfile.TarInfo(name)
    ...         info.size = 3
    ...         tar.addfile(info, io.BytesIO(name[:3].encode()))
    >>> samples = TarSamples("train-*.tar")
    >>> len(samples), [(sample["__key__"], sample[".txt"].read()) for sample in samples]
    (2, [('train-0.tar/cat', b'cat'), ('train-0.tar/dog', b'dog')])

    The samples are those of `load_from_tar().webdataset()`. `DataLoader2` resumes it without replaying the epoch,
    also with other numbers of ranks and workers. It needs no `sharding_filter`. It can `split`, `select` and `join`,
    and gives a sample by its number or key, as in `samples[0]`. See docs/sources.md.

    Args:
        shards: a path, folder, glob, URL or brace pattern, or a list of them.
        shuffle: whether each epoch has another order, which mixes nearly as well as a full shuffle.
        buffer_size: how many samples a worker mixes at a time. It holds twice that. By default, as many as take 48 MB.
        counts: the number of samples in each shard, as a mapping by file name or URL, or a JSON file. Without it,
            local shards are scanned once, and remote ones need an index or a file of counts beside them.
        epoch_size: the samples in an epoch, over all ranks. Each epoch goes on where the last one ended.
        cache: a local folder that keeps downloaded bytes, which all workers and jobs on a machine can share.
        cache_bytes: the most that this folder may hold.
        storage_options: for the client of the shards' store.
        on_error: "warn" skips what cannot be read of a damaged shard, where "raise" raises `tarfile.ReadError`.
    """

    _format = TarFormat()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_table" in state:
            # The pipeline in a state of format 2 has the fields of its one set of shards as attributes.
            names = "_table", "storage_options", "cache", "cache_bytes", "_summary", "on_error"
            table, options, cache, cache_bytes, summary, on_error = (vars(self).pop(name, None) for name in names)
            cache = cache and (cache, cache_bytes)
            self._sets = (_ShardSet(self._format, table, _Subset(), options, cache, summary, on_error == "warn"),)


class ParquetSamples(ShardedSource):
    """Yields the rows of Parquet files as dicts. It needs pyarrow, and no index.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"], "score": [1, 2]}), "0.parquet")
    >>> list(ParquetSamples("*.parquet", columns=["text"]))
    [{'text': 'a'}, {'text': 'b'}]

    Args:
        shards: a path, folder, glob, URL or brace pattern, or a list of them.
        columns: the columns to fetch. By default, all.
        options: those of `TarSamples`, such as `shuffle`. It also has the same methods.
    """

    def __init__(
        self, shards: Location | Iterable[Location], *, columns: Sequence[str] | None = None, **options: Any
    ) -> None:
        self._format = ParquetFormat(columns)
        super().__init__(shards, **options)


class JsonlSamples(ShardedSource):
    """Yields the rows of JSON Lines files, which may be compressed, as dicts.

    >>> _ = open("0.jsonl", "w").write('{"text": "a"}\\n\\n{"text": "b"}\\n')
    >>> list(JsonlSamples("*.jsonl"))
    [{'text': 'a'}, {'text': 'b'}]

    It has the arguments and methods of `TarSamples`. A bad row is an error that names its file and line.
    """

    _format = JsonlFormat()
