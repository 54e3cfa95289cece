"""Block-sparse products: the public functions, and the autograd and fake kernels of their primitives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moefuse._library import (
    Primitive,
    autocast_type,
    cast_type,
    publish,
    require_one_device,
    require_tensors,
)
from moefuse._sparse.layout import BlockSparseLayout

_matmul = Primitive("_block_sparse_matmul")
_grads = Primitive("_block_sparse_grads")
_weight_grad_ = Primitive("_block_sparse_weight_grad_")


def block_sparse_matmul(
    x: Tensor,
    w: Tensor,
    layout: BlockSparseLayout,
    gate: Tensor | None = None,
    feature_axis: int = -1,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """x · layout.to_dense(gate[:, None, None] · w) + bias, with exact gradients for all four.

    Args:
        x: [..., C], or with `feature_axis=0` [C, n].
        w: `layout.w_shape`, of x's type.
        gate: [blocks], float32. A block whose gate is 0 is not read, except for the gradient of that gate.
        bias: [K], of x's type.

    Returns:
        [..., K], or with `feature_axis=0` [K, n].
    """
    require_tensors(x=x, w=w)
    return _multiply(x, w, *_operands_of(layout, x), gate, feature_axis, bias=bias)


def block_sparse_weight_grad(
    xs: Sequence[Tensor] | Tensor,
    grads: Sequence[Tensor] | Tensor,
    layout: BlockSparseLayout,
    gate: Tensor | None = None,
    *,
    feature_axis: int = -1,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """alpha · (the gradient of `w`, summed over time steps) + beta · out, with one rounding.

    Args:
        xs, grads: each step's input to `block_sparse_matmul`, and the gradient of its output. Steps may differ in
            their number of samples. A lone tensor is one step.
        gate: as in `block_sparse_matmul`.
        out: `layout.w_shape`, of the inputs' type or float32. It is overwritten and returned, and with `beta=0` it is
            not read. Without it, the result has the inputs' type, and is differentiable.
    """
    xs, grads = _steps("xs", xs), _steps("grads", grads)
    if out is not None:
        require_tensors(out=out)
        operands = _operands_of(layout, out)
        return _accumulate(out, xs, grads, *operands, gate, feature_axis=feature_axis, alpha=alpha, beta=beta)
    if beta != 0:
        raise ValueError(f"beta must be 0 unless out is given, but is {beta}")
    if not xs:
        raise ValueError("xs must have at least one tensor unless out is given, but is empty")
    return _weight_grad(xs, grads, *_operands_of(layout, xs[0]), gate, feature_axis=feature_axis, alpha=alpha)


def check_layout(layout: object) -> None:
    if not isinstance(layout, BlockSparseLayout):
        raise TypeError(f"layout must be a BlockSparseLayout, but is {type(layout).__name__}")


def _operands_of(layout: BlockSparseLayout, beside: Tensor) -> tuple[Tensor, Sequence[int]]:
    check_layout(layout)
    return layout.tables(beside.device), layout.sizes


def _steps(name: str, steps: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(steps, Tensor):
        return [steps]
    if not isinstance(steps, Sequence):
        raise TypeError(f"{name} must be a list of tensors, but is {type(steps).__name__}")
    require_tensors(**{f"{name}[{i}]": step for i, step in enumerate(steps)})
    return list(steps)


def _autocast(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors or (autocast := autocast_type(tensors[0])) is None:
        return tensors
    return [tensor.to(cast_type(tensor, autocast)) if isinstance(tensor, Tensor) else tensor for tensor in tensors]


def _call(primitive: Primitive, *arguments: object) -> Any:
    """Eager calls go around the wrapper of `register_autograd`, which takes longer than a small batch's kernel."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return primitive(*arguments)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return _BlockSparseMatmul.apply(*arguments) if primitive is _matmul else primitive(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return primitive(*arguments)


def _multiply(
    x: Tensor,
    w: Tensor,
    tables: Tensor,
    sizes: Sequence[int],
    gate: Tensor | None = None,
    feature_axis: int = -1,
    *,
    bias: Any = None,
) -> Tensor:
    x, w, bias = _autocast([x, w, bias])
    y: Tensor = _call(_matmul, x, w, gate, bias, tables, sizes, feature_axis, False)
    return y


def _weight_grad(
    xs: list[Tensor],
    grads: list[Tensor],
    tables: Tensor,
    sizes: Sequence[int],
    gate: Tensor | None = None,
    *,
    feature_axis: int = -1,
    alpha: float = 1.0,
) -> Tensor:
    d_w: Tensor = _grads(_autocast(xs), _autocast(grads), None, gate, tables, sizes, feature_axis, alpha, True)[0]
    return d_w


