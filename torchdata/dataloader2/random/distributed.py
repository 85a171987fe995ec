"""One seed for all ranks."""

from typing import Any

import torch
import torch.distributed as dist


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """Rank 0's `seed`, on every rank. All ranks must call this together."""
    # torch has no unsigned 64-bit type that gloo can send.
    signed = torch.tensor([seed - 2**63], dtype=torch.int64, device="cpu")
    dist.broadcast(signed, src=0, group=process_group)
    return int(signed) + 2**63
