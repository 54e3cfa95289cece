"""Quantised experts with low-rank adapters. Their kernels take no second term, so it is added between the products."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer.unfused import Product, unfused_experts
from moefuse._library import autocast_type, cast_type
from moefuse._products.finalize import grouped_matmul_finalize_routing
from moefuse.reference._experts import _activate


def adapted_forward(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None, shared_weight: float, **lora: Tensor
) -> Tensor:
    """The forward of `QuantizedExperts`, given the factors that `moe_experts` would take with its float weights."""
    if module.activation_bits != 16:
        raise ValueError(f"adapters need activation_bits=16, but it is {module.activation_bits}")
    if module._float_in_halves and "gate_up_lora_b" in lora:
        # The quantised gate and up columns alternate.
        lora["gate_up_lora_b"] = lora["gate_up_lora_b"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def activate(h: Tensor) -> Tensor:
        return _activate(h, module.activation, True, module.limit, module.alpha)

    x = x.to(cast_type(x, autocast_type(x)))
    up = _product(module.gate_up_proj, module.gate_up_proj_scale, module.gate_up_proj_bias)
    down = _product(module.down_proj, module.down_proj_scale, module.down_proj_bias)
    out = unfused_experts(x, ids, weights, module.num_experts, up, down, activate, None, **lora)
    return (out if shared is None else out.add(shared, alpha=shared_weight)).to(x.dtype)


def _product(weights: Tensor, scale_bits: Tensor, bias: Tensor | None) -> Product:
    scale = scale_bits.view(torch.float32)
    return lambda rows, ends: grouped_matmul_finalize_routing(
        rows, weights, ends, antiquant_scale=scale, bias=bias, dtype=rows.dtype, group_list_type=0
    )
