"""The seeds that a loader hands to its pipes, workers and ranks."""

from torchdata.dataloader2.random.distributed import dist_share_seed
from torchdata.dataloader2.random.seed_generator import SeedGenerator
from torchdata.datapipes._base import publish

__all__ = ["SeedGenerator", "dist_share_seed"]

publish(globals())
