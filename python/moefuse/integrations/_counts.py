"""Trainers count each expert's rows, and may keep the counts on the host."""

import torch
from torch import Tensor


def offs_of(counts: Tensor, rows: Tensor) -> Tensor:
    """The `offs` of `grouped_experts`. Only a copy to the GPU may be left under way."""
    return counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=rows.is_cuda)
