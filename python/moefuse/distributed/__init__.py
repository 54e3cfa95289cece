"""Training with the experts spread over the ranks of `torch.distributed`."""

from moefuse.distributed._expert_parallel import ExpertParallel
from moefuse.distributed._training import clip_grad_norm_, data_parallel, parameter_groups

__all__ = ["ExpertParallel", "clip_grad_norm_", "data_parallel", "parameter_groups"]
