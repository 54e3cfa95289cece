"""Grouped matrix products: the public function, and the autograd and fake kernels of its primitives."""

from typing import Any

import torch
from torch import Tensor

from moefuse._library import (
    Primitive,
    autocast_type,
    cast_type,
    is_transposed,
    publish,
    require_one_device,
    require_tensors,
)
from moefuse._limits import cast_operands

_grouped_mm = Primitive("_grouped_mm")
_group_sum = Primitive("_group_sum")


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies groups of matrices, like `torch.nn.functional.grouped_mm`, differentiably in every form.

        mat_a      mat_b      offs splits  result     bias
        [M, K]     [E, K, N]  M            [M, N]     [E, N]
        [M, K]     [K, N]     K            [E, M, N]  [E, N]
        [E, M, K]  [K, N]     N            [M, N]     none
        [E, M, K]  [E, K, N]  nothing      [E, M, N]  [E, N]

    `offs` [E], int32 or int64, holds each group's end. Rows or columns past the last end are zeros. Ends that fall,
    are negative or pass the axis raise on CPU and give NaN on CUDA. `out_dtype` is the operands' type or float32.
    """
    require_tensors(mat_a=mat_a, mat_b=mat_b)
    if (autocast := autocast_type(mat_a)) is not None:
        mat_a, mat_b = cast_operands(autocast, mat_a=mat_a, mat_b=mat_b)
        bias = bias.to(cast_type(bias, autocast)) if isinstance(bias, Tensor) else bias
    out: Tensor = _grouped_mm(mat_a, mat_b, offs, bias, out_dtype)
    return out


publish(
    grouped_mm,
    "(Tensor mat_a, Tensor mat_b, *, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None) -> Tensor",
)


@_grouped_mm.register_fake
def _fake_grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    require_one_device(mat_a=a, mat_b=b, offs=offs, bias=bias)
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise ValueError(f"mat_a and mat_b must have two or three axes, but have {a.dim()} and {b.dim()}")
    groups = () if a.dim() != b.dim() else ((a if offs is None else offs).shape[0],)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


@_group_sum.register_fake
def _fake_group_sum(rows: Tensor, offs: Tensor, out_dtype: torch.dtype) -> Tensor:
    return rows.new_empty((offs.shape[0], rows.shape[1]), dtype=out_dtype)


def _product_like(leaf_is_transposed: bool, a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """a @ b, stored as its leaf is, so that autograd need not copy it into `.grad`."""
    out: Tensor = _grouped_mm(*((b.mT, a.mT) if leaf_is_transposed else (a, b)), offs, None, None)
    return out.mT if leaf_is_transposed else out


def operand_gradients(
    grad: Tensor, a: Tensor, b: Tensor, offs: Tensor | None, needed: tuple[bool, bool], transposed: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Whichever axis the groups split, these are the usual two products, in the forms that their shapes give."""
    d_a = _product_like(transposed[0], grad, b.mT, offs) if needed[0] else None
    d_b = _product_like(transposed[1], a.mT, grad, offs) if needed[1] else None
    return d_a, d_b


def _remember_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs, *_ = inputs
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offs)
    ctx.transposed = is_transposed(a), is_transposed(b)
    ctx.dtype = a.dtype


def _differentiate_product(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offs = ctx.saved_tensors
    needs_a, needs_b, _, needs_bias = ctx.needs_input_grad[:4]
    d_bias = None
    if needs_bias:
        d_bias = _group_sum(grad, offs, ctx.dtype) if grad.dim() == 2 else grad.sum(1)
    d_a, d_b = operand_gradients(grad.to(ctx.dtype), a, b, offs, (needs_a, needs_b), ctx.transposed)
    return d_a, d_b, None, d_bias, None


def _remember_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, offs, _ = inputs
    ctx.save_for_backward(offs)
    ctx.height = rows.shape[0]


def _differentiate_sum(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (offs,) = ctx.saved_tensors
    return _grouped_mm(grad.new_ones(ctx.height, 1), grad.unsqueeze(1), offs, None, None), None, None


_grouped_mm.register_autograd(_differentiate_product, setup_context=_remember_product)
_group_sum.register_autograd(_differentiate_sum, setup_context=_remember_sum)
