"""Telling a forward pass from its repetition under activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_recomputing() -> bool:
    """Either kind of checkpoint repeats the forward pass from within a backward one."""
    return torch._C._current_graph_task_id() != -1


def outside_checkpoint(effect: Callable[..., object], *arguments: Any) -> None:
    """While compiling: lets `effect` change Python's state within a checkpoint, in the forward pass alone."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(effect, *arguments)


@torch.library.custom_op("moefuse::_add_once_", mutates_args=["total"])
def add_once_(total: Tensor, amount: Tensor) -> None:
    """Adds, unless this is a recomputation. As an operator, it decides when it runs and not when it is compiled."""
    if not is_recomputing():
        total.add_(amount)
