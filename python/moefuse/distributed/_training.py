"""The steps of a training loop at which PyTorch cannot mix plain parameters with DTensors, or mesh with mesh."""

import warnings
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def data_parallel(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)` for all but the sharded experts, which average their own gradients.

    It must span the same ranks as the experts' group or mesh. If `options` name a group, it should not be the experts'.
    """
    sharded = _sharded_parameters(model)
    mesh = options.get("device_mesh")
    given = options.get("process_group") if mesh is None else mesh.get_group()
    group = given or dist.distributed_c10d._get_default_group()
    _warn_of_drift(sharded, dist.get_process_group_ranks(group))
    if given is None and any(group in each.device_mesh.get_all_groups() for each in sharded.values()):
        # Where the ranks use different parameters, their buckets fall between different exchanges of tokens. One
        # group would pair the one kind of message with the other.
        options["process_group"] = dist.new_group(timeout=_timeout_of(group))

    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *sharded]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, **options)


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """None, which stands for the default, if its backend does not tell."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout


def _sharded_parameters(model: torch.nn.Module) -> dict[str, DTensor]:
    """Under both names by which DDP looks each up. They differ for the model's own parameters, and in some wrappers."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        named |= {f"{path}.{name}": each for name, each in module.named_parameters(recurse=False)}
    return {name: each for name, each in named.items() if isinstance(each, DTensor)}


def _warn_of_drift(sharded: dict[str, DTensor], ranks: list[int]) -> None:
    for name, parameter in sharded.items():
        spanned = parameter.device_mesh.mesh.flatten().tolist()
        if parameter.requires_grad and not set(ranks) <= set(spanned):
            warnings.warn(
                f"{name} averages its gradient over ranks {spanned}, but data_parallel spans {ranks}, so its copies "
                "will drift apart unless you average them. Give ExpertParallel a 2-D mesh of all these ranks",
                stacklevel=3,
            )
            return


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