def _accumulate(
    out: Tensor,
    xs: list[Tensor],
    grads: list[Tensor],
    tables: Tensor,
    sizes: Sequence[int],
    gate: Tensor | None = None,
    *,
    feature_axis: int = -1,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    if torch.is_grad_enabled() and out.requires_grad:
        raise RuntimeError("out is written in place and gets no gradient, but requires one: use torch.no_grad()")
    with torch.no_grad():
        _weight_grad_(out, _autocast(xs), _autocast(grads), gate, tables, sizes, feature_axis, alpha, beta)
    if not torch.compiler.is_compiling():  # A compiled graph counts its own writes.
        torch.autograd.graph.increment_version(out)
    return out


_LAYOUT = "Tensor tables, SymInt[] sizes, Tensor? gate=None"
_STEPS = f"Tensor[] xs, Tensor[] grads, {_LAYOUT}, *, int feature_axis=-1, float alpha=1.0"
publish(
    _multiply,
    f"(Tensor x, Tensor w, {_LAYOUT}, int feature_axis=-1, *, Tensor? bias=None) -> Tensor",
    name="block_sparse_matmul",
)
publish(_weight_grad, f"({_STEPS}) -> Tensor", name="block_sparse_weight_grad")
publish(_accumulate, f"(Tensor(a!) out, {_STEPS}, float beta=0.0) -> Tensor(a!)", name="block_sparse_weight_grad_")


@_matmul.register_fake
def _fake_matmul(
    x: Tensor, w: Tensor, gate: Tensor | None, bias: Tensor | None, tables: Tensor, *options: Any
) -> Tensor:
    (in_features, out_features, _, _), feature_axis, transposed = options
    require_one_device(x=x, w=w, gate=gate, bias=bias, tables=tables)
    if transposed:
        in_features, out_features = out_features, in_features
    if feature_axis not in (-1, 0):
        raise ValueError(f"feature_axis must be -1 or 0, but is {feature_axis}")
    if (x.dim() != 2 if feature_axis == 0 else x.dim() == 0) or x.shape[feature_axis] != in_features:
        wanted = f"[{in_features}, n]" if feature_axis == 0 else f"[..., {in_features}]"
        raise ValueError(f"x must have shape {wanted} for this layout, but has {list(x.shape)}")
    shape = list(x.shape)
    shape[feature_axis] = out_features
    return x.new_empty(shape)


def _require_steps_with(xs: list[Tensor], grads: list[Tensor], **others: Tensor | None) -> None:
    steps = {f"{name}[{i}]": step for name, tensors in (("xs", xs), ("grads", grads)) for i, step in enumerate(tensors)}
    require_one_device(**steps, **others)


@_grads.register_fake
def _fake_grads(
    xs: list[Tensor], grads: list[Tensor], w: Tensor | None, gate: Tensor | None, tables: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    (_, _, blocks, size), _feature_axis, _alpha, needs_w = options
    _require_steps_with(xs, grads, w=w, gate=gate, tables=tables)
    real = torch.promote_types(xs[0].dtype, torch.float32)
    d_w = xs[0].new_empty((blocks, size, size) if needs_w else 0)
    return d_w, xs[0].new_empty(0 if w is None else blocks, dtype=real)


@_weight_grad_.register_fake
def _fake_accumulate(
    out: Tensor, xs: list[Tensor], grads: list[Tensor], gate: Tensor | None, tables: Tensor, *_options: Any
) -> None:
    _require_steps_with(xs, grads, out=out, gate=gate, tables=tables)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, gate, _bias, tables, ctx.sizes, ctx.feature_axis, ctx.transposed = inputs
    needs_x, needs_w, needs_gate = (tensor is not None and tensor.requires_grad for tensor in (x, w, gate))
    ctx.save_for_backward(x if needs_w or needs_gate else None, w if needs_x or needs_gate else None, gate, tables)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, gate, tables = ctx.saved_tensors
    needs_x, needs_w, needs_gate, needs_bias = ctx.needs_input_grad[:4]
    layout = tables, ctx.sizes, ctx.feature_axis
    d_x = d_w = d_gate = d_bias = None
    if needs_x:
        d_x = _call(_matmul, grad, w, gate, None, *layout, not ctx.transposed)
    if needs_w or needs_gate:
        rows, columns = (grad, x) if ctx.transposed else (x, grad)
        d_w, d_gate = _call(_grads, [rows], [columns], w if needs_gate else None, gate, *layout, 1.0, needs_w)
    if needs_bias:
        d_bias = grad.sum(1) if ctx.feature_axis == 0 else grad.sum_to_size(grad.shape[-1])
    return d_x, d_w if needs_w else None, d_gate if needs_gate else None, d_bias, None, None, None, None


class _BlockSparseMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        y = _call(_matmul, *arguments)
        _remember(ctx, arguments, y)
        return y

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


def _remember_steps(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    xs, grads, w, gate, tables, ctx.sizes, ctx.feature_axis, ctx.alpha, ctx.has_d_w = inputs
    ctx.save_for_backward(w, gate, tables, *xs, *grads)


def _differentiate_steps(ctx: Any, of_d_w: Tensor, of_d_gate: Tensor) -> tuple[Any, ...]:
    """With S the blocks of Σ xᵀ · grad, the results were d_w = alpha · gate · S and d_gate = ⟨S, w⟩."""
    w, gate, tables, *steps = ctx.saved_tensors
    xs, grads = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    needs_xs, needs_grads, needs_w, needs_gate = ctx.needs_input_grad[:4]
    layout = tables, ctx.sizes, ctx.feature_axis

    def through(tensor: Tensor, transposed: bool) -> Tensor:
        terms = [_matmul(tensor, of_d_w, gate, None, *layout, transposed) * ctx.alpha] if ctx.has_d_w else []
        terms += [] if w is None else [_matmul(tensor, w, of_d_gate, None, *layout, transposed)]
        return sum(terms[1:], terms[0])

    d_xs = [through(grad, True) if needed else None for grad, needed in zip(grads, needs_xs, strict=True)]
    d_grads = [through(x, False) if needed else None for x, needed in zip(xs, needs_grads, strict=True)]
    d_w = _grads(xs, grads, None, of_d_gate, *layout, 1.0, True)[0] if needs_w else None
    d_gate = _grads(xs, grads, of_d_w, None, *layout, 1.0, False)[1] * ctx.alpha if needs_gate and ctx.has_d_w else None
    return d_xs, d_grads, d_w, d_gate, None, None, None, None, None


_matmul.register_autograd(_differentiate, setup_context=_remember)
_grads.register_autograd(_differentiate_steps, setup_context=_remember_steps)
