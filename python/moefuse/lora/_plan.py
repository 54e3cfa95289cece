"""Adapters on experts that are already sharded. They are whole and equal on all ranks, and each uses its share."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefuse.formats.packed import stored


def make_equal(factors: Iterable[Tensor], experts: Any) -> None:
    """Gives new factors the first rank's values, whatever the ranks' seeds."""
    _mesh_of_plan(experts)  # It raises unless the plan keeps experts whole.
    if (mesh := getattr(stored(getattr(experts, "down_proj", None)), "device_mesh", None)) is not None:
        for factor, group in itertools.product(factors, mesh.get_all_groups()):
            if not factor.is_meta:
                torch.distributed.broadcast(factor.detach(), group=group, group_src=0)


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
