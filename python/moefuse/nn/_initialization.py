"""Random weights that are also right when they are sharded over ranks."""

from typing import Any

import torch
import torch.distributed as dist


@torch.no_grad()
def uniform_(weight: Any, bound: float) -> None:
    """Draws values within ±bound. Whatever the ranks' seeds, a DTensor's shards differ and copies agree."""
    if weight.is_meta or not hasattr(weight, "device_mesh"):
        torch.nn.init.uniform_(weight, -bound, bound)
        return
    mesh, local = weight.device_mesh, weight.to_local()
    seed, shard = torch.randint(2**62, (1,), device=local.device), 0
    for axis, placement in enumerate(weight.placements):
        dist.broadcast(seed, group=mesh.get_group(axis), group_src=0)
        if not placement.is_replicate():
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
    local.uniform_(-bound, bound, generator=torch.Generator(local.device).manual_seed(int(seed) + shard))
