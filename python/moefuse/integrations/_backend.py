"""The function that Transformers calls in place of an experts module's forward."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from moefuse._layer.experts import moe_experts
from moefuse._layer.unfused import Product, unfused_experts
from moefuse._products.grouped import grouped_mm
from moefuse.integrations._gating import norm_after_experts, recognise_gating


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **lora: Any
) -> Tensor:
    """`module` is of a class under `@use_experts_implementation`. The arguments are named as in the other backends.

    `lora` is for the adapters' factors, under their names in `moe_experts`.
    """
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
    if gating is None or norm is not None:
        _warn_unfused(type(module).__name__, norm is not None)
        activate = module._apply_gate if module.has_gate else module.act_fn
        products = _product(up, up_bias), _product(down, down_bias)
        out = unfused_experts(x, top_k_index, top_k_weights, up.shape[0], *products, activate, norm, **lora)
    else:
        out = moe_experts(
            x, top_k_index, top_k_weights, up, down, gate_up_bias=up_bias, down_bias=down_bias, **gating, **lora
        )
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _product(weights: Tensor, bias: Tensor | None) -> Product:
    return lambda rows, ends: grouped_mm(rows, weights.mT, offs=ends, bias=bias)


def _cast_like(operand: Any, weight: Tensor) -> Any:
    """Outside autocast the products run in the weights' type, as they do in Transformers' default backend."""
    if operand is None or operand.dtype == weight.dtype or torch.is_autocast_enabled(weight.device.type):
        return operand
    return operand.to(weight.dtype)


@torch.compiler.assume_constant_result  # torch.compile cannot trace a warning, but runs this while it traces
def _warn_unfused(class_name: str, has_norm: bool) -> None:
    _warn_once(
        f"moefuse cannot fuse the norm that {class_name} applies to each expert's output, so it calls the module's own "
        "functions between grouped products, which takes more time and memory."
        if has_norm
        else f"moefuse cannot be certain that the activation of {class_name} is one that it fuses, so it calls the "
        "module's own between two grouped products, which takes more time and memory. The cause is an activation "
        "that moefuse lacks, a customised `_apply_gate` or `act_fn`, or a hook on `act_fn`."
    )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
