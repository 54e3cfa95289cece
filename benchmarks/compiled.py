"""The best layer that we can write in PyTorch alone: `F.grouped_mm` under `torch.compile`.

Slots are sorted by expert into rows. Routing weights are applied before the down projection, where they fuse with the
activation. Moving between tokens and rows is a gather both ways, forward and backward, so there are no atomics.

`F.grouped_mm` leaves the rows after the last group uninitialised. Those are the skipped slots': whatever is computed
from them is dropped by a `where`, never by a product with zero.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import GPT_OSS_ALPHA, GPT_OSS_LIMIT


def sum_slots(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """Unrolled over k, which makes it one pointwise kernel; as a reduction it is much slower."""
    terms = [torch.where(row[:, None] >= 0, rows[row].float(), 0) for row in row_of_slot.unbind(1)]
    return sum(terms[1:], terms[0]).to(rows.dtype)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot)
        return x[token_of_row]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_slots(grad, ctx.saved_tensors[0]), None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return sum_slots(rows, row_of_slot)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


class RowBias(torch.autograd.Function):
    """bias[expert], with a matrix product for a gradient instead of contended atomics. It takes no skipped rows."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, expert_of_row: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(expert_of_row, experts)
        return bias[expert_of_row]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        expert_of_row, experts = ctx.saved_tensors
        return (experts[:, None] == expert_of_row).to(grad.dtype) @ grad, None, None


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def gpt_oss_swiglu(h: Tensor) -> Tensor:
    gate, up = h.unflatten(-1, (-1, 2)).unbind(-1)
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return gate * torch.sigmoid(GPT_OSS_ALPHA * gate) * (up + 1)


def moe_experts(
    grouped_mm: Callable[..., Tensor],
    activation: Callable[[Tensor], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    experts = torch.arange(len(gate_up), dtype=expert_ids.dtype, device=x.device)
    routed = expert_ids < len(gate_up)
    expert_of_row, slot_of_row = expert_ids.flatten().sort()
    ends = (expert_ids.flatten() <= experts[:, None]).sum(1, dtype=torch.int32)
    token_of_row = slot_of_row // expert_ids.shape[1]
    row_of_slot = torch.empty_like(slot_of_row).scatter(0, slot_of_row, torch.arange(len(slot_of_row), device=x.device))
    row_of_slot = torch.where(routed, row_of_slot.view_as(expert_ids), -1)
    weight_of_row = torch.where(routed, expert_weights, 0).flatten()[slot_of_row]

    h = grouped_mm(Dispatch.apply(x, token_of_row, row_of_slot), gate_up.mT, offs=ends)
    if gate_up_bias is not None:
        h = h + RowBias.apply(gate_up_bias, expert_of_row, experts)
    weighted = (activation(h) * weight_of_row[:, None]).to(x.dtype)
    out = Combine.apply(grouped_mm(weighted, down.mT, offs=ends), token_of_row, row_of_slot)
    if down_bias is not None:
        weight_of_expert = torch.where(expert_ids[..., None] == experts, expert_weights[..., None], 0).sum(1)
        out = out + weight_of_expert.to(x.dtype) @ down_bias
    return out
