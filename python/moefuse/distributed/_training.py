"""Data parallelism for a model of which some parameters are sharded, and the steps of a training loop on it."""

from collections import defaultdict
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from moefuse.distributed._expert_parallel import ExpertParallel, tensors_of


def data_parallel(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)` for all but the sharded experts, which average their own gradients.

    It must span the experts' group or mesh. Where it spans several, the copies of each shard are kept equal too.
    """
    sharded = _sharded_tensors(model)
    mesh = options.get("device_mesh")
    given = options.get("process_group") if mesh is None else mesh.get_group()
    group = given or dist.distributed_c10d._get_default_group()
    _require_whole_meshes(model, group)
    _tie_copies(list({id(each): each for each in sharded.values()}.values()), group)
    if given is None and any(group in each.device_mesh.get_all_groups() for each in sharded.values()):
        # On the experts' group, tokens would queue behind buckets of gradients.
        options["process_group"] = dist.new_group(timeout=_timeout_of(group))

    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *sharded]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    paths_may_differ = sharded and options.get("find_unused_parameters")
    return (_ReducingLast if paths_may_differ else DistributedDataParallel)(model, **options)


class _ReducingLast(DistributedDataParallel):
    """Holds every bucket back until the exchanges of the backward pass are over.

    Where ranks use different parameters, their buckets would fill between different exchanges, and NCCL can deadlock
    unless all ranks issue their collectives in one order, across groups too.
    """

    def _run_ddp_forward(self, *inputs: Any, **options: Any) -> Any:
        trained = [each for each in self.module.parameters() if each.requires_grad and not isinstance(each, DTensor)]
        zero = _LastInBackward.apply(*trained)
        outputs = super()._run_ddp_forward(*inputs, **options)  # type: ignore[no-untyped-call]
        return tree_map_only(Tensor, lambda each: each + zero.to(each) if each.requires_grad else each, outputs)


class _LastInBackward(torch.autograd.Function):
    """A zero that the parameters' gradients wait for. Autograd runs its node last, since it was made first."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _require_whole_meshes(model: torch.nn.Module, group: dist.ProcessGroup) -> None:
    ranks = dist.get_process_group_ranks(group)
    for layer in model.modules():
        if isinstance(layer, ExpertParallel) and not set(spanned := layer.mesh.mesh.flatten().tolist()) <= set(ranks):
            raise ValueError(
                f"data_parallel must span the experts' ranks, {spanned}, or their routers would drift apart, "
                f"but it spans {ranks}"
            )


def _tie_copies(parameters: list[DTensor], group: dist.ProcessGroup) -> None:
    """Ranks at the same place of different meshes hold copies. They get the first's values and the mean gradient."""
    by_mesh = defaultdict(list)
    for parameter in parameters:
        by_mesh[parameter.device_mesh].append(parameter)
    for mesh, shards in by_mesh.items():
        places: list[Any] = [None] * group.size()
        dist.all_gather_object(places, mesh.get_coordinate(), group)
        members = zip(dist.get_process_group_ranks(group), places, strict=True)
        holders = [rank for rank, place in members if place == mesh.get_coordinate()]
        if len(holders) == 1:
            continue
        copies = dist.new_group(holders, _timeout_of(group), use_local_synchronization=True)
        for shard in shards:
            dist.broadcast(shard.to_local().detach(), group=copies, group_src=0)
            if isinstance(shard, torch.nn.Parameter):
                trains = shard.requires_grad  # One that is frozen now may train later.
                shard.requires_grad_().register_hook(partial(_mean_over, copies))
                shard.requires_grad_(trains)


def _mean_over(group: dist.ProcessGroup, grad: DTensor | None) -> Any:
    if grad is None:
        raise RuntimeError("accumulate_into_main_grad needs ExpertParallel's mesh to span all of data_parallel's ranks")
    mean: Any = grad / group.size()
    dist.all_reduce(mean.detach().to_local(), group=group)
    return mean


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """None, which stands for the default, if its backend does not tell."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout


def _sharded_tensors(model: torch.nn.Module) -> dict[str, DTensor]:
    """Under both names by which DDP looks each up. They differ for the model's own parameters, and in some wrappers."""
    named: dict[str, Tensor] = dict(model.named_buffers(remove_duplicate=False))
    named |= dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        named |= {f"{path}.{name}": each for name, each in tensors_of(module, recurse=False).items()}
    return {name: each for name, each in named.items() if isinstance(each, DTensor)}


def parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The parameters for an optimiser, as one group: `GradScaler` then skips all of a step that overflows anywhere."""
    return [{"params": list(model.parameters())}]


def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients down to a 2-norm of `max_norm` over all ranks' shards, and returns the norm they had."""
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm
