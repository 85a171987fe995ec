"""One seed for all ranks."""

from typing import Any

import torch

from torchdata.datapipes._ranks import broadcast_seed


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """Rank 0's `seed`, on every rank. All ranks must call this together."""
    return broadcast_seed(seed, process_group, torch.zeros(1, dtype=torch.int64, device="cpu"))
