"""Adapters under Transformers' expert-parallel plan. They are whole and equal on all ranks, and each uses its share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def make_equal(factors: Iterable[Tensor], experts: Any) -> None:
    """Gives new factors the first rank's values, whatever the ranks' seeds."""
    if (mesh := _mesh_of_plan(experts)) is not None:
        for factor in factors:
            if not factor.is_meta:
                torch.distributed.broadcast(factor.detach(), group=mesh.get_group(), group_src=0)


def own_share(factor: Tensor, experts: Any) -> Tensor:
    """That of this rank's experts. Backward gathers the gradients of all."""
    if (mesh := _mesh_of_plan(experts)) is None:
        return factor
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(factor, mesh).redistribute(placements=[Shard(0)]).to_local()


def _mesh_of_plan(experts: Any) -> Any:
    """The mesh over which Transformers has spread these experts, or None."""
    weights: Any = getattr(experts, "down_proj", None) if getattr(experts, "_is_hooked", False) else None
    if not hasattr(weights, "device_mesh"):
        return None
    if len(weights.placements) != 1 or not weights.placements[0].is_shard(0):
        raise ValueError(
            f"adapters need each rank to hold whole experts, but those of {type(experts).__name__} are "
            f"{weights.placements}: load the model with DistributedConfig(enable_expert_parallel=True), without FSDP"
        )
    return weights.device_mesh
