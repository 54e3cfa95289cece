"""The experts layer, one expert at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._types import product_type


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
    shared: Tensor | None = None,
    shared_weight: float = 1.0,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    up: Tensor | None = None,
    scale_inputs: bool = False,
) -> Tensor:
    """The definition of `moefuse.moe_experts`."""
    gate_up = gate_up if up is None else torch.cat([gate_up, up], dim=1)
    gate_up, down = _adapt(gate_up, gate_up_lora_a, gate_up_lora_b), _adapt(down, down_lora_a, down_lora_b)
    tokens, ids, weights = (torch.atleast_2d(t).flatten(0, -2) for t in (x, expert_ids, expert_weights))
    total = torch.zeros_like(tokens, dtype=torch.promote_types(x.dtype, torch.float32))

    # An id outside [0, E) matches no expert, which is what skips its slot.
    for e, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, slot = (ids == e).nonzero(as_tuple=True)
        weight = weights[token, slot, None].to(total.dtype)
        rows = (weight * tokens[token]).to(x.dtype) if scale_inputs else tokens[token]
        h = F.linear(rows, first, None if gate_up_bias is None else gate_up_bias[e])
        activated = _activate(h, activation, interleaved, limit, alpha)
        y = F.linear(activated, second, None if down_bias is None else down_bias[e])
        total.index_add_(0, token, y.to(total.dtype) if scale_inputs else weight * y)

    out = total.reshape(x.shape)
    if shared is not None:
        out = out.add(shared, alpha=shared_weight)
    return out.to(product_type(x))


def grouped_experts(
    x: Tensor, offs: Tensor, gate_up: Tensor, down: Tensor, *, row_weights: Tensor | None = None, **options: Any
) -> Tensor:
    """The definition of `moefuse.grouped_experts`."""
    ids = torch.searchsorted(offs.contiguous(), torch.arange(len(x), dtype=offs.dtype, device=x.device), right=True)
    weights = x.new_ones(len(x)) if row_weights is None else row_weights
    return moe_experts(x, ids[:, None], weights[:, None], gate_up, down, **options)


def _adapt(weights: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
    return weights if a is None or b is None else weights + b.to(weights.dtype) @ a.to(weights.dtype)


def _activate(h: Tensor, activation: str, interleaved: bool, limit: float | None, alpha: float) -> Tensor:
    match activation:
        case "silu":
            return F.silu(h)
        case "gelu":
            return F.gelu(h)
        case "gelu_tanh":
            return F.gelu(h, approximate="tanh")
        case "relu":
            return F.relu(h)
        case "relu2":
            return F.relu(h).square()

    gate, up = (h[:, 0::2], h[:, 1::2]) if interleaved else h.tensor_split(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)

    match activation:
        case "swiglu":
            return F.silu(gate) * up
        case "geglu":
            return F.gelu(gate) * up
        case "geglu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        case "reglu":
            return F.relu(gate) * up
        case "swiglu_oai":
            return gate * torch.sigmoid(alpha * gate) * (up + 1)
    raise ValueError(f"unknown activation {activation!r}")
