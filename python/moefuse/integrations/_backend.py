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
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, receipt: Any = None, **lora: Any
) -> Tensor:
    """`module` is of a class under `@use_experts_implementation`. The arguments are named as in the other backends.

    `lora` is for the adapters' factors, under their names in `moe_experts`, and `receipt` for saying that they arrived.
    """
    if receipt is not None:
        receipt.signed = True
    # Each parameter is read once, since reading a parametrised one computes it.
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, up_name), module.down_proj
    up_bias = getattr(module, up_name + "_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None
    if module.is_transposed:
        up, down = up.mT, down.mT
    if any(factor is not None and factor.shape[0] != up.shape[0] for factor in lora.values()):
        raise ValueError(
            f"{type(module).__name__} runs {up.shape[0]} experts, and its adapters another number: adapters do not "
            "work under Transformers' expert-parallel plan"
        )

    x, up_bias, down_bias = _cast_like(hidden_states, up), _cast_like(up_bias, up), _cast_like(down_bias, up)
    gating, norm = recognise_gating(module), norm_after_experts(module)
    if gating is None:
        warn_once(
            f"moefuse cannot be certain that the activation of {type(module).__name__} is one that it fuses, so it "
            "calls the module's own between two grouped products, which takes more time and memory. The cause is an "
            "activation that moefuse lacks, a customised `_apply_gate` or `act_fn`, or a hook on `act_fn`."
        )
        activate = module._apply_gate if module.has_gate else module.act_fn
        products = _product(up, up_bias), _product(down, down_bias)
        out = unfused_experts(x, top_k_index, top_k_weights, up.shape[0], *products, activate, norm, **lora)
    else:
        options = kernel_order(up, {"gate_up_bias": up_bias, "down_bias": down_bias, **gating, **lora})
        layer = moe_experts if norm is None else functools.partial(_with_norm, norm)
        out = layer(x, top_k_index, top_k_weights, up, down, **options)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _with_norm(norm: Any, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, **options: Any) -> Tensor:
    """The fused layer up to each expert's output, by making every slot a token. The norm and the sum then follow."""
    slots = x.unsqueeze(-2).expand(*ids.shape, -1).flatten(0, -2)
    experts, skipped = ids.flatten(), (ids < 0) | (ids >= up.shape[0])
    rows = moe_experts(slots, experts[:, None], weights.new_ones(len(experts), 1), up, down, **options)
    # Skipped slots pass the norm as zeros of some expert, and the weight 0 then takes out what it makes of them.
    rows = norm(rows, experts.clamp(0, up.shape[0] - 1)).unflatten(0, ids.shape)
    weights = weights.masked_fill(skipped, 0).to(torch.promote_types(weights.dtype, torch.float32))
    return (rows * weights.unsqueeze(-1)).sum(-2)


def _product(weights: Tensor, bias: Tensor | None) -> Product:
    return lambda rows, ends: grouped_mm(rows, weights.mT, offs=ends, bias=bias)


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
