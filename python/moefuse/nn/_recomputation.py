"""Telling a forward pass from its repetition under activation checkpointing."""

import torch
from torch import Tensor


def is_recomputing() -> bool:
    """Either kind of checkpoint repeats the forward pass from within a backward one."""
    return torch._C._current_graph_task_id() != -1


@torch.library.custom_op("moefuse::_add_once_", mutates_args=["total"])
def add_once_(total: Tensor, amount: Tensor) -> None:
    """Adds, unless this is a recomputation. As an operator, it decides when it runs and not when it is compiled."""
    if not is_recomputing():
        total.add_(amount)
