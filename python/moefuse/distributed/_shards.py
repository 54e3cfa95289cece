"""Weights that are DTensors, sharded by expert along one axis of their mesh and replicated along any other."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def expert_group(weight: DTensor) -> dist.ProcessGroup:
    """The ranks that hold the weight's experts between them."""
    split = [axis for axis, placement in enumerate(weight.placements) if not placement.is_replicate()]
    if len(split) != 1 or not weight.placements[split[0]].is_shard(0):
        raise ValueError(
            "DTensor weights must be Shard(0) along one axis of their mesh and Replicate() along any other, "
            f"but are {weight.placements}"
        )
    return weight.device_mesh.get_group(split[0])


def warn_of_two_orders(weight: DTensor, group: dist.ProcessGroup) -> None:
    """PyTorch deals shards out by rank in the group, but slices and saves them by place in the mesh."""
    axis = next(axis for axis, placement in enumerate(weight.placements) if placement.is_shard())
    place = weight.device_mesh.get_coordinate()
    if place is not None and place[axis] != group.rank():
        warnings.warn(
            f"the ranks should ascend along the mesh's axis of experts, but are {weight.device_mesh.mesh.tolist()}. "
            "moefuse finds the experts where distribute_tensor puts them; a checkpoint would put them elsewhere",
            stacklevel=2,
        )


def require_even_split(experts: int, ranks: int) -> None:
    if experts == 0 or experts % ranks:
        raise ValueError(f"the number of experts must be a positive multiple of the {ranks} ranks, but is {experts}")


def local_experts(weight: DTensor) -> Tensor:
    """This rank's shard. As under data parallelism, its gradient is that of the mean of the ranks' losses."""
    local: Tensor = _AverageGradient.apply(weight.to_local(), weight)
    return local


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: DTensor) -> Tensor:
        ctx.mesh, ctx.placements = weight.device_mesh, weight.placements
        return shard

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        # The exchange has already brought together the tokens of the ranks along the sharded axis.
        grad = grad / ctx.mesh.size()
        for axis, placement in enumerate(ctx.placements):
            if placement.is_replicate():
                grad = grad.contiguous()
                dist.all_reduce(grad.detach(), group=ctx.mesh.get_group(axis))
        if torch.is_grad_enabled():
            # In PyTorch 2.11 the backward pass of `to_local` cuts the graph, which would lose a second derivative.
            return None, DTensor.from_local(grad, ctx.mesh, ctx.placements)
        return grad, None
