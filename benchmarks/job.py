"""What one measuring process is told."""

from dataclasses import dataclass
from pathlib import Path

OURS, OLD = "ours", "torchdata 0.9.0"
WEBDATASET, SPDL, TORCH, NODES = "webdataset", "spdl", "torch", "torchdata.nodes"
DATASETS = "datasets"

WORKERS = 2
BATCH = 64
_QUICK_DIVISOR = 100

Figures = dict[str, float]


@dataclass(frozen=True)
class Job:
    contender: str
    # Holds the shards.
    folder: Path
    scale: int = 1
    quick: bool = False
    # Where the shards are read from, if not from the page cache, and the folder or URL that stands for `folder` there.
    place: str | None = None
    root: str | None = None

    def size(self, usual: int) -> int:
        """A size that stays when the data grows, such as a buffer's."""
        return max(usual // _QUICK_DIVISOR, 4) if self.quick else usual

    def amount(self, usual: int) -> int:
        """An amount of data."""
        return self.size(usual) * self.scale
