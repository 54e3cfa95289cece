"""Weights that are DTensors, sharded by expert along one axis of their mesh and replicated along any other."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from moefuse._layer.casts import cache
from moefuse.distributed._fsdp import gradient_divisor
from moefuse.formats import PackedWeights

_layouts: WeakKeyDictionary[DeviceMesh, tuple[tuple[int, ...], tuple[bool, ...]]] = WeakKeyDictionary()
_versions = WeakIdKeyDictionary()  # Of each DTensor when its shard was last used, by shard.


def expert_group(weight: DTensor) -> dist.ProcessGroup:
    """The ranks that hold the weight's experts between them."""
    split = [axis for axis, placement in enumerate(weight.placements) if not placement.is_replicate()]
    if len(split) != 1 or not weight.placements[split[0]].is_shard(0):
        raise ValueError(
            "DTensor weights must be Shard(0) along one axis of their mesh and Replicate() along any other, "
            f"but are {weight.placements}"
        )
    require_ascending(weight.device_mesh, split[0])
    return weight.device_mesh.get_group(split[0])


def group_named(name: Any) -> dist.ProcessGroup:
    """Operators take a process group by its name."""
    return dist.distributed_c10d._resolve_process_group(name)


def require_ascending(mesh: DeviceMesh, axis: int) -> None:
    """PyTorch deals shards out by rank in the group, but slices and saves them by place in the mesh."""
    ranks, ascends = _layout_of(mesh)
    if not ascends[axis]:
        raise ValueError(
            f"the ranks must ascend along the mesh's axis of experts, but are {ranks}: "
            "PyTorch would save the experts in another order than it deals them out"
        )


@torch.compiler.assume_constant_result
def _layout_of(mesh: DeviceMesh) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """The mesh's ranks, and whether they ascend along each axis."""
    if mesh not in _layouts:
        with _disable_current_modes():
            ranks = mesh.mesh
            ascends = tuple(bool((ranks.diff(dim=axis) > 0).all()) for axis in range(mesh.ndim))
            _layouts[mesh] = tuple(ranks.flatten().tolist()), ascends
    return _layouts[mesh]


def require_even_split(experts: int, ranks: int) -> None:
    if experts == 0 or experts % ranks:
        raise ValueError(f"the number of experts must be a positive multiple of the {ranks} ranks, but is {experts}")


def local_experts(name: str, stack: Tensor, gate_up: DTensor, into_main_grad: bool) -> Tensor:
    """This rank's shard. As under data parallelism, its gradient is that of the mean of the ranks' losses."""
    if isinstance(stack, PackedWeights):
        return stack.to_local()
    mesh, placements = gate_up.device_mesh, gate_up.placements
    weight = stack
    if not isinstance(weight, DTensor):  # Its gradient comes back whole, and FSDP divides it like any other.
        weight = DTensor.from_local(stack, mesh).redistribute(placements=placements)
    elif not torch.compiler.is_compiling() and cache.users and not weight.is_inference():
        _count_update(weight)
    if not (torch.is_grad_enabled() and stack.requires_grad):
        return weight.to_local()
    replicas = [mesh.get_group(axis).group_name for axis, each in enumerate(placements) if each.is_replicate()]
    source = None if into_main_grad else _shard_behind(stack)
    is_known = isinstance(stack, torch.nn.Parameter) or source is not None
    reduction = _layout_of(mesh)[0], ",".join(replicas), weight is stack, is_known
    if into_main_grad:
        _main_grad(name, weight)  # A missing one is better reported by forward.
        return _into_main_grad(weight.to_local(), name, weight, reduction)  # type: ignore[no-any-return]
    local: Tensor = _AverageGradient.apply(weight.to_local(), weight, reduction, source)
    return local


def _shard_behind(stack: Tensor) -> Tensor | None:
    """That of the parameter which a view or a scaled copy was made from. It tells whose model the stack is."""
    node: Any = None if torch.compiler.is_compiling() else stack.grad_fn
    while node is not None and node.next_functions:
        node = next((each for each, _ in node.next_functions if each is not None), None)
    leaf = getattr(node, "variable", None)
    return leaf._local_tensor.detach() if isinstance(leaf, torch.nn.Parameter) and isinstance(leaf, DTensor) else None


def _count_update(weight: DTensor) -> None:
    """An in-place update of a DTensor leaves its shard's version as it was, and `fp8.cached_weights` goes by that."""
    shard = weight._local_tensor
    if _versions.setdefault(shard, weight._version) != weight._version:
        _versions[shard] = weight._version
        torch.autograd.graph.increment_version(shard)


@torch.library.custom_op("moefuse::_average_gradient", mutates_args=())
def _average(
    grad: Tensor, shard: Tensor, ranks: Sequence[int], replica_groups: str, follows_fsdp: bool, is_known: bool
) -> Tensor:
    """The exchange has already brought together the tokens of the ranks along the sharded axis.

    As an operator, it asks FSDP when it runs and not when it is compiled.
    """
    mean = grad.new_empty(grad.shape)
    divisor = gradient_divisor(list(ranks), shard if is_known else None) if follows_fsdp else len(ranks)
    torch.div(grad, divisor, out=mean)
    for name in filter(None, replica_groups.split(",")):
        dist.all_reduce(mean, group=group_named(name))
    return mean


_average.register_fake(lambda grad, *_rest: grad.new_empty(grad.shape))
_average.register_autograd(lambda _ctx, grad: (grad, *[None] * 5))  # It only leads on to the experts' refusal.


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: DTensor, reduction: tuple[Any, ...], source: Tensor | None) -> Tensor:
        ctx.mesh, ctx.placements, ctx.reduction = weight.device_mesh, weight.placements, reduction
        ctx.shard = shard.detach() if source is None else source
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _average(grad, ctx.shard, *ctx.reduction)
        if torch.is_grad_enabled():
            # In PyTorch 2.11 the backward pass of `to_local` cuts the graph, which would lose a second derivative.
            return None, DTensor.from_local(grad, ctx.mesh, ctx.placements), None, None
        return grad, None, None, None


def _main_grad(name: str, weight: DTensor) -> Tensor:
    """This rank's part of the buffer. It is looked up each time, since trainers may replace it before backward."""
    buffer = getattr(weight, "main_grad", None)
    if isinstance(buffer, DTensor) and buffer.placements == weight.placements:
        buffer = buffer.to_local()
    shape = weight.to_local().shape
    if type(buffer) is not Tensor or buffer.dtype != torch.float32 or buffer.shape != shape:
        raise ValueError(
            f"accumulate_into_main_grad needs {name}.main_grad to be a float32 DTensor like {name}, or this rank's "
            f"shard of one, {list(shape)}. Set it on the parameter, and pass that parameter itself"
        )
    return buffer


def _into_main_grad(shard: Tensor, name: str, weight: DTensor, reduction: tuple[Any, ...]) -> Any:
    if hasattr(weight, "grad_added_to_main_grad"):  # Megatron's hook adds a gradient that is not marked as added.
        return _AverageGradient.apply(shard, weight, reduction, None)
    return _AddToMainGrad.apply(weight._local_tensor, weight, name, reduction)


class _AddToMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: DTensor, name: str, reduction: tuple[Any, ...]) -> Tensor:
        ctx.weight, ctx.name_of_weight, ctx.reduction = weight, name, reduction
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("accumulate_into_main_grad does not work with create_graph=True")
        mean = _average(grad.float(), ctx.weight._local_tensor, *ctx.reduction)
        _main_grad(ctx.name_of_weight, ctx.weight).add_(mean)
        return None, None, None, None
