"""The experts layer around any activation and any products: sort, two grouped products, weighted sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse._layer.padding import pad_rank
from moefuse._products.grouped import grouped_mm

#: Multiplies sorted rows by their experts' weights, given where each expert's rows end.
Product = Callable[[Tensor, Tensor], Tensor]


def unfused_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts: int,
    up: Product,
    down: Product,
    activate: Callable[[Tensor], Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
) -> Tensor:
    """`moe_experts` with `activate` applied to the rows of h. The result has at least fp32's precision.

    `norm` takes the experts' outputs and the expert of each, before the routing weights.
    """
    if expert_ids.shape[:-1] != x.shape[:-1] or expert_weights.shape != expert_ids.shape:
        raise ValueError(
            f"expert_ids and expert_weights must both be [..., k] for x {list(x.shape)}, "
            f"got {list(expert_ids.shape)} and {list(expert_weights.shape)}"
        )
    k = expert_ids.shape[-1]

    # Skipped slots sort behind the last group, where the products read nothing and write zeros.
    skipped = (expert_ids < 0) | (expert_ids >= experts)
    expert_of_row, slot_of_row = expert_ids.masked_fill(skipped, experts).flatten().sort(stable=True)
    row_of_slot = slot_of_row.argsort()
    ends = torch.searchsorted(expert_of_row, torch.arange(experts, device=x.device), right=True)

    rows = _Spread.apply(x.flatten(0, -2), slot_of_row, row_of_slot, k)
    h = _project(rows, ends, up, gate_up_lora_a, gate_up_lora_b)
    rows = _project(activate(h).to(h.dtype), ends, down, down_lora_a, down_lora_b)
    if norm is not None:
        # Skipped rows pass it as zeros of the last expert, and the weight 0 then takes out what it makes of them.
        rows = norm(rows, expert_of_row.clamp(max=experts - 1))
    slots = _Spread.apply(rows, row_of_slot, slot_of_row, 1).unflatten(0, expert_ids.shape)

    weights = expert_weights.masked_fill(skipped, 0).to(torch.promote_types(expert_weights.dtype, torch.float32))
    return (slots * weights.unsqueeze(-1)).sum(-2)


def _project(rows: Tensor, ends: Tensor, product: Product, a: Tensor | None, b: Tensor | None) -> Tensor:
    out = product(rows, ends)
    if a is None or b is None:
        return out
    a, b = pad_rank(a.to(out.dtype), b.to(out.dtype))
    return out + grouped_mm(grouped_mm(rows, a.mT, offs=ends), b.mT, offs=ends)


class _Spread(torch.autograd.Function):
    """`rows.repeat_interleave(copies, 0)[order]`, for a permutation `order` and its `inverse`.

    Indexing would add up its gradient with atomics, in no fixed order. With the inverse it is a gather and a sum.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.by_source = (rows.shape[0], copies)
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad.index_select(0, inverse).unflatten(0, ctx.by_source).sum(1), None, None, None
