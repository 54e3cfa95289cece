"""The steps of a training loop at which PyTorch cannot mix plain parameters with DTensors, or mesh with mesh."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def data_parallel(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)` for all but the sharded experts, which average their own gradients.

    It must span the same ranks as the experts' group or mesh.
    """
    sharded = [name for name, each in model.named_parameters(remove_duplicate=False) if isinstance(each, DTensor)]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *sharded]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, **options)


def parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The parameters for an optimiser: a group for the plain ones, and one for each mesh."""
    by_mesh = defaultdict(list)
    for parameter in model.parameters():
        by_mesh[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    return [{"params": parameters} for parameters in by_mesh.values()]


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients down to a 2-norm of `max_norm` over all ranks' shards, and returns the norm they had."""
    groups = [[each for each in group["params"] if each.grad is not None] for group in parameter_groups(model)]
    norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups if group]
    total: Tensor = torch.nn.utils.get_total_norm([n.full_tensor() if isinstance(n, DTensor) else n for n in norms])
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total
