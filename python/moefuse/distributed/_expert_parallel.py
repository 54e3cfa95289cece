"""A Mixture-of-Experts layer whose experts are spread over ranks, as a module."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from moefuse.distributed._handshake import failing_together, is_tracing_whole, require_agreement
from moefuse.distributed._shards import require_ascending, require_even_split
from moefuse.nn.moe import MoE


class ExpertParallel(MoE):
    """Shards the experts of `moe` in place, and is called like it, by each rank with its own tokens.

    Args:
        moe: gives up its parts, whose names stay, so that checkpoints fit both. The experts' parameters, and the
            buffers of quantised ones, become DTensors of the first rank's values: make the optimiser afterwards.
        group: a process group, by default the world, or a device mesh. The experts are split along a mesh's last
            axis and replicated along any other.

    The experts get the gradient of the mean of the ranks' losses. The router and the shared expert stay ordinary
    modules, for `data_parallel` or FSDP to average with the rest of the model. Every rank must make the same forward
    and backward calls, if need be with no tokens.
    """

    def __init__(self, moe: MoE, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
        torch.nn.Module.__init__(self)
        if type(moe) is not MoE:
            raise TypeError(f"moe must be a moefuse.nn.MoE, but is {type(moe).__name__}")
        mesh = group if isinstance(group, DeviceMesh) else _mesh_of(group, moe.router.weight)
        _choose_gpu(mesh, moe.router.weight)
        _require_same_layer(moe, mesh)  # From here on, whatever fails does so on every rank.
        require_even_split(moe.router.num_experts, mesh.size(-1))
        require_ascending(mesh, mesh.ndim - 1)
        _shard(moe.experts, moe.router.num_experts, mesh)
        moe.router._mesh = mesh

        self.mesh, self.hidden_size, self.training = mesh, moe.hidden_size, moe.training
        self.router, self.experts, self.shared_expert = moe.router, moe.experts, moe.shared_expert

    def forward(self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None) -> Tensor:
        if torch.compiler.is_compiling() and is_tracing_whole():
            return super().forward(x, mask, expert_ids=expert_ids)
        out: Tensor = self._forward_together(x, mask, expert_ids)
        return out

    @torch.compiler.disable(recursive=False)  # The parts are still compiled, and errors in compiling them pass here.
    def _forward_together(self, x: Tensor, mask: Tensor | None, expert_ids: Tensor | None) -> Tensor:
        with failing_together(*self._group_and_device()):
            return super().forward(x, mask, expert_ids=expert_ids)

    @torch.compiler.disable
    def _group_and_device(self) -> tuple[dist.ProcessGroup, str]:
        """Where the experts exchange tokens. They may have moved to a GPU since sharding, or be offloaded from one."""
        on_gpu = any(each.is_cuda for each in tensors_of(self.experts).values())
        return self.mesh.get_group(self.mesh.ndim - 1), "cuda" if on_gpu else self.mesh.device_type


def _mesh_of(group: dist.ProcessGroup | None, weight: Tensor) -> DeviceMesh:
    backends = dist.get_backend_config(group)  # As in "cpu:gloo,cuda:nccl", even where the program named none.
    on_gpu = weight.is_cuda or ("nccl" in backends and (weight.is_meta or "cpu:" not in backends))
    return DeviceMesh.from_group(group or dist.distributed_c10d._get_default_group(), "cuda" if on_gpu else "cpu")


def _choose_gpu(mesh: DeviceMesh, weight: Tensor) -> None:
    """DTensor and the collectives on objects use the current GPU, which is the first on every rank until it is set."""
    if mesh.device_type != "cuda":
        return
    if (device := weight.device if weight.is_cuda else mesh.get_group(0).bound_device_id) is not None:
        torch.cuda.set_device(device)
    elif not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count())


def _require_same_layer(moe: MoE, mesh: DeviceMesh) -> None:
    tensors = dict(moe.named_parameters()) | dict(moe.experts.named_buffers("experts"))
    facts = {name: f"{list(each.shape)} of {each.dtype}" for name, each in tensors.items()}
    everyone = [facts | {"router": repr(moe.router), "experts": repr(moe.experts)}]
    for group in reversed(mesh.get_all_groups()):
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, everyone, group)
        everyone = [rank for ranks in gathered for rank in ranks]
    require_agreement({name: [rank.get(name) for rank in everyone] for name in sorted(set().union(*everyone))})


def tensors_of(module: torch.nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=recurse)) | dict(module.named_buffers(recurse=recurse))


def _shard(experts: torch.nn.Module, count: int, mesh: DeviceMesh) -> None:
    stacks = tensors_of(experts)
    if any(isinstance(stack, DTensor) for stack in stacks.values()):
        raise ValueError("moe's experts are already sharded. Apply ExpertParallel once, and before fully_shard")
    if not stacks or any(stack.shape[:1] != (count,) for stack in stacks.values()):
        raise ValueError(f"moe's experts must keep all their weights in parameters or buffers of shape [{count}, ...]")
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    for owner in experts.modules():  # Not by the names in `stacks`, from which a wrapper may leave itself out.
        for name, stack in tensors_of(owner, recurse=False).items():
            sharded = distribute_tensor(stack.detach(), mesh, placements)
            is_parameter = isinstance(stack, torch.nn.Parameter)
            setattr(owner, name, torch.nn.Parameter(sharded, stack.requires_grad) if is_parameter else sharded)
