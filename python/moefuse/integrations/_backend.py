"""The function that Transformers calls in place of an experts module's forward."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from moefuse._layer.experts import moe_experts
from moefuse._layer.unfused import Product, unfused_experts
from moefuse._products.grouped import grouped_mm
from moefuse.formats.packed import kernel_order
from moefuse.integrations._gating import norm_after_experts, recognise_gating


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, receipt: Any = None, **more: Any
) -> Tensor:
    """`module` is of a class under `@use_experts_implementation`. The arguments are named as in the other backends.

    `more` goes to `moe_experts`: the precision, and the adapters' factors. `receipt` is for saying that these arrived.
    """
    if receipt is not None:
        receipt.signed = True
    operands = module._operands() if hasattr(module, "_operands") else _operands(module)
    gate_up, down = operands.pop("gate_up"), operands.pop("down")
    gating, norm = recognise_gating(module), norm_after_experts(module)
    arguments = _cast_like(hidden_states, gate_up), top_k_index, top_k_weights, gate_up, down
    options = kernel_order(gate_up, {**operands, **(gating or {}), **more})
    if gating is None:
        out = _unfused(module, norm, *arguments, **options)
    elif norm is not None:
        out = _fused_up_to_norm(norm, *arguments, **options)
    else:
        out = moe_experts(*arguments, **options)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def fp8_experts_forward(module: Any, *arguments: Any, **options: Any) -> Tensor:
    if recognise_gating(module) is None:
        raise ValueError(
            f"moefuse cannot run {type(module).__name__} in FP8, since it cannot be certain that its activation is one "
            "that it fuses. Use experts_implementation='moefuse', which calls the module's own."
        )
    return experts_forward(module, *arguments, **options, precision="fp8")


def _operands(module: Any) -> dict[str, Any]:
    """The weights, as `moe_experts` names and takes them. A family off the interface has a method of this name."""
    # Each parameter is read once, since reading a parametrised one computes it.
    name = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, name), module.down_proj
    operands = {"gate_up": gate_up.mT, "down": down.mT} if module.is_transposed else {"gate_up": gate_up, "down": down}
    if module.has_bias:
        operands["gate_up_bias"] = _cast_like(getattr(module, name + "_bias"), gate_up)
        operands["down_bias"] = _cast_like(module.down_proj_bias, gate_up)
    return operands


def _fused_up_to_norm(
    norm: Any, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, **options: Any
) -> Tensor:
    """The fused layer gives each expert's output if every slot is a token. The norm and the weighted sum follow."""
    slots, experts = x.unsqueeze(-2).expand(*ids.shape, -1).flatten(0, -2), ids.flatten()
    rows = moe_experts(slots, experts[:, None], weights.new_ones(experts.shape[0], 1), gate_up, down, **options)
    # Skipped slots pass the norm as zeros of some expert, and the weight 0 then takes out what it makes of them.
    valid = experts.clamp(0, gate_up.shape[0] - 1)
    weights = weights.where((valid == experts).view_as(ids), 0).to(torch.promote_types(weights.dtype, torch.float32))
    return (norm(rows, valid).unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(-2)


def _unfused(
    module: Any,
    norm: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    up: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    scale_inputs: bool = False,
    **lora: Any,
) -> Tensor:
    warn_once(
        f"moefuse cannot be certain that the activation of {type(module).__name__} is one that it fuses, so it calls "
        "the module's own between two grouped products, which takes more time and memory. The cause is an activation "
        "that moefuse lacks, a customised `_apply_gate` or `act_fn`, or a hook on `act_fn`."
    )
    first = _product(gate_up, gate_up_bias) if up is None else _side_by_side(_product(gate_up), _product(up))
    layer = gate_up.shape[0], first, _product(down, down_bias), module._apply_gate if module.has_gate else module.act_fn
    if not scale_inputs:
        return unfused_experts(x, ids, weights, *layer, norm, **lora)
    slots, ids = (x.unsqueeze(-2) * weights.unsqueeze(-1)).to(x.dtype), ids.unsqueeze(-1)
    return unfused_experts(slots, ids, weights.new_ones(ids.shape), *layer, norm, **lora).sum(-2)


def _product(weights: Tensor, bias: Tensor | None = None) -> Product:
    return lambda rows, ends: grouped_mm(rows, weights.mT, offs=ends, bias=bias)


def _side_by_side(left: Product, right: Product) -> Product:
    return lambda rows, ends: torch.cat([left(rows, ends), right(rows, ends)], -1)


def _cast_like(operand: Any, weight: Tensor) -> Any:
    """Outside autocast the products run in the weights' type, as they do in Transformers' default backend."""
    if operand is None or operand.dtype == weight.dtype or torch.is_autocast_enabled(weight.device.type):
        return operand
    return operand.to(weight.dtype)


@torch.compiler.assume_constant_result  # torch.compile cannot trace a warning, but runs this while it traces
def warn_once(message: str) -> None:
    _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
