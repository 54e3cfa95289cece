"""The operators on a token's copies, one for each rank with any of its experts. See csrc/common/exchange.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse._library import Primitive

plan_copies = Primitive("_plan_copies")
spread_copies = Primitive("_spread_copies")
sum_copies = Primitive("_sum_copies")
write_message = Primitive("_write_message")
_open_message = Primitive("_open_message")


def read_message(
    message: Tensor, width: int, top_k: int, dtype: torch.dtype, weights_dtype: torch.dtype, in_fp8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x, the local ids and the routing weights. x stays where it is, unless it has to be decoded."""
    decoded, ids, weights = _open_message(message, width, top_k, dtype, weights_dtype, in_fp8)
    return decoded if in_fp8 else message.view(dtype)[:, :width], ids, weights


@plan_copies.register_fake
def _fake_plan(ids: Tensor, _per_rank: int, ranks: int, cuts: Sequence[int], own_rank: int) -> tuple[Tensor, Tensor]:
    parts = len(cuts) + 1 + (own_rank >= 0)
    return ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty((parts, ranks), dtype=torch.int64)


@spread_copies.register_fake
def _fake_spread(_plan: Tensor, x: Tensor, _first_row: int, rows: int) -> Tensor:
    return x.new_empty((rows, x.shape[1]))


@sum_copies.register_fake
def _fake_sum(plan: Tensor, parts: Sequence[Tensor]) -> Tensor:
    return parts[0].new_empty((plan.shape[0], parts[0].shape[1]))


@write_message.register_fake
def _fake_write(_plan: Tensor, x: Tensor, _first: int, rows: int, _ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    values = x.shape[1] * (1 if rest[-1] else x.element_size())
    size = (values + 3) // 4 * 4 + 4 + weights.shape[1] * (4 + weights.element_size())
    return x.new_empty((rows, (size + 127) // 128 * 128), dtype=torch.uint8)


@_open_message.register_fake
def _fake_open(
    message: Tensor, width: int, top_k: int, dtype: torch.dtype, weights_dtype: torch.dtype, in_fp8: bool
) -> tuple[Tensor, ...]:
    fields = (width if in_fp8 else 0, dtype), (top_k, torch.int32), (top_k, weights_dtype)
    return tuple(message.new_empty((message.shape[0], columns), dtype=each) for columns, each in fields)
