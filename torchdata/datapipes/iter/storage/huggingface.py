"""Reads a dataset with Hugging Face's `datasets`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._io.redaction import Redaction
from torchdata.datapipes._optional import require
from torchdata.datapipes.utils.lengths import no_length


class HuggingFaceHubReader(Pipe[Any]):
    r"""Yield the rows of `datasets.load_dataset(dataset, **config_kwargs)`, which streams unless told otherwise.

    >>> import pathlib, unittest.mock
    >>> _ = pathlib.Path("rows.csv").write_text("x\n1\n2\n")
    >>> with unittest.mock.patch("datasets.config.HF_HUB_OFFLINE", True):
    ...     list(HuggingFaceHubReader("csv", data_files="rows.csv", cache_dir="cache"))
    [{'x': 1}, {'x': 2}]

    A dataset with several splits needs `split=`. Every worker reads all rows, as from any other source, so follow it
    with `sharding_filter`.
    """

    _unlisted = ("config_kwargs",)

    def __init__(self, dataset: str, **config_kwargs: Any) -> None:
        self._library()
        self.dataset = dataset
        self.config_kwargs = config_kwargs

    def _library(self) -> Any:
        return require("datasets", extra="huggingface", needed_by=type(self).__name__)

    def __iter__(self) -> Iterator[Any]:
        datasets = self._library()
        with Redaction(self.dataset, self.config_kwargs):
            rows = datasets.load_dataset(path=self.dataset, **{"streaming": True, **self.config_kwargs})
            if isinstance(rows, Mapping):
                if len(rows) != 1:
                    raise ValueError(f"{self.dataset} has the splits {list(map(str, rows))}. Pick one with `split=`.")
                (rows,) = rows.values()
            if isinstance(rows, datasets.IterableDataset) and get_worker_info() is not None:
                # Plain iteration would shard by torch's worker, and a sharding filter would then drop rows for good.
                for batch in rows.iter(batch_size=1):
                    yield {column: values[0] for column, values in batch.items()}
            else:
                yield from rows

    def __len__(self) -> int:
        raise no_length(self)
