"""The compiled layer in FP8, on `torch._scaled_grouped_mm` with a scale for each row and column.

That operator needs each group to be a multiple of 16 rows. The added rows are copies of the first token with the
routing weight 0, so they add nothing to any gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compiled import Combine, Dispatch, swiglu

ALIGNMENT = 16
E4M3 = torch.finfo(torch.float8_e4m3fn)


def cast(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes whose last axis is contiguous, and a scale for each line along it."""
    scales = values.abs().amax(-1).float().clamp(min=E4M3.tiny**4) / E4M3.max
    return (values.float() / scales[..., None]).to(torch.float8_e4m3fn).contiguous(), scales.contiguous()


@torch.library.custom_op("benchmarks::scaled_product", mutates_args=())
def scaled_product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, ends: Tensor) -> Tensor:
    """a @ b.mT. Inductor keeps the strides of a custom operator's operands, but not those of this one's."""
    return torch._scaled_grouped_mm(a, b.mT, a_scales, b_scales, ends, out_dtype=torch.bfloat16, use_fast_accum=True)


@scaled_product.register_fake
def _(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((*(ends.shape if b.dim() == 2 else ()), len(a), b.shape[-2]), dtype=torch.bfloat16)


class Product(torch.autograd.Function):
    """rows [M, K] by weights [E, K, N]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return scaled_product(*cast(rows), *cast(weights.mT), ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights, ends = ctx.saved_tensors
        (a, a_scales), (b, b_scales) = cast(grad.T), cast(rows.T)
        d_weights = scaled_product(a, a_scales.repeat(len(ends)), b, b_scales.repeat(len(ends)), ends)
        return scaled_product(*cast(grad), *cast(weights), ends), d_weights.mT, None


def product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return Product.apply(rows, weights, ends)


def moe_experts(
    grouped_mm: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
) -> Tensor:
    """It skips no slots."""
    ids, experts = expert_ids.flatten(), torch.arange(len(gate_up), device=x.device)
    rows = (len(ids) // ALIGNMENT + len(experts)) * ALIGNMENT
    counts = (ids == experts[:, None]).sum(1)
    added = -counts % ALIGNMENT
    ends = torch.where(experts == len(experts) - 1, rows, (counts + added).cumsum(0)).int()
    sorted_ids, slot = ids.sort()
    row = torch.arange(len(ids), device=x.device) + (added.cumsum(0) - added)[sorted_ids]
    row_of_slot = torch.empty_like(slot).scatter(0, slot, row)
    token_of_row = slot.new_zeros(rows).scatter(0, row, slot // expert_ids.shape[1])
    weight_of_row = expert_weights.new_zeros(rows).scatter(0, row_of_slot, expert_weights.flatten())

    maps = token_of_row, row_of_slot.view_as(expert_ids)
    h = grouped_mm(Dispatch.apply(x, *maps), gate_up.mT, ends)
    weighted = (swiglu(h) * weight_of_row[:, None]).to(x.dtype)
    return Combine.apply(grouped_mm(weighted, down.mT, ends), *maps)
