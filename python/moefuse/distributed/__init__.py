"""Training with the experts spread over the ranks of `torch.distributed`."""

import torch

from moefuse.distributed import _mixed_lists
from moefuse.distributed._expert_parallel import ExpertParallel
from moefuse.distributed._training import clip_grad_norm_, data_parallel, parameter_groups

__all__ = ["EXCHANGE_OPERATORS", "ExpertParallel", "clip_grad_norm_", "data_parallel", "parameter_groups"]

#: A selective checkpoint that keeps the results of these repeats no exchange.
EXCHANGE_OPERATORS = [
    torch.ops.moefuse._shake_hands.default,
    torch.ops._c10d_functional.all_to_all_single.default,
    torch.ops.moefuse._copy_after.default,
]

_mixed_lists.register()
