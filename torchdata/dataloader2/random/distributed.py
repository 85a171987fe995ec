"""One seed for all ranks."""

from typing import Any

import torch


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """Rank 0's `seed`, on every rank. All ranks must call this together."""
    with torch.inference_mode(False):
        # torch has no unsigned 64-bit type that gloo can send.
        buffer = torch.tensor([seed - 2**63], dtype=torch.int64, device="cpu")
        torch.distributed.broadcast(buffer, src=0, group=process_group)
    return int(buffer) + 2**63
