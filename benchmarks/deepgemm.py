"""DeepGEMM on the layer's six products alone: operands that are already cast, and as many rows for each expert."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .contest import Entry, check
from .layers import peer
from .timing import Step
from .workload import Layer

BLOCK = 128


class Product(NamedTuple):
    step: Step
    last: Tensor  # the last expert's result, once `step` has run
    expected: Tensor


def operand(*shape: int, block_rows: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [E, rows, depth] that fill E4M3's range as a cast's do, their scales, and the last expert's values."""
    experts, rows, depth = shape
    codes = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=100).clamp_(-448, 448)
    codes = codes.to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(experts, -(-rows // block_rows), -(-depth // BLOCK), device=device)) / 150
    spread = scales[-1].repeat_interleave(block_rows, 0).repeat_interleave(BLOCK, 1)[:rows, :depth]
    return codes, scales, codes[-1].float() * spread


def by_rows(experts: int, rows: int, outputs: int, inputs: int, device: torch.device) -> Product:
    """Forward and dgrad. The rows' scales are in the order that the kernel reads, so no call transposes them."""
    multiply = peer("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
    a, a_scales, a_last = operand(experts, rows, inputs, block_rows=1, device=device)
    b, b_scales, b_last = operand(experts, outputs, inputs, block_rows=BLOCK, device=device)
    left = a.flatten(0, 1), a_scales.flatten(0, 1).T.contiguous().T
    out = torch.empty(experts * rows, outputs, dtype=torch.bfloat16, device=device)
    expert_of_row = torch.arange(experts, dtype=torch.int32, device=device).repeat_interleave(rows)
    return Product(lambda: multiply(left, (b, b_scales), out, expert_of_row), out[-rows:], a_last @ b_last.T)


def by_depth(experts: int, rows: int, outputs: int, inputs: int, device: torch.device) -> Product:
    """wgrad, which it adds to an fp32 result. Each expert's operands are [width, rows], one after the other."""
    multiply = peer("deep_gemm").k_grouped_fp8_gemm_nt_contiguous
    a, a_scales, a_last = operand(experts, outputs, rows, block_rows=1, device=device)
    b, b_scales, b_last = operand(experts, inputs, rows, block_rows=1, device=device)
    left, right = (
        (codes.flatten(), each.mT.contiguous().flatten(0, 1).T) for codes, each in [(a, a_scales), (b, b_scales)]
    )
    out, sizes = torch.zeros(experts, outputs, inputs, device=device), [rows] * experts
    on_device = torch.tensor(sizes, dtype=torch.int32, device=device)
    return Product(lambda: multiply(left, right, out, sizes, on_device, out), out[-1], a_last @ b_last.T)


def products(layer: Layer, device: torch.device) -> Iterator[tuple[str, Product]]:
    groups, hidden, inner = (layer.experts, layer.slots // layer.experts), layer.hidden, layer.intermediate
    yield "up", by_rows(*groups, 2 * inner, hidden, device)
    yield "down", by_rows(*groups, hidden, inner, device)
    yield "d_act", by_rows(*groups, inner, hidden, device)
    yield "d_down", by_depth(*groups, hidden, inner, device)
    yield "d_gate_up", by_depth(*groups, 2 * inner, hidden, device)
    yield "dx", by_rows(*groups, hidden, 2 * inner, device)


def bare_products(layer: Layer, device: torch.device) -> Entry:
    six = dict(products(layer, device))

    def step() -> None:
        for product in six.values():
            product.step()

    step()
    results, expected = ({name: getattr(each, key) for name, each in six.items()} for key in ("last", "expected"))
    return Entry(step, check(results, expected, torch.bfloat16) | {"note": "the products alone, with no casts"})
