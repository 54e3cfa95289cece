"""Grouped products that are scaled and added to a source: the public functions, autograd and fake kernels."""

from typing import Any

import torch
from torch import Tensor

from moefuse._library import (
    Primitive,
    autocast_type,
    is_transposed,
    publish,
    require_one_device,
    require_tensors,
)
from moefuse._limits import cast_operands
from moefuse._products.grouped import _grouped_mm, operand_gradients

_grouped_addmm = Primitive("_grouped_addmm")
_grouped_addmm_ = Primitive("_grouped_addmm_")


def grouped_addmm(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Scales a grouped product by rows and adds it to a scaled source, in one kernel and with one rounding.

        out[r] = alpha[r] * grouped_mm(mat_a, mat_b, offs=offs)[r] + beta[r] * source[r]

    Args:
        source: of the result's shape and any float type. With the number `beta=0` it is not read.
        mat_a, mat_b, offs: as in `grouped_mm`. Two matrices without `offs` are a plain product.
        alpha, beta: numbers, or float32 tensors of the result's shape without its last axis.
        out_dtype: any float type; by default that of `source`.
    """
    return _add(source, mat_a, mat_b, offs=offs, out_dtype=out_dtype, **_number_or_rows(alpha=alpha, beta=beta))


def grouped_addmm_(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
) -> Tensor:
    """`grouped_addmm` in place: overwrites `source` and returns it. It has no gradients.

    `source` must not be expanded, nor overlap another argument.
    """
    return _add_in_place(source, mat_a, mat_b, offs=offs, **_number_or_rows(alpha=alpha, beta=beta))


def _number_or_rows(**scales: float | Tensor) -> dict[str, Any]:
    """A schema has no "number or tensor", so the operators take each scale as both, and multiply them."""
    return {f"row_{name}" if isinstance(scale, Tensor) else name: scale for name, scale in scales.items()}


def _operands(source: Tensor, mat_a: Tensor, mat_b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_tensors(source=source, mat_a=mat_a, mat_b=mat_b)
    if (autocast := autocast_type(mat_a)) is not None:
        mat_a, mat_b = cast_operands(autocast, mat_a=mat_a, mat_b=mat_b)
    return source, mat_a, mat_b


def _add(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    row_alpha: Tensor | None = None,
    row_beta: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out: Tensor = _grouped_addmm(*_operands(source, mat_a, mat_b), offs, alpha, row_alpha, beta, row_beta, out_dtype)
    return out


def _add_in_place(
    source: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    row_alpha: Tensor | None = None,
    row_beta: Tensor | None = None,
) -> Tensor:
    operands = _operands(source, mat_a, mat_b)
    tensors = {"source": source, "mat_a": mat_a, "mat_b": mat_b, "alpha": row_alpha, "beta": row_beta}
    for name, tensor in tensors.items():
        if torch.is_grad_enabled() and tensor is not None and tensor.requires_grad:
            raise RuntimeError(
                f"grouped_addmm_ has no gradients, but {name} requires one: use grouped_addmm, or torch.no_grad()"
            )
    _grouped_addmm_(*operands, offs, alpha, row_alpha, beta, row_beta)
    if not torch.compiler.is_compiling():  # A compiled graph counts its own writes.
        torch.autograd.graph.increment_version(source)
    return source


_ARGUMENTS = (
    "Tensor mat_a, Tensor mat_b, *, Tensor? offs=None, float alpha=1.0, float beta=1.0, Tensor? row_alpha=None, "
    "Tensor? row_beta=None"
)
publish(_add, f"(Tensor source, {_ARGUMENTS}, ScalarType? out_dtype=None) -> Tensor", name="grouped_addmm")
publish(_add_in_place, f"(Tensor(a!) source, {_ARGUMENTS}) -> Tensor(a!)", name="grouped_addmm_")


@_grouped_addmm_.register_fake
def _fake_in_place(source: Tensor, a: Tensor, b: Tensor, offs: Tensor | None, *scales: Any) -> None:
    _alpha, row_alpha, _beta, row_beta = scales
    require_one_device(mat_a=a, mat_b=b, source=source, offs=offs, alpha=row_alpha, beta=row_beta)


@_grouped_addmm.register_fake
def _fake_grouped_addmm(source: Tensor, *rest: Any) -> Tensor:
    *arguments, out_dtype = rest
    _fake_in_place(source, *arguments)
    return source.new_empty(source.shape, dtype=out_dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, a, b, offs, ctx.alpha, row_alpha, ctx.beta, row_beta, _ = inputs
    _, needs_a, needs_b, _, _, needs_alpha, _, needs_beta = ctx.needs_input_grad[:8]
    ctx.save_for_backward(
        source if needs_beta and ctx.beta != 0 else None,
        a if needs_b or needs_alpha else None,
        b if needs_a or needs_alpha else None,
        offs,
        row_alpha,
        row_beta,
    )
    ctx.transposed = is_transposed(a), is_transposed(b)
    ctx.source_type, ctx.operand_type = source.dtype, a.dtype


def _scaled(grad: Tensor, number: float, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    if rows is not None:
        grad = grad * (number * rows).unsqueeze(-1)
    elif number != 1:
        grad = grad.to(torch.promote_types(grad.dtype, dtype)) * number
    return grad.to(dtype)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    source, a, b, offs, row_alpha, row_beta = ctx.saved_tensors
    needs_source, needs_a, needs_b, _, _, needs_alpha, _, needs_beta = ctx.needs_input_grad[:8]
    d_source = d_a = d_b = d_alpha = d_beta = None
    if needs_source:
        d_source = _scaled(grad, ctx.beta, row_beta, ctx.source_type)
    if needs_beta:
        unread = source is None
        d_beta = torch.zeros_like(row_beta) if unread else ctx.beta * (grad.to(row_beta.dtype) * source).sum(-1)

    # To grouped_mm, a plain product is a batch of one.
    plain = offs is None and grad.dim() == 2
    if plain:
        grad = grad[None]
        a, b = (None if operand is None else operand[None] for operand in (a, b))
    if needs_alpha:  # The product is computed again rather than kept.
        product = _grouped_mm(a, b, offs, None, torch.promote_types(a.dtype, torch.float32))
        d_alpha = ctx.alpha * (grad * product).sum(-1)
    if needs_a or needs_b:
        d_product = _scaled(grad, ctx.alpha, row_alpha, ctx.operand_type)
        d_a, d_b = operand_gradients(d_product, a, b, offs, (needs_a, needs_b), ctx.transposed)
    if plain:
        d_a, d_b, d_alpha = (None if tensor is None else tensor.squeeze(0) for tensor in (d_a, d_b, d_alpha))
    return d_source, d_a, d_b, None, None, d_alpha, None, d_beta, None


_grouped_addmm.register_autograd(_differentiate, setup_context=_remember)
