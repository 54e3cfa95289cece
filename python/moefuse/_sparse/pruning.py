"""Choosing a layer's blocks, and changing their number under a live parameter."""

import gc
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from moefuse._sparse.checks import checked_block_size
from moefuse._sparse.layout import BlockSparseLayout


def largest_blocks(dense: Tensor, block_size: int, density: float) -> BlockSparseLayout:
    """Of blocks with equal norms, the earlier rows and columns win."""
    size = checked_block_size(block_size)
    if not isinstance(dense, Tensor) or not dense.is_floating_point():
        kind = getattr(dense, "dtype", type(dense).__name__)
        raise TypeError(f"dense must be a torch.nn.Linear or a tensor of floats, but is {kind}")
    if dense.dim() != 2 or any(features % size for features in dense.shape):
        raise ValueError(f"dense must be [C, K], multiples of block_size {size}, but has shape {list(dense.shape)}")
    if not 0 <= density <= 1:
        raise ValueError(f"density must be from 0 to 1, but is {density}")
    if dense.is_meta:
        raise ValueError("dense must have values, but is on the meta device")
    blocks = dense.detach().reshape(dense.shape[0] // size, size, dense.shape[1] // size, size)
    norms = torch.linalg.vector_norm(blocks, dim=(1, 3), dtype=torch.promote_types(dense.dtype, torch.float32)).cpu()
    if norms.isnan().any():
        raise ValueError("dense must not hold NaN")
    ranks = norms.flatten().argsort(descending=True, stable=True).argsort()
    return BlockSparseLayout(ranks.view(norms.shape) < round(density * len(ranks)), size)


def require_resizable(layer: torch.nn.Module, parameters: Iterable[Tensor]) -> None:
    owners = [f"has a {type(each).__name__}" for each in parameters if type(each) is not torch.nn.Parameter]
    if getattr(layer, "_is_fsdp_managed_module", False):  # While they are gathered, its parameters look plain.
        owners.append("is under FSDP")
    if owners:
        raise RuntimeError(
            f"only plain parameters can change their number or size of blocks, but this layer {owners[0]}. "
            "Prune or load it before it is sharded or parametrised, or build it with the stored layout."
        )


def retire_wrappers(parameter: Tensor) -> None:
    """Stops training through each DistributedDataParallel around a parameter whose shape has changed.

    Such a wrapper no longer hears of its gradient, and the ranks would drift apart. Nothing leads from a module to its
    wrappers, so they are looked for among the instances of their class.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    for each in gc.get_referrers(DistributedDataParallel, *DistributedDataParallel.__subclasses__()):
        if isinstance(each, DistributedDataParallel) and any(own is parameter for own in each.parameters()):
            each.register_forward_pre_hook(_refuse_training)


def _refuse_training(*_call: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a block-sparse layer has changed its number or size of blocks, by pruning or loading, since this "
            "DistributedDataParallel was made. Wrap the model again."
        )


def refill(parameter: Tensor, values: Tensor) -> None:
    """Gives the parameter new memory, of any shape. Optimizers still know it, and it loses its gradient."""
    parameter.grad = None
    with torch.inference_mode(parameter.is_inference()):
        if values.shape != parameter.shape:
            # While an old loss lives, autograd holds gradients to the old shape. Only a change of type makes it forget.
            parameter.data = values.new_empty(
                0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64
            )
        parameter.data = values if values.is_inference() == parameter.is_inference() else values.clone()
    torch.autograd.graph.increment_version(parameter)


def keep_blocks(parameters: Sequence[Tensor], kept: Tensor, optimizer: torch.optim.Optimizer | None) -> None:
    """Cuts parameters [blocks, ...] down to the blocks `kept`, with their gradients and the optimizer's state."""
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {type(optimizer).__name__}")

    def cut(tensor: Tensor) -> Tensor:
        return tensor[kept.to(tensor.device)]

    changes = []  # None is made until all can be.
    for parameter in parameters:
        state = {} if optimizer is None else optimizer.state.get(parameter, {})
        arrays = {name: value for name, value in state.items() if isinstance(value, Tensor) and value.dim() > 0}
        if strangers := [name for name, value in arrays.items() if len(value) != len(kept)]:
            raise ValueError(
                f"optimizer does not keep {', '.join(strangers)} by blocks: prune without it, and renew it"
            )
        grad = None if parameter.grad is None else cut(parameter.grad)
        changes.append((parameter, cut(parameter), grad, state, {name: cut(value) for name, value in arrays.items()}))
    for parameter, values, grad, state, arrays in changes:
        refill(parameter, values)
        parameter.grad = grad
        state.update(arrays)
